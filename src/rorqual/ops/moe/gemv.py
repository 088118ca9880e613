"""A lone token's 16-bit experts, on the ordinary multipliers.

A program takes a few whole rows, which a tensor core could not. So the first kernel reaches every
processor and still applies SiLU, and the second sums the picks itself. The weights are read once,
so they are the first to leave the L2 cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.matmul.quantise import swiglu
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import launch, platform, prefetch, start_next, wait_for_inputs
from rorqual.ops.weights import Mlp

UP_ROWS, UP_WARPS = 4, 4
DOWN_ROWS, DOWN_WARPS, DOWN_DEPTH = 4, 2, 6
SHARED_AHEAD_BYTES = 4 << 20
MOST_INPUTS, MOST_PICKED = 4096, 16384  # channels of a row and of all picks: loops are unrolled


def suits(stack: Mlp, routes: Routes) -> bool:
    (tokens, picks), (hidden, width) = routes.experts.shape, stack.down.weight.shape[-2:]
    is_plain = stack.down.weight.itemsize == 2 and hidden % 16 == 0 and width % 16 == 0
    is_small = hidden <= MOST_INPUTS and picks * width <= MOST_PICKED
    return tokens == 1 and is_plain and is_small and not platform().invariant


def run_experts(x: Tensor, stack: Mlp, routes: Routes) -> Tensor:
    """The weighted sum of the token's picks."""
    gate_up, down = stack.gate_up.weight, stack.down.weight
    picks, (hidden, width) = routes.experts.shape[1], down.shape[-2:]
    inner, out = x.new_empty((picks, width)), x.new_empty((1, hidden))
    shared = gate_up[len(gate_up) - routes.shared :]
    launch(
        _gate_and_up, (width // UP_ROWS, picks),
        x, gate_up, routes.experts, inner, shared, min(shared.nbytes, SHARED_AHEAD_BYTES),
        hidden, width, float(stack.limit), UP_ROWS, 32 * UP_WARPS, num_warps=UP_WARPS,
    )  # fmt: skip
    launch(
        _down_and_sum, (hidden // DOWN_ROWS,), inner, down, routes.experts, routes.weights, out,
        width, hidden, picks, DOWN_ROWS, 32 * DOWN_WARPS, DOWN_DEPTH, num_warps=DOWN_WARPS,
    )  # fmt: skip
    return out


@triton.jit
def _gate_and_up(
    x, weight, experts, out, ahead, ahead_bytes,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, LIMIT: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The last picks go first: they are the shared experts, which are on their way already."""
    pick = tl.num_programs(1) - 1 - tl.program_id(1)
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 8 * LANES)[None, :]
    prefetch(ahead, ahead_bytes, PDL)
    wait_for_inputs(PDL)
    expert = tl.load(experts + pick)
    if expert < 0:
        return
    weight += (expert * 2 * WIDTH + row).to(tl.int64)[:, None] * INPUTS + channel
    gate, up = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for start in tl.static_range(0, INPUTS, 8 * LANES):
        inside = start + channel < INPUTS
        gates = tl.load(weight + start, inside, 0.0, eviction_policy="evict_first")
        ups = tl.load(weight + WIDTH * INPUTS + start, inside, 0.0, eviction_policy="evict_first")
        vector = tl.load(x + start + channel, inside, 0.0)
        gate, up = gate + _by_thread(gates, vector), up + _by_thread(ups, vector)
    gate, up = tl.split(tl.sum(tl.join(gate, up), 1).to(out.dtype.element_ty))
    tl.store(out + pick * WIDTH + row, swiglu(gate, up, LIMIT))


@triton.jit
def _down_and_sum(
    x, weight, experts, shares, out,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PICKS: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Loads run DEPTH steps ahead. The routes are older than `x`, so the first need not wait."""
    PARTS: tl.constexpr = (INPUTS + 8 * LANES - 1) // (8 * LANES)
    AHEAD: tl.constexpr = min(DEPTH, PICKS * PARTS)
    start_next(PDL)
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 8 * LANES)[None, :]
    weight += row[:, None] * INPUTS + channel
    routes = ()
    for pick in tl.static_range(PICKS):
        expert = tl.load(experts + pick, cache_modifier=".cg")
        share = tl.load(shares + pick, cache_modifier=".cg")
        routes += ((expert, tl.where(expert >= 0, share, 0.0)),)  # type: ignore[assignment]
    total, steps, vectors = tl.zeros((ROWS, LANES), tl.float32), (), ()
    for step in tl.static_range(PICKS * PARTS + AHEAD):
        if step == AHEAD:
            wait_for_inputs(PDL)
            for nth in tl.static_range(AHEAD):
                vectors += (tl.load(steps[nth][2], steps[nth][3], 0.0),)  # type: ignore[assignment]
        if step >= AHEAD:
            weights, share = steps[step - AHEAD][:2]  # type: ignore[var-annotated]
            total += _by_thread(weights, vectors[step - AHEAD]) * share
        if step < PICKS * PARTS:
            expert, share = routes[step // PARTS]
            start = step % PARTS * 8 * LANES
            inside = (expert >= 0) & (start + channel < INPUTS)
            rows = weight + expert.to(tl.int64) * OUTPUTS * INPUTS + start
            weights = tl.load(rows, inside, 0.0, eviction_policy="evict_first")
            source = x + step // PARTS * INPUTS + start + channel
            steps += ((weights, share, source, inside),)  # type: ignore[assignment]
            if step >= AHEAD:
                vectors += (tl.load(source, inside, 0.0),)  # type: ignore[assignment]
    tl.store(out + row, tl.sum(total, 1))


@triton.jit
def _by_thread(weights, vector):
    """The sums of eight products each, which need no other thread."""
    products = weights.to(tl.float32) * vector.to(tl.float32)
    return tl.sum(products.reshape(weights.shape[0], weights.shape[1] // 8, 8), 2)
