"""Multi-head latent attention (MLA)."""

from collections.abc import Sequence

from torch import Tensor

from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.layers.residual import norm_linear
from rorqual.models.layers.rope import yarn_gain
from rorqual.models.loading.sources import WeightSlice
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.weights import LatentAttention
from rorqual.parallel.comm import Sum


class Mla:
    def __init__(
        self,
        builder: LayerBuilder,
        layer: str,
        before_kv: Sequence[WeightSlice] = (),
        before_queries: Sequence[WeightSlice] = (),
    ) -> None:
        """A subclass may join projections of its own to the two that have the same input."""
        config, source, name = builder.config, builder.source, f"{layer}.self_attn"
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        nope, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim

        def by_head(projection: str, size: int, in_: int) -> WeightSlice:
            rows = builder.head_channels(heads, size)
            return WeightSlice.of(f"{name}.{projection}", heads * size, in_, rows)

        self.ops = builder.ops
        self.input_norm = builder.norm(f"{layer}.input_layernorm")
        if rank := config.q_lora_rank:
            query = WeightSlice.of(f"{name}.q_a_proj", rank, hidden)
            q_up = source.linear(*before_queries, by_head("q_b_proj", nope + rotary, rank))
            self.q_expansion = (builder.norm(f"{name}.q_a_layernorm", rank), q_up)
        else:
            query = by_head("q_proj", nope + rotary, hidden)
        self.compresses_queries = bool(rank)
        self.query_width, self.kv_width = len(query.rows), latent + rotary
        key_value = WeightSlice.of(f"{name}.kv_a_proj_with_mqa", self.kv_width, hidden)
        self.down = source.linear(query, *before_kv, key_value)
        gain = yarn_gain(config.rope, config.rope.mscale_all_dim)
        self.weights = LatentAttention(
            kv_norm=builder.norm(f"{name}.kv_a_layernorm", latent),
            kv_up=source.linear(by_head("kv_b_proj", nope + value, latent)),
            rope=builder.rope,
            heads=heads // builder.comm.rank.heads.count,
            nope_dim=nope,
            value_dim=value,
            softmax_scale=gain**2 * (nope + rotary) ** -0.5,
        )
        values = builder.head_channels(heads, value)
        self.out = source.linear(
            WeightSlice.of(f"{name}.o_proj", hidden, heads * value, columns=values)
        )

    def __call__(
        self, x: Sum, residual: Tensor | None, cache: LayerCache, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        down, residual = norm_linear(self.ops, x, residual, self.input_norm, self.down)
        q, kv = down.split_with_sizes([self.query_width, self.kv_width], -1)
        if self.compresses_queries:
            q, _ = self.ops.norm_linear(q, None, *self.q_expansion)

        def attention(batch: ForwardBatch, q: Tensor, kv: Tensor) -> Activation:
            return self.attend(q, kv, cache, batch)

        return self.ops.linear(batch.attend(attention, q, kv), self.out), residual

    def attend(self, q: Tensor, kv: Tensor, cache: LayerCache, batch: ForwardBatch) -> Activation:
        return self.ops.latent_attention(q, kv, self.weights, cache["latent"], batch, self.out)

    def write_cache(self, x: Tensor, cache: LayerCache, batch: ForwardBatch) -> None:
        """Only what later tokens need of these ones."""
        key_value = self.down.rows_from(self.query_width)
        kv, _ = self.ops.norm_linear(x, None, self.input_norm, key_value)
        self.ops.write_latent(kv, self.weights, cache["latent"], batch)
