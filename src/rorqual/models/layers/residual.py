"""The norms that read the residual stream. Their input may be yet to be summed over the ranks."""

from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.interface import Ops
from rorqual.ops.weights import Linear, Moe, Norm
from rorqual.parallel.comm import Sum, Unsummed


def add_norm(
    ops: Ops, x: Sum, residual: Tensor | None, norm: Norm, feeds: Linear | Moe | None = None
) -> tuple[Activation, Tensor]:
    if isinstance(x, Unsummed):
        assert residual is not None
        first = feeds.experts.gate_up if isinstance(feeds, Moe) else feeds
        return x.add_norm(x.ours, residual, norm, first)
    return ops.add_norm(x, residual, norm, feeds)


def norm_linear(
    ops: Ops, x: Sum, residual: Tensor | None, norm: Norm, layer: Linear
) -> tuple[Tensor, Tensor]:
    if isinstance(x, Unsummed):
        normed, total = add_norm(ops, x, residual, norm, layer)
        return ops.linear(normed, layer), total
    return ops.norm_linear(x, residual, norm, layer)
