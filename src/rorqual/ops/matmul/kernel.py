"""The dense matmul ops."""

import torch
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul import gemv
from rorqual.ops.matmul.dispatch import gated_matmul, matmul
from rorqual.ops.norm.kernel import norm_for_matmul
from rorqual.ops.weights import Linear, Mlp, Norm


def linear(x: Activation, layer: Linear) -> Tensor:
    return matmul(x, layer)


def norm_linear(
    x: Tensor, residual: Tensor | None, norm: Norm, layer: Linear
) -> tuple[Tensor, Tensor]:
    if gemv.suits(x, layer):
        return gemv.norm_gemv(x, residual, norm, layer, x.dtype)
    normed, total = norm_for_matmul(x, residual, norm, layer, keep_values=False)
    return matmul(normed, layer), total


def mlp(x: Activation, weights: Mlp) -> Tensor:
    return matmul(gated_matmul(x, weights), weights.down)


def logits(x: Tensor, head: Tensor) -> Tensor:
    return matmul(Activation(x), Linear(head), dtype=torch.float32)
