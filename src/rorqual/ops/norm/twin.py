"""RMS norm, with the residual add before it."""

import torch
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.weights import Linear, Moe, Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.gain).to(x)


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | Moe | None = None
) -> tuple[Activation, Tensor]:
    """The normed sum, and the sum. The inputs are left as they are, and `x` may be a column slice.

    `feeds` is what will read the result, so that a kernel can quantise it, or apply the router.
    """
    total = x if residual is None else x + residual
    return Activation(rms_norm(total, norm)), total
