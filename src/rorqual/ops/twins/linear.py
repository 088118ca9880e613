"""Embeddings, norms and matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.core.model_config import FP8_BLOCK
from rorqual.ops import fp8
from rorqual.ops.batch import Activation
from rorqual.ops.weights import Linear, Mlp, Norm


def embed(tokens: Tensor, table: Tensor, first_id: int) -> Tensor:
    """`table` holds the ids from `first_id` on. Any other id, negative ones too, gives zeros."""
    index = tokens - first_id
    held = (index >= 0) & (index < len(table))
    return F.embedding(index * held, table).masked_fill(~held[:, None], 0)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps) * norm.gain).to(x)


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | None = None
) -> tuple[Activation, Tensor]:
    """The normed sum, and the sum. The inputs are left as they are, and `x` may be a column slice.

    `feeds` is the Linear that will read the result, so that a kernel can quantise for it.
    """
    total = x if residual is None else x + residual
    return Activation(rms_norm(total, norm)), total


def linear(x: Activation, layer: Linear) -> Tensor:
    values = x.values
    if layer.scale is None:
        return F.linear(values, layer.weight, layer.bias)
    quantised, scale = fp8.quantise(values, layer.weight.dtype, layer.power_of_two_scales)
    rounded = quantised.float() * scale.repeat_interleave(FP8_BLOCK, -1)
    bias = None if layer.bias is None else layer.bias.float()
    return F.linear(rounded, fp8.dequantise(layer), bias).to(values.dtype)


def norm_linear(
    x: Tensor, residual: Tensor | None, norm: Norm, layer: Linear
) -> tuple[Tensor, Tensor]:
    """`add_norm` and then `linear`: the product, and the sum."""
    normed, total = add_norm(x, residual, norm)
    return linear(normed, layer), total


def mlp(x: Activation, weights: Mlp) -> Tensor:
    gate, up = linear(x, weights.gate_up).float().chunk(2, -1)
    return linear(Activation((F.silu(gate) * up).to(x.values.dtype)), weights.down)


def logits(x: Tensor, head: Tensor) -> Tensor:
    """Float32, whatever the compute type."""
    return F.linear(x.float(), head.float())
