"""A layer's experts. The shared one is stored in another format than the rest, so it runs apart."""

from dataclasses import replace

import torch
from torch import Tensor

from rorqual.config.layout import AllToAll
from rorqual.config.v4 import LayerKind
from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.layers.feed_forward import Dispatched, Gathered
from rorqual.models.loading.sources import WeightSlice
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.weights import Mlp, Moe, Router


class GatheredExperts:
    """As `Gathered`, with one gather and one sum for both kinds."""

    def __init__(self, builder: LayerBuilder, routed: Moe, shared: str) -> None:
        self.ops, self.comm = builder.ops, builder.comm
        self.routed, self.shared = routed, builder.mlp(shared)

    def __call__(self, x: Tensor, tokens: Tensor | None, batch: ForwardBatch) -> Tensor:
        comm, counts = self.comm, batch.group_tokens
        every = Activation(comm.gather_tokens(x, counts))
        if tokens is not None:  # the copy is aligned, as kernels were compiled to expect
            tokens = comm.gather_tokens(tokens.clone(), counts)
        routed = self.ops.moe(every, self.routed, batch.live, tokens)
        both = self.ops.add_outputs(routed, self.ops.mlp(every, self.shared))
        return comm.sum_tokens(both, counts)


class DispatchedExperts:
    """The shared one stays within each attention group, as a dense MLP does."""

    def __init__(self, builder: LayerBuilder, routed: Moe, shared: str, exchange: AllToAll) -> None:
        self.routed = Dispatched(builder, routed, exchange)
        builder = replace(builder, comm=builder.comm.within_group())
        self.shared = Gathered(builder, builder.mlp(shared))

    def __call__(self, x: Tensor, tokens: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self.routed(Activation(x), batch, tokens) + self.shared(Activation(x), batch)


def experts(
    builder: LayerBuilder, name: str, kind: LayerKind
) -> GatheredExperts | DispatchedExperts:
    """The result takes an attention group's tokens, with their ids if it routes by those."""
    routed, shared = _load_routed(builder, name, kind), f"{name}.shared_experts"
    if exchange := builder.comm.rank.all_to_all:
        return DispatchedExperts(builder, routed, shared, exchange)
    return GatheredExperts(builder, routed, shared)


def _load_routed(builder: LayerBuilder, name: str, kind: LayerKind) -> Moe:
    config, source, rank = builder.config, builder.source, builder.comm.rank
    assert config.v4
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    bias = by_token = None
    if kind.routes_by_token:
        by_token = source.array(f"{name}.gate.tid2eid", config.vocab_size, top_k, choices=count)
    else:
        bias = source.vector(f"{name}.gate.bias", count, torch.float32)
    router = Router(
        weight=source.matrix(WeightSlice.of(f"{name}.gate", count, config.hidden_size)),
        bias=bias,
        sigmoid=config.scoring_func == "sigmoid",
        top_k=top_k,
        groups=1,
        top_groups=1,
        normalise=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        root_softplus=config.scoring_func == "sqrtsoftplus",
        by_token=by_token,
    )
    width, held = config.moe_intermediate_size, rank.experts.of(count)
    channels = rank.expert_width.of(width)
    cuts = [builder.mlp_slices(f"{name}.experts.{expert}", width, channels) for expert in held]
    expected = config.v4.expert_dtype == "fp4"
    fp4 = source.holds(f"{cuts[0][0].name}.weight", expected=expected, dtype="I8")
    gate_up = source.stack([cut[:2] for cut in cuts], fp4=fp4)
    down = source.stack([cut[2:] for cut in cuts], fp4=fp4)
    return Moe(router, Mlp(gate_up, down, builder.swiglu_limit), held, 0, rank.experts)
