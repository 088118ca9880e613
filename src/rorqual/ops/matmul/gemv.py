"""A lone token's norm and the small matrix after it, in one kernel on the ordinary multipliers.

A program holds a few whole rows in registers, fetched while the kernels before it still run. Each
norms the token for itself, which takes less time than waiting for one more kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.batch import Activation
from rorqual.ops.matmul.quantise import quantise_groups, takes_fp8
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.runtime.prefetch import first_bytes, prefetch
from rorqual.ops.weights import Linear, Moe, Norm

MOST_WEIGHTS = 8_000_000  # with more, converting them takes longer than the norm's own kernel
MOST_INPUTS = 8192
ROUTING_AHEAD_BYTES = 8 << 20  # about what the memory can deliver while a token is routed


def suits(x: Tensor, layer: Linear) -> bool:
    outputs, inputs = layer.weight.shape
    is_plain = layer.scale is None or (takes_fp8(layer) and layer.block_rows % 16 == 0)
    is_even = inputs % FP8_BLOCK == 0 and outputs % 16 == 0 and layer.bias is None
    is_small = outputs * inputs <= MOST_WEIGHTS and inputs <= MOST_INPUTS
    return len(x) == 1 and is_plain and is_even and is_small and not platform().invariant


def norm_gemv(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    layer: Linear,
    dtype: torch.dtype,
    normed: Activation | None = None,
    feeds: Moe | None = None,
) -> tuple[Tensor, Tensor]:
    """The product and the sum. It also fills `normed` for `feeds`, and fetches shared experts."""
    outputs, width = layer.weight.shape
    groups = bucket(width // FP8_BLOCK)
    rows = min(max(bucket(outputs // 256), 4), 16, 256 // groups)
    warps = min(max(groups // 4, 1), 16)
    out = x.new_empty((1, outputs), dtype=dtype)
    total = None if residual is None else x.new_empty(x.shape)
    values, quantised, scales = normed[:3] if normed else (None, None, None)
    reader = feeds.experts.gate_up if feeds else layer
    ahead: tuple[Tensor | None, int] = (None, 0)
    if feeds and feeds.shared > 1:  # the experts' own kernel fetches the last
        ahead = first_bytes(reader.weight[-feeds.shared : -1], ROUTING_AHEAD_BYTES)
    launch(
        _norm_gemv, (outputs // rows + (normed is not None),),
        x, residual, norm.gain, layer.weight, layer.scale, out, total, values, quantised, scales,
        norm.eps, 0 if scales is None else scales.stride(0), outputs, *ahead,
        width, groups, rows, layer.block_rows, reader.power_of_two_scales,
        num_warps=warps,
    )  # fmt: skip
    return out, x if total is None else total


@triton.jit
def _norm_gemv(
    x, residual, gain, weight, weight_scale, out, total, values, quantised, scales,
    eps, scale_stride, outputs, ahead, ahead_bytes,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, ROWS: tl.constexpr, SCALE_ROWS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With `values`, the last program stores the normed token and multiplies nothing."""
    first, group = tl.program_id(0) * ROWS, tl.arange(0, GROUPS)
    # Eight to a thread whatever their type, or they would have to change threads.
    channel = tl.max_contiguous(tl.arange(0, GROUPS * 128), 8)[None, :]
    inside, is_group = channel < WIDTH, group < WIDTH // 128
    row = first % outputs + tl.arange(0, ROWS)
    weights = tl.load(weight + row[:, None] * WIDTH + channel, inside, 0.0)
    if weight_scale is not None:
        band = first % outputs // SCALE_ROWS
        by_group = tl.load(weight_scale + band * (WIDTH // 128) + group, is_group, 0.0)
    gains = tl.load(gain + channel, inside, 0.0)
    if ahead is not None:
        prefetch(ahead, ahead_bytes, PDL)
    wait_for_inputs(PDL)

    vector = tl.load(x + channel, inside, 0.0)
    if residual is not None:
        other = tl.load(residual + channel, inside, 0.0)
        vector = (vector.to(tl.float32) + other.to(tl.float32)).to(vector.dtype)
        tl.store(total + channel, vector, inside & (first == 0))
    wide = vector.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    vector = (wide * inverse * gains).to(vector.dtype)
    if values is not None:  # noqa: SIM102  # this test is made at compile time
        if first == outputs:
            tl.store(values + channel, vector, inside)
            if quantised is not None:
                dtype: tl.constexpr = quantised.dtype.element_ty
                small, scale = quantise_groups(vector.reshape(GROUPS, 128), dtype, POWER_OF_TWO)
                tl.store(quantised + channel, small.reshape(channel.shape), inside)
                tl.store(scales + group * scale_stride, scale, is_group)
            return
    if weight_scale is not None:
        rounded, step = quantise_groups(vector.reshape(GROUPS, 128), weights.dtype, POWER_OF_TWO)
        vector = (rounded.to(tl.float32) * (step * by_group)[:, None]).reshape(channel.shape)
    tl.store(out + row, tl.sum(weights.to(tl.float32) * vector.to(tl.float32), 1))
