"""A few tokens' FP8 down projections and their sum, on any GPU that multiplies FP8.

A program serves one token, and asks for its rows of all that token's experts at once. The rows are
folded: each line of the product is one group of a row, and meets the same group of its own pick.
"""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.matmul.quantise import quantise_groups
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import launch, start_next, wait_for_inputs
from rorqual.ops.weights import Linear

HEIGHT = tl.constexpr(64)  # a tensor core's lines
MOST_TOKENS = 2  # more would share experts, which the usual kernels read once
MOST_PICKS = 10  # their tiles fit the smallest shared memory


def down_and_sum(inner: Tensor, layer: Linear, routes: Routes) -> Tensor:
    (tokens, picks), outputs = routes.experts.shape, layer.weight.shape[-2]
    out, fold = inner.new_empty((tokens, outputs)), layer.inputs // FP8_BLOCK
    launch(
        _down_portable, (tokens, outputs * fold // HEIGHT.value),
        inner, layer.weight, layer.scale, routes.experts, routes.weights, out, outputs,
        picks, fold, layer.power_of_two_scales,
    )  # fmt: skip
    return out


@triton.jit
def _down_portable(
    x, weight, weight_scale, experts, shares, out, outputs,
    PICKS: tl.constexpr, FOLD: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The routes are older than the last matmul, so the weights need not wait."""
    OUTPUTS: tl.constexpr = HEIGHT // FOLD
    LINES: tl.constexpr = max(triton.next_power_of_2(PICKS * FOLD), 16)
    start_next(PDL)
    token, first = tl.program_id(0), tl.program_id(1) * OUTPUTS
    row, line, channel = tl.arange(0, HEIGHT)[:, None], tl.arange(0, LINES), tl.arange(0, 128)
    experts, shares = experts + token * PICKS, shares + token * PICKS
    chosen, tiles = (), ()
    for pick in tl.static_range(PICKS):
        chosen += (tl.load(experts + pick, cache_modifier=".cg"),)  # type: ignore[assignment]
    expert = tl.load(experts + line // FOLD, line < PICKS * FOLD, -1, cache_modifier=".cg")
    for pick in tl.static_range(PICKS):
        rows = weight + (chosen[pick] * outputs + first).to(tl.int64) * FOLD * 128 + row * 128
        tile = tl.load(rows + channel, chosen[pick] >= 0, 0.0, eviction_policy="evict_first")
        tiles += (tile,)  # type: ignore[assignment]
    band = expert * (outputs // 128) + first // 128
    share = tl.load(shares + line // FOLD, expert >= 0, 0.0, cache_modifier=".cg")
    share *= tl.load(weight_scale + band * FOLD + line % FOLD, expert >= 0, 0.0)
    x += (token * PICKS * FOLD + line)[:, None] * 128 + channel
    wait_for_inputs(PDL)

    values = tl.load(x, (expert >= 0)[:, None], 0.0)
    small, scale = quantise_groups(values, weight.dtype.element_ty, POWER_OF_TWO)
    total = tl.zeros((HEIGHT, LINES), tl.float32)
    for pick in tl.static_range(PICKS):
        total = tl.where(line == pick * FOLD + row % FOLD, tl.dot(tiles[pick], small.T), total)
    total = (total * (scale * share)).reshape(OUTPUTS, FOLD, LINES)
    tl.store(out + token * outputs + first + tl.arange(0, OUTPUTS), tl.sum(tl.sum(total, 2), 1))
