"""Embeddings, norms and matrix products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.kernels.launch import launch, start_next, wait_for_inputs
from rorqual.ops.kernels.products import gated_product, product
from rorqual.ops.kernels.quantise import quantise_groups, with_room_to_quantise
from rorqual.ops.kernels.tiles import bucket
from rorqual.ops.weights import Linear, Mlp, Norm


def embed(tokens: Tensor, table: Tensor, first_id: int) -> Tensor:
    held, width = table.shape
    out = table.new_empty((tokens.shape[0], width))
    grid = (tokens.shape[0], -(-width // 1024))
    launch(_embed, grid, tokens, table, out, tokens.stride(0), first_id, held, width)
    return out


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | None = None
) -> tuple[Activation, Tensor]:
    return _add_norm(x, residual, norm, feeds, keep_values=True)


def linear(x: Activation, layer: Linear) -> Tensor:
    return product(x, layer)


def norm_linear(
    x: Tensor, residual: Tensor | None, norm: Norm, layer: Linear
) -> tuple[Tensor, Tensor]:
    normed, total = _add_norm(x, residual, norm, layer, keep_values=False)
    return product(normed, layer), total


def mlp(x: Activation, weights: Mlp) -> Tensor:
    return product(gated_product(x, weights), weights.down)


def logits(x: Tensor, head: Tensor) -> Tensor:
    return product(Activation(x), Linear(head), dtype=torch.float32)


def _add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | None, keep_values: bool
) -> tuple[Activation, Tensor]:
    tokens, width = x.shape
    out = with_room_to_quantise(x.new_empty(x.shape), feeds)
    total = None if residual is None else x.new_empty(x.shape)
    groups = bucket(-(-width // 128))
    launch(
        _add_norm_kernel, (tokens,), x, residual, norm.gain, total,
        out.values if keep_values or out.quantised is None else None, out.quantised, out.scale,
        norm.eps, x.stride(0), 0 if residual is None else residual.stride(0),
        0 if out.quantised is None else out.quantised.shape[0],
        width, groups, feeds is not None and feeds.power_of_two_scales,
        num_warps=min(max(groups // 2, 1), 16 if tokens <= 128 else 8),
    )  # fmt: skip
    return out, x if total is None else total


@triton.jit(do_not_specialize=["stride", "first_id"], do_not_specialize_on_alignment=["tokens"])
def _embed(tokens, table, out, stride, first_id, held, width, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    index = tl.load(tokens + token * stride).to(tl.int64) - first_id
    channel = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    inside = channel < width
    row = tl.load(table + index * width + channel, inside & (index >= 0) & (index < held), 0.0)
    tl.store(out + token * width + channel, row, inside)


@triton.jit
def _add_norm_kernel(
    x, residual, gain, total, values, quantised, scales, eps, x_stride, residual_stride,
    scale_stride, WIDTH: tl.constexpr, GROUPS: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    channel = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    inside = channel < WIDTH
    gains = tl.load(gain + channel, inside, 0.0)
    wait_for_inputs(PDL)
    row = tl.load(x + token * x_stride + channel, inside, 0.0)
    at = token * WIDTH + channel
    if residual is not None:
        other = tl.load(residual + token * residual_stride + channel, inside, 0.0)
        row = (row.to(tl.float32) + other.to(tl.float32)).to(row.dtype)
        tl.store(total + at, row, inside)
    wide = row.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gains).to(row.dtype)
    if values is not None:
        tl.store(values + at, normed, inside)
    if quantised is not None:
        small, scale = quantise_groups(normed, quantised.dtype.element_ty, POWER_OF_TWO)
        # As many to a thread as it has values, or they would all change threads first.
        tl.store(quantised + tl.max_contiguous(at, [1, 8]), small, inside)
        tl.store(scales + group * scale_stride + token, scale, group < WIDTH // 128)
