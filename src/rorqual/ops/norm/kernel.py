"""RMS norm, fused with the residual add before it and the FP8 quantisation after it."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul.quantise import quantise_groups, with_room_to_quantise
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.weights import Linear, Norm


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | None = None
) -> tuple[Activation, Tensor]:
    return norm_for_matmul(x, residual, norm, feeds, keep_values=True)


def norm_for_matmul(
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
        num_warps=min(max(groups // 2, 1), 16 if tokens <= 128 and not platform().invariant else 8),
    )  # fmt: skip
    return out, x if total is None else total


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
    if residual is not None:
        other = tl.load(residual + token * residual_stride + channel, inside, 0.0)
        row = (row.to(tl.float32) + other.to(tl.float32)).to(row.dtype)
        tl.store(total + token * WIDTH + channel, row, inside)
    store_normed(
        row, gains, eps, values, quantised, scales, scale_stride, token, channel,
        WIDTH, POWER_OF_TWO,
    )  # fmt: skip


@triton.jit
def store_normed(
    row, gains, eps, values, quantised, scales, scale_stride, token, channel,
    WIDTH: tl.constexpr, POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """`row` and `channel` are [groups, 128]."""
    at, inside, group = token * WIDTH + channel, channel < WIDTH, tl.arange(0, row.shape[0])
    wide = row.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gains).to(row.dtype)
    if values is not None:
        tl.store(values + at, normed, inside)
    if quantised is not None:
        small, scale = quantise_groups(normed, quantised.dtype.element_ty, POWER_OF_TWO)
        # As many to a thread as it has values, or they would all change threads first.
        tl.store(quantised + tl.max_contiguous(at, [1, 8]), small, inside)
        tl.store(scales + group * scale_stride + token, scale, group < WIDTH // 128)
