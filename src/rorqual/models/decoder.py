"""The decoder that most families share, and DeepSeek's multi-token prediction layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from rorqual.config.attention import attention_shape
from rorqual.config.families import AttentionKind
from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.layers.feed_forward import feed_forward
from rorqual.models.layers.gqa import Gqa
from rorqual.models.layers.mla import Mla
from rorqual.models.layers.residual import add_norm
from rorqual.models.layers.sparse_mla import sparse_mla
from rorqual.models.loading.sources import WeightSlice
from rorqual.models.model import Model
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.kv_cache import KvCache, LayerCache
from rorqual.ops.weights import Linear
from rorqual.parallel.comm import Sum

# Each builds a layer's attention from the layer's name and index. MTP's index follows the last.
_ATTENTION: dict[AttentionKind, Callable[[LayerBuilder, str, int], Gqa | Mla]] = {
    "gqa": lambda builder, name, _: Gqa(builder, name),
    "mla": lambda builder, name, _: Mla(builder, name),
    "sparse_mla": sparse_mla,
}


class Layer:
    """Attention is summed over its group's ranks, and the MLP makes its own collectives."""

    def __init__(
        self, builder: LayerBuilder, name: str, attention: Mla | Gqa, *, moe: bool
    ) -> None:
        self.ops, self.comm = builder.ops, builder.comm
        self.attention = attention
        self.mlp_norm = builder.norm(f"{name}.post_attention_layernorm")
        self.mlp = feed_forward(builder, f"{name}.mlp", moe=moe)

    def __call__(
        self, x: Sum, residual: Tensor | None, cache: LayerCache, batch: ForwardBatch
    ) -> tuple[Sum, Tensor]:
        """The layer's input is `x + residual`, and its output likewise: the next norm adds them."""
        attended, residual = self.attention(x, residual, cache, batch)
        x = self.comm.heads.all_reduce_for_norm(attended)
        normed, residual = add_norm(self.ops, x, residual, self.mlp_norm, self.mlp.feeds)
        return self.mlp.for_norm(normed, batch), residual


class Mtp:
    """From the hidden state at i and the token at i + 1, predicts the token at i + 2."""

    def __init__(self, builder: LayerBuilder, name: str) -> None:
        config, hidden = builder.config, builder.config.hidden_size
        self.ops, self.width = builder.ops, hidden
        self.embedding_norm = builder.norm(f"{name}.enorm")
        self.hidden_norm = builder.norm(f"{name}.hnorm")
        self.projection = Linear(
            builder.source.matrix(WeightSlice.of(f"{name}.eh_proj", hidden, 2 * hidden))
        )
        attention = _ATTENTION[config.family.attention](builder, name, config.num_hidden_layers)
        assert isinstance(attention, Mla)
        self.attention = attention
        self.layer = Layer(builder, name, self.attention, moe=True)
        self.norm = builder.norm(f"{name}.shared_head.norm")

    def project(self, embedded: Tensor, hidden: Tensor) -> Tensor:
        first, _ = self.ops.add_norm(embedded, None, self.embedding_norm)
        second, _ = self.ops.add_norm(hidden, None, self.hidden_norm)
        joined = torch.cat([first.values, second.values], -1)
        return self.ops.linear(Activation(joined), self.projection)

    def write_cache(self, x: Tensor, cache: LayerCache, batch: ForwardBatch) -> None:
        self.attention.write_cache(x, cache, batch)

    def __call__(self, x: Tensor, cache: LayerCache, batch: ForwardBatch) -> Tensor:
        normed, _ = add_norm(self.ops, *self.layer(x, None, cache, batch), self.norm)
        return normed.values


class Decoder(Model):
    def __init__(self, builder: LayerBuilder, draft: tuple[LayerBuilder, str] | None) -> None:
        super().__init__(builder, "model.embed_tokens")
        config = builder.config
        attention = _ATTENTION[config.family.attention]
        names = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        self.layers = [
            Layer(builder, name, attention(builder, name, index), moe=config.is_moe_layer(index))
            for index, name in enumerate(names)
        ]
        self.norm = builder.norm("model.norm")
        tied = config.tie_word_embeddings
        tied = tied and not builder.source.holds("lm_head.weight", expected=False)
        self.head = self.embedding if tied else builder.vocabulary("lm_head")
        self.mtp = Mtp(*draft) if draft else None
        self.weight_bytes = builder.source.bytes + (draft[0].source.bytes if draft else 0)
        shape = attention_shape(config, self.comm.rank.heads.count)
        self.cache_spec = shape.cache_spec(builder.cache_format, draft=draft is not None)

    def __call__(self, tokens: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        x: Sum = self.embed(tokens)
        residual = None
        for layer, layer_cache in zip(self.layers, cache.layers):
            x, residual = layer(x, residual, layer_cache, batch)
        normed, _ = add_norm(self.ops, x, residual, self.norm)
        return normed.values
