"""RMS norm, fused with the residual add before it and the FP8 quantisation after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul import gemv
from rorqual.ops.matmul.quantise import quantise_groups, with_room_to_quantise
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.weights import Linear, Moe, Norm

SPREAD_TOKENS = 4  # with no more, a wide row is shared among programs
PART_GROUPS = 8


def add_norm(
    x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | Moe | None = None
) -> tuple[Activation, Tensor]:
    if isinstance(feeds, Moe):
        router = Linear(feeds.router.weight)
        if gemv.suits(x, router):
            normed = with_room_to_quantise(x.new_empty(x.shape), feeds.experts.gate_up)
            logits, total = gemv.norm_gemv(x, residual, norm, router, torch.float32, normed, feeds)
            return normed._replace(logits=logits), total
        feeds = feeds.experts.gate_up
    return norm_for_matmul(x, residual, norm, feeds, keep_values=True)


def norm_for_matmul(
    x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | None, keep_values: bool
) -> tuple[Activation, Tensor]:
    tokens, width = x.shape
    out = with_room_to_quantise(x.new_empty(x.shape), feeds)
    total = None if residual is None else x.new_empty(x.shape)
    groups = bucket(-(-width // 128))
    is_spread = tokens <= SPREAD_TOKENS and groups > 2 * PART_GROUPS and not platform().invariant
    part = PART_GROUPS if is_spread else groups
    most_warps = 16 if tokens <= 128 and not is_spread and not platform().invariant else 8
    launch(
        _add_norm_kernel, (tokens, -(-width // (128 * part))), x, residual, norm.gain, total,
        out.values if keep_values or out.quantised is None else None, out.quantised, out.scale,
        norm.eps, x.stride(0), 0 if residual is None else residual.stride(0),
        0 if out.quantised is None else out.quantised.shape[0],
        width, groups, part, feeds is not None and feeds.power_of_two_scales,
        num_warps=min(max(groups // 2, 1), most_warps),
    )  # fmt: skip
    return out, x if total is None else total


@triton.jit
def _add_norm_kernel(
    x, residual, gain, total, values, quantised, scales, eps, x_stride, residual_stride,
    scale_stride, WIDTH: tl.constexpr, GROUPS: tl.constexpr, PART: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program sums the squares of a whole row, and does the rest for PART of its groups."""
    start_next(PDL)
    token, group = tl.program_id(0).to(tl.int64), tl.arange(0, PART)
    if PART < GROUPS:
        group += tl.program_id(1) * PART
    channel = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    inside = channel < WIDTH
    gains = tl.load(gain + channel, inside, 0.0)
    wait_for_inputs(PDL)
    x += token * x_stride
    if residual is not None:
        residual += token * residual_stride
    row = _add(x, residual, channel, WIDTH)
    whole = _add(x, residual, tl.arange(0, GROUPS * 128), WIDTH) if PART < GROUPS else row
    if residual is not None:
        tl.store(total + token * WIDTH + channel, row, inside)
    store_normed(
        row, whole, gains, eps, values, quantised, scales, scale_stride, token, group,
        WIDTH, POWER_OF_TWO,
    )  # fmt: skip


@triton.jit
def store_normed(
    row, whole, gains, eps, values, quantised, scales, scale_stride, token, group,
    WIDTH: tl.constexpr, POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """`row` is [groups, 128]: some groups of the `whole` row, or all."""
    channel = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    at, inside, wide = token * WIDTH + channel, channel < WIDTH, whole.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    normed = (row.to(tl.float32) * inverse * gains).to(row.dtype)
    if values is not None:
        tl.store(values + at, normed, inside)
    if quantised is not None:
        small, scale = quantise_groups(normed, quantised.dtype.element_ty, POWER_OF_TWO)
        # As many to a thread as it has values, or they would all change threads first.
        tl.store(quantised + tl.max_contiguous(at, [1, 8]), small, inside)
        tl.store(scales + group * scale_stride + token, scale, group < WIDTH // 128)


@triton.jit
def _add(x, residual, channel, WIDTH: tl.constexpr):
    row = tl.load(x + channel, channel < WIDTH, 0.0)
    if residual is not None:
        other = tl.load(residual + channel, channel < WIDTH, 0.0)
        row = (row.to(tl.float32) + other.to(tl.float32)).to(row.dtype)
    return row
