"""A few tokens' experts on the ordinary multipliers.

A program takes a few whole rows, which a tensor core could not. So the first kernel reaches every
processor and still applies SiLU, and the second sums the picks itself. The weights are read once,
so they are the first to leave the L2 cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.batch import Activation
from rorqual.ops.matmul.dispatch import quantised_for
from rorqual.ops.matmul.portable import SHARED_AHEAD_BYTES
from rorqual.ops.matmul.quantise import swiglu, takes_fp8
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import launch, start_next, wait_for_inputs
from rorqual.ops.runtime.prefetch import first_bytes, prefetch
from rorqual.ops.weights import Linear, Mlp

MOST_TOKENS = 4  # more would share experts, and each pick converts the weights for itself
UP_STEP = 1024  # channels
DOWN_ROWS, DOWN_WARPS, DOWN_DEPTH = 4, 2, 6
MOST_ROW_BYTES, MOST_PICKED = 8192, 16384  # the latter in channels: loops are unrolled


def suits_gate_and_up(layer: Linear, routes: Routes) -> bool:
    is_plain = layer.weight.itemsize == 2 or (takes_fp8(layer) and layer.block_rows == FP8_BLOCK)
    is_small = layer.inputs * layer.weight.itemsize <= MOST_ROW_BYTES
    return len(routes.experts) <= MOST_TOKENS and is_plain and is_small


def suits_down(layer: Linear, routes: Routes) -> bool:
    (tokens, picks), (hidden, width) = routes.experts.shape, layer.weight.shape[-2:]
    is_plain = layer.weight.itemsize == 2 and hidden % 16 == 0 and width % 16 == 0
    is_small = 2 * hidden <= MOST_ROW_BYTES and picks * width <= MOST_PICKED
    return tokens == 1 and is_plain and is_small


def gate_and_up(x: Activation, stack: Mlp, routes: Routes) -> Tensor:
    """silu(gate(x)) * up(x) for each pick. An unused pick's row holds anything."""
    layer, width = stack.gate_up, stack.down.inputs
    x, out = quantised_for(x, layer), x.values.new_empty((routes.experts.numel(), width))
    source, x_scale = (x.values, None) if layer.scale is None else (x.quantised, x.scale)
    assert source is not None
    lanes = UP_STEP * layer.weight.itemsize // 16
    launch(
        _gate_and_up, (len(out), width),
        source, x_scale, layer.weight, layer.scale, routes.experts, out,
        source.stride(0), 0 if x_scale is None else len(source), *last_shared(layer, routes),
        layer.inputs, width, routes.experts.shape[1], float(stack.limit), lanes,
        num_warps=lanes // 32,
    )  # fmt: skip
    return out


def last_shared(layer: Linear, routes: Routes) -> tuple[Tensor, int]:
    """What gate and up prefetch while the tokens are routed."""
    return first_bytes(layer.weight[-1], SHARED_AHEAD_BYTES if routes.shared else 0)


def down_and_sum(inner: Tensor, layer: Linear, routes: Routes) -> Tensor:
    picks, (hidden, width) = routes.experts.shape[1], layer.weight.shape[-2:]
    out = inner.new_empty((1, hidden))
    launch(
        _down_and_sum, (hidden // DOWN_ROWS,),
        inner, layer.weight, routes.experts, routes.weights, out,
        width, hidden, picks, DOWN_ROWS, 32 * DOWN_WARPS, DOWN_DEPTH, num_warps=DOWN_WARPS,
    )  # fmt: skip
    return out


@triton.jit
def _gate_and_up(
    x, x_scale, weight, weight_scale, experts, out, x_stride, x_scale_stride, ahead, ahead_bytes,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, PICKS: tl.constexpr, LIMIT: tl.constexpr,
    LANES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Neighbours take the same row for other picks, so a repeated expert is still in the cache."""
    EACH: tl.constexpr = 128 // weight.dtype.element_ty.primitive_bitwidth
    GROUPS: tl.constexpr = INPUTS // 128
    pick, channel = tl.program_id(0), tl.arange(0, EACH * LANES)[None, :]
    prefetch(ahead, ahead_bytes, PDL)
    wait_for_inputs(PDL)
    expert, token = tl.load(experts + pick), pick // PICKS
    if expert < 0:
        return
    row = expert * 2 * WIDTH + tl.program_id(1)
    weight += row.to(tl.int64) * INPUTS + channel
    gate, up = tl.zeros((1, LANES), tl.float32), tl.zeros((1, LANES), tl.float32)
    for start in tl.static_range(0, INPUTS, EACH * LANES):
        inside = start + channel < INPUTS
        gates = tl.load(weight + start, inside, 0.0, eviction_policy="evict_first")
        ups = tl.load(weight + WIDTH * INPUTS + start, inside, 0.0, eviction_policy="evict_first")
        vector = tl.load(x + token * x_stride + start + channel, inside, 0.0)
        gates, ups = _by_thread(gates, vector), _by_thread(ups, vector)
        if weight_scale is not None:
            group = (start + tl.arange(0, LANES)[None, :] * EACH) // 128
            by_group = tl.load(x_scale + group * x_scale_stride + token, group < GROUPS, 0.0)
            scales = weight_scale + row // 128 * GROUPS + group
            gates *= by_group * tl.load(scales, group < GROUPS, 0.0)
            ups *= by_group * tl.load(scales + WIDTH // 128 * GROUPS, group < GROUPS, 0.0)
        gate, up = gate + gates, up + ups
    gate, up = tl.split(tl.sum(tl.join(gate, up), 1).to(out.dtype.element_ty))
    tl.store(out + pick * WIDTH + tl.program_id(1) + tl.arange(0, 1), swiglu(gate, up, LIMIT))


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
    """The sums over 16 bytes of weights each, which need no other thread."""
    EACH: tl.constexpr = 128 // weights.dtype.primitive_bitwidth
    products = weights.to(tl.float32) * vector.to(tl.float32)
    return tl.sum(products.reshape(weights.shape[0], weights.shape[1] // EACH, EACH), 2)
