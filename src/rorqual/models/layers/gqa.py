"""Grouped-query attention, as Llama, Qwen2 and Qwen3 have it."""

from torch import Tensor

from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.layers.residual import norm_linear
from rorqual.models.loading.sources import WeightSlice
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.weights import GroupedAttention
from rorqual.parallel.comm import Sum


class Gqa:
    def __init__(self, builder: LayerBuilder, layer: str) -> None:
        config, name = builder.config, f"{layer}.self_attn"
        hidden, size = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        queries, keys = builder.head_channels(heads, size), builder.head_channels(kv_heads, size)
        normed = config.family.qk_norm
        out_bias = config.attention_bias and not config.family.qkv_bias

        self.ops = builder.ops
        self.input_norm = builder.norm(f"{layer}.input_layernorm")
        self.qkv = builder.source.linear(
            WeightSlice.of(f"{name}.q_proj", heads * size, hidden, queries),
            WeightSlice.of(f"{name}.k_proj", kv_heads * size, hidden, keys),
            WeightSlice.of(f"{name}.v_proj", kv_heads * size, hidden, keys),
            bias=config.attention_bias or config.family.qkv_bias,
        )
        self.weights = GroupedAttention(
            q_norm=builder.norm(f"{name}.q_norm", size) if normed else None,
            k_norm=builder.norm(f"{name}.k_norm", size) if normed else None,
            rope=builder.rope,
            heads=len(queries) // size,
            kv_heads=len(keys) // size,
            head_dim=size,
            softmax_scale=size**-0.5,
        )
        self.out = builder.source.linear(
            WeightSlice.of(f"{name}.o_proj", hidden, heads * size, columns=queries),
            # The ranks' outputs are summed, so only one of them adds the bias.
            bias=out_bias and builder.comm.rank.heads.index == 0,
        )

    def __call__(
        self, x: Sum, residual: Tensor | None, cache: LayerCache, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        qkv, residual = norm_linear(self.ops, x, residual, self.input_norm, self.qkv)

        def attention(batch: ForwardBatch, qkv: Tensor) -> Activation:
            entries = cache["key_value"]
            return self.ops.grouped_attention(qkv, self.weights, entries, batch, self.out)

        return self.ops.linear(batch.attend(attention, qkv), self.out), residual
