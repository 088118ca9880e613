"""MLA in which each token sees only the entries that an indexer picks: DeepSeek-V3.2 and GLM-5."""

from torch import Tensor

from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.layers.mla import Mla
from rorqual.models.layers.residual import add_norm
from rorqual.models.loading.sources import WeightSlice
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.sparse.types import Indexer, Selection
from rorqual.parallel.comm import Sum

_KEY_NORM_EPS = 1e-6  # whatever the config's eps


class IndexedMla(Mla):
    """Every rank holds the whole indexer. Its projections run as further rows of MLA's own."""

    def __init__(self, builder: LayerBuilder, layer: str, *, lends: bool) -> None:
        """If it `lends` its selection, the next layer or draft pass makes none."""
        config, source, name = builder.config, builder.source, f"{layer}.self_attn.indexer"
        heads, dim, hidden = config.index_n_heads, config.index_head_dim, config.hidden_size
        super().__init__(
            builder,
            layer,
            before_kv=[WeightSlice.of(f"{name}.wk", dim, hidden)],
            before_queries=[WeightSlice.of(f"{name}.wq_b", heads * dim, config.q_lora_rank)],
        )
        self.lends = lends
        self.head_weights = source.matrix(WeightSlice.of(f"{name}.weights_proj", heads, hidden))
        self.indexer = Indexer(
            key_gain=source.vector(f"{name}.k_norm.weight", dim),
            key_bias=source.vector(f"{name}.k_norm.bias", dim),
            eps=_KEY_NORM_EPS,
            rope=builder.rope,
            interleaved=config.indexer_rope_interleave,
            heads=heads,
            topk=config.index_topk,
        )

    def __call__(
        self, x: Sum, residual: Tensor | None, cache: LayerCache, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        ops, indexer = self.ops, self.indexer
        normed, residual = add_norm(ops, x, residual, self.input_norm, self.down)
        head_weights = ops.logits(normed.values, self.head_weights)
        widths = [self.query_width, indexer.dim, self.kv_width]
        q, key, kv = ops.linear(normed, self.down).split_with_sizes(widths, -1)
        q, _ = ops.norm_linear(q, None, *self.q_expansion)
        index_q, q = q.tensor_split([indexer.heads * indexer.dim], -1)

        def attention(batch: ForwardBatch, q: Tensor, kv: Tensor, *index: Tensor) -> Activation:
            selection = batch.carry.pop("selection", None)  # from an earlier draft pass
            index_q, key, head_weights = index
            selection = selection or ops.select(index_q, key, head_weights, indexer, cache, batch)
            return _attend(self, q, kv, cache, batch, selection)

        mixed = batch.attend(attention, q, kv, index_q, key, head_weights)
        return ops.linear(mixed, self.out), residual

    def write_cache(self, x: Tensor, cache: LayerCache, batch: ForwardBatch) -> None:
        both, _ = self.ops.norm_linear(
            x, None, self.input_norm, self.down.rows_from(self.query_width)
        )
        key, kv = both.split_with_sizes([self.indexer.dim, self.kv_width], -1)
        self.ops.write_index(key, self.indexer, cache, batch)
        self.ops.write_latent(kv, self.weights, cache["latent"], batch)


class BorrowingMla(Mla):
    """A layer with no indexer, which takes the selection of the layer before."""

    def __init__(self, builder: LayerBuilder, layer: str, *, lends: bool) -> None:
        super().__init__(builder, layer)
        self.lends = lends

    def attend(self, q: Tensor, kv: Tensor, cache: LayerCache, batch: ForwardBatch) -> Activation:
        return _attend(self, q, kv, cache, batch, batch.carry.pop("selection"))


def sparse_mla(builder: LayerBuilder, layer: str, index: int) -> Mla:
    config = builder.config
    if index == config.num_hidden_layers:
        return IndexedMla(builder, layer, lends=config.index_share_for_mtp_iteration)
    kind = IndexedMla if config.has_indexer(index) else BorrowingMla
    return kind(builder, layer, lends=not config.has_indexer(index + 1))


def _attend(
    layer: IndexedMla | BorrowingMla,
    q: Tensor,
    kv: Tensor,
    cache: LayerCache,
    batch: ForwardBatch,
    selection: Selection,
) -> Activation:
    if layer.lends:
        batch.carry["selection"] = selection
    return layer.ops.sparse_attention(
        q, kv, layer.weights, cache["latent"], batch, selection.shared_by(len(q)), layer.out
    )
