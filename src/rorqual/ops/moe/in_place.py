"""Summing experts' results where they end up, on Hopper, so that none passes through memory.

The down projection adds each result to its token's row, in the L2 cache, in whatever order they
come. The rows are float16 meanwhile, which has three more bits than a result stored as bfloat16.
So that no sum overflows, each row has a unit: a power of two, from the most that it could reach.

The additions bound its speed. So the last shared expert is left to the kernel that restores the
rows, which has them in registers anyway.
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
TOKENS, OUTPUTS, STAGES = tl.constexpr(64), tl.constexpr(64), tl.constexpr(4)  # `_restore`'s tile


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
    run = 1024 if tokens > 2048 else 256  # outputs for each program
    launch(
        _restore, (-(-hidden // run), -(-tokens // TOKENS.value)), sums, units, out,
        folded.quantised, folded.scale, inner.scale.stride(0), down.weight[-1], down.scale[-1],
        routes.experts, tokens, hidden, picks, groups if routes.shared else 0, run,
        num_stages=STAGES.value,
    )  # fmt: skip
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
    pick = token * PICKS + nth  # the routes are older than the last matmul
    expert = tl.load(experts + pick, nth < PICKS, -1, cache_modifier=".cg")
    share = tl.load(weights + pick, expert >= 0, 0.0, cache_modifier=".cg")
    used = (expert >= 0) & (group < GROUPS)
    weight_scales += (expert[:, None, :] * BANDS + band) * GROUPS + group[:, None, :]
    largest = tl.max(tl.abs(tl.load(weight_scales, used[:, None, :] & (band < BANDS), 0.0)), 1)
    wait_for_inputs(PDL)
    tl.store(sums + token * HIDDEN + channel, 0.0, channel < HIDDEN)
    at = group * scale_stride + pick
    scale = tl.load(scales + at, used, 0.0) * share
    least = tl.maximum(tl.sum(tl.abs(scale) * largest) * MOST_PER_GROUP, 1e-30)
    unit = ((least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    tl.store(folded + at, scale / unit, used)
    tl.store(units + token, unit)


@triton.jit(do_not_specialize=["tokens"])
def _restore(
    sums, units, out, x, x_scale, x_scale_stride, weight, weight_scale, experts, tokens,
    HIDDEN: tl.constexpr, PICKS: tl.constexpr, GROUPS: tl.constexpr, RUN: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Also adds each token's last pick, from `x` and one expert's `weight`, unless GROUPS is 0."""
    start_next(PDL)
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    start, pick, exists = tl.program_id(0) * RUN, token * PICKS + PICKS - 1, token < tokens
    channel, nth = tl.arange(0, 128)[None, :], tl.arange(0, OUTPUTS)
    wait_for_inputs(PDL)
    used = tl.load(experts + pick, exists, -1) >= 0
    unit = tl.load(units + token, exists)[:, None]
    values, scales = (), ()
    for group in tl.static_range(GROUPS):
        line = x + (pick[:, None] * GROUPS + group) * 128
        values += (tl.load(line + channel, used[:, None], 0.0),)  # type: ignore[assignment]
        by_token = tl.load(x_scale + group * x_scale_stride + pick, used, 0.0)
        scales += (by_token,)  # type: ignore[assignment]
    for first in tl.range(start, tl.minimum(start + RUN, HIDDEN), OUTPUTS, num_stages=STAGES):
        at = token[:, None] * HIDDEN + nth[None, :] + tl.multiple_of(first, OUTPUTS)
        total = tl.load(sums + at, exists[:, None]).to(tl.float32)
        for group in tl.static_range(GROUPS):
            b = tl.load(weight + ((first + nth[:, None]) * GROUPS + group) * 128 + channel)
            scale = tl.load(weight_scale + first // 128 * GROUPS + group) * scales[group]
            total += tl.dot(values[group], b.T) * scale[:, None]
        tl.store(out + at, total * unit, exists[:, None])
