"""Summing experts' results where they end up, on Hopper, so that none passes through memory.

The down projection adds each result to its token's row, in the L2 cache, in whatever order they
come. The rows are float16 meanwhile, which has three more bits than a result stored as bfloat16.
So that no sum overflows, each row has a unit: a power of two, from the most that it could reach.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.batch import Activation
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import launch, start_next, wait_for_inputs
from rorqual.ops.weights import Linear

# A group's largest dot product, over half of float16's range.
MOST_PER_GROUP = tl.constexpr(FP8_BLOCK * 448.0**2 / 2**15)


def sum_in_place(inner: Activation, down: Linear, routes: Routes) -> Tensor:
    """`inner` has a row for each pick."""
    from rorqual.ops.matmul import hopper  # late: see `Platform.has_gluon`

    assert inner.scale is not None and down.scale is not None
    (tokens, picks), (_, bands, groups) = routes.experts.shape, down.scale.shape
    hidden = down.weight.shape[1]
    out = inner.values.new_empty((tokens, hidden))
    sums, units = out.view(torch.float16), routes.weights.new_empty(tokens)
    folded = inner._replace(scale=torch.empty_like(inner.scale))
    launch(
        _clear, (tokens,), sums, units, folded.scale, inner.scale, inner.scale.stride(0),
        down.scale, routes.experts, routes.weights, hidden, picks, bands, groups, bucket(hidden),
    )  # fmt: skip
    hopper.matmul(folded, down, routes, Activation(sums), gated=False, adds=True)
    launch(_restore, (tokens,), sums, units, out, hidden, bucket(hidden))
    return out


@triton.jit
def _clear(
    sums, units, folded, scales, scale_stride, weight_scales, experts, weights,
    HIDDEN: tl.constexpr, PICKS: tl.constexpr, BANDS: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Also finds the row's unit, and folds that and each pick's weight into the pick's scales."""
    start_next(PDL)
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    nth = tl.arange(0, triton.next_power_of_2(PICKS))[:, None]
    group = tl.arange(0, triton.next_power_of_2(GROUPS))[None, :]
    band = tl.arange(0, triton.next_power_of_2(BANDS))[None, :, None]
    wait_for_inputs(PDL)
    tl.store(sums + token * HIDDEN + channel, 0.0, channel < HIDDEN)
    pick = token * PICKS + nth
    expert = tl.load(experts + pick, nth < PICKS, -1)
    used = (expert >= 0) & (group < GROUPS)
    at = group * scale_stride + pick
    scale = tl.load(scales + at, used, 0.0) * tl.load(weights + pick, expert >= 0, 0.0)
    weight_scales += (expert[:, None, :] * BANDS + band) * GROUPS + group[:, None, :]
    largest = tl.max(tl.abs(tl.load(weight_scales, used[:, None, :] & (band < BANDS), 0.0)), 1)
    least = tl.maximum(tl.sum(tl.abs(scale) * largest) * MOST_PER_GROUP, 1e-30)
    unit = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(folded + at, scale / unit, used)
    tl.store(units + token, unit)


@triton.jit
def _restore(sums, units, out, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    start_next(PDL)
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    row = tl.load(sums + token * HIDDEN + channel, channel < HIDDEN).to(tl.float32)
    tl.store(out + token * HIDDEN + channel, row * tl.load(units + token), channel < HIDDEN)
