"""Grouped-query attention, as Llama, Qwen2 and Qwen3 have it."""

from torch import Tensor

from rorqual.models.parts import Parts
from rorqual.models.sources import Cut
from rorqual.ops.batch import Batch
from rorqual.ops.weights import GroupedAttention


class Gqa:
    def __init__(self, parts: Parts, layer: str) -> None:
        config, name = parts.config, f"{layer}.self_attn"
        hidden, size = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        queries, keys = parts.head_channels(heads, size), parts.head_channels(kv_heads, size)
        normed = config.architecture == "Qwen3ForCausalLM"

        self.ops = parts.ops
        self.input_norm = parts.norm(f"{layer}.input_layernorm")
        self.qkv = parts.source.linear(
            Cut.of(f"{name}.q_proj", heads * size, hidden, queries),
            Cut.of(f"{name}.k_proj", kv_heads * size, hidden, keys),
            Cut.of(f"{name}.v_proj", kv_heads * size, hidden, keys),
            bias=config.attention_bias or config.architecture == "Qwen2ForCausalLM",
        )
        self.weights = GroupedAttention(
            q_norm=parts.norm(f"{name}.q_norm", size) if normed else None,
            k_norm=parts.norm(f"{name}.k_norm", size) if normed else None,
            rope=parts.rope,
            heads=len(queries) // size,
            kv_heads=len(keys) // size,
            head_dim=size,
            softmax_scale=size**-0.5,
        )
        self.out = parts.source.linear(
            Cut.of(f"{name}.o_proj", hidden, heads * size, columns=queries),
            # The ranks' outputs are summed, so only one of them adds the bias.
            bias=config.attention_bias and parts.comm.rank.heads.index == 0,
        )
        self.cache_width = 2 * len(keys)

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        qkv, residual = self.ops.norm_linear(x, residual, self.input_norm, self.qkv)
        mixed = self.ops.grouped_attention(qkv, self.weights, cache, batch, self.out)
        return self.ops.linear(mixed, self.out), residual
