"""DeepSeek's two inventions: multi-head latent attention, and its mixture of experts."""

import torch
from torch import Tensor

from rorqual.models.parts import Parts
from rorqual.models.rope import yarn_gain
from rorqual.models.sources import Cut
from rorqual.ops.batch import Batch
from rorqual.ops.weights import LatentAttention, Mlp, Moe, Router


class Mla:
    def __init__(self, parts: Parts, layer: str) -> None:
        config, source, name = parts.config, parts.source, f"{layer}.self_attn"
        hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        nope, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim

        def by_head(projection: str, size: int, in_: int) -> Cut:
            rows = parts.head_channels(heads, size)
            return Cut.of(f"{name}.{projection}", heads * size, in_, rows)

        self.ops = parts.ops
        self.input_norm = parts.norm(f"{layer}.input_layernorm")
        if rank := config.q_lora_rank:
            query = Cut.of(f"{name}.q_a_proj", rank, hidden)
            q_up = source.linear(by_head("q_b_proj", nope + rotary, rank))
            self.q_expansion = (parts.norm(f"{name}.q_a_layernorm", rank), q_up)
        else:
            query = by_head("q_proj", nope + rotary, hidden)
        self.compresses_queries = bool(rank)
        self.query_width, self.cache_width = len(query.rows), latent + rotary
        key_value = Cut.of(f"{name}.kv_a_proj_with_mqa", self.cache_width, hidden)
        self.down = source.linear(query, key_value)
        gain = yarn_gain(config.rope, config.rope.mscale_all_dim)
        self.weights = LatentAttention(
            kv_norm=parts.norm(f"{name}.kv_a_layernorm", latent),
            kv_up=source.linear(by_head("kv_b_proj", nope + value, latent)),
            rope=parts.rope,
            heads=heads // parts.comm.rank.heads.count,
            nope_dim=nope,
            value_dim=value,
            softmax_scale=gain**2 * (nope + rotary) ** -0.5,
        )
        values = parts.head_channels(heads, value)
        self.out = source.linear(Cut.of(f"{name}.o_proj", hidden, heads * value, columns=values))

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        down, residual = self.ops.norm_linear(x, residual, self.input_norm, self.down)
        q, kv = down.split_with_sizes([self.query_width, self.cache_width], -1)
        if self.compresses_queries:
            q, _ = self.ops.norm_linear(q, None, *self.q_expansion)
        mixed = self.ops.latent_attention(q, kv, self.weights, cache, batch, self.out)
        return self.ops.linear(mixed, self.out), residual

    def write_cache(self, x: Tensor, cache: Tensor, batch: Batch) -> None:
        """Only what later tokens need of these ones."""
        key_value = self.down.rows_from(self.query_width)
        kv, _ = self.ops.norm_linear(x, None, self.input_norm, key_value)
        self.ops.write_latent(kv, self.weights, cache, batch)


def load_moe(parts: Parts, name: str) -> Moe:
    """A shared expert of n times the width joins the stack as n experts."""
    config, source, rank = parts.config, parts.source, parts.comm.rank
    count, shared = config.n_routed_experts, config.n_shared_experts
    width = config.moe_intermediate_size
    held, channels = rank.experts.of(count), rank.expert_width.of(width)
    cuts = [parts.mlp_cuts(f"{name}.experts.{expert}", width, channels) for expert in held]
    for offset in range(0, shared * width, width):
        shifted = range(offset + channels.start, offset + channels.stop)
        cuts.append(parts.mlp_cuts(f"{name}.shared_experts", shared * width, shifted))

    bias = None
    if config.topk_method == "noaux_tc":
        bias = source.vector(f"{name}.gate.e_score_correction_bias", count, torch.float32)
    # V2 either normalises the weights or scales them; V3 does both.
    scales = config.architecture != "DeepseekV2ForCausalLM" or not config.norm_topk_prob
    router = Router(
        weight=source.matrix(Cut.of(f"{name}.gate", count, config.hidden_size)),
        bias=bias,
        sigmoid=config.scoring_func == "sigmoid",
        top_k=config.num_experts_per_tok,
        groups=config.n_group,
        top_groups=config.topk_group,
        normalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor if scales else 1,
    )
    experts = Mlp(source.stack([c[:2] for c in cuts]), source.stack([c[2:] for c in cuts]))
    return Moe(router, experts, held, shared, rank.experts)
