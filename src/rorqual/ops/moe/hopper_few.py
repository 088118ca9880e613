"""A few tokens' FP8 experts on Hopper, in Gluon.

A program serves one token, and asks for all of its weights at once. Neighbouring programs take the
same rows for other tokens, so an expert that several have picked comes from memory once.

As in `hopper_resident`, rows are folded: a tensor core's 64 lines are pieces of fewer rows, and
each line's product is kept only with the matching piece of the token.
"""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.batch import Activation
from rorqual.ops.matmul.dispatch import quantised_for
from rorqual.ops.matmul.hopper import describe
from rorqual.ops.matmul.quantise import quantise_groups, swiglu
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.moe.gemv import last_shared
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import launch, start_next, wait_for_inputs
from rorqual.ops.runtime.prefetch import prefetch
from rorqual.ops.runtime.streaming import stream_tile
from rorqual.ops.weights import Linear, Mlp

HEIGHT, PIECES = gl.constexpr(64), gl.constexpr(8)  # a tensor core's lines, and its fewest columns
TURNS = gl.constexpr(4)  # of each so many picks of one expert, the first does the work of them all
MOST_PICKS = 16


def suits_gate_and_up(layer: Linear) -> bool:
    groups = layer.inputs // FP8_BLOCK
    folds = groups % PIECES.value == 0 and groups <= HEIGHT.value
    return folds and layer.rounds_input and layer.block_rows == FP8_BLOCK


def gate_and_up(x: Activation, stack: Mlp, routes: Routes) -> Tensor:
    """As `gemv.gate_and_up`."""
    x = quantised_for(x, stack.gate_up)
    assert x.quantised is not None
    layer, width, lines = stack.gate_up, stack.down.inputs, HEIGHT.value // 2
    tokens, picks = routes.experts.shape
    out = x.values.new_empty((tokens * picks, width))
    launch(
        _gate_up_hopper, (len(out), width * PIECES.value // lines),
        x.quantised, x.scale, describe(layer.weight, layer.inputs // PIECES.value, lines),
        layer.scale, routes.experts, out, len(x.quantised), width, *last_shared(layer, routes),
        picks, bucket(tokens) * bucket(picks),
        layer.inputs // FP8_BLOCK // PIECES.value, float(stack.limit),
    )  # fmt: skip
    return out


def down_and_sum(inner: Tensor, layer: Linear, routes: Routes) -> Tensor:
    (tokens, picks), outputs = routes.experts.shape, layer.weight.shape[-2]
    out, fold = inner.new_empty((tokens, outputs)), layer.inputs // FP8_BLOCK
    launch(
        _down_hopper, (tokens, outputs * fold // HEIGHT.value),
        inner, describe(layer.weight, FP8_BLOCK, HEIGHT.value), layer.scale,
        routes.experts, routes.weights, out, outputs, picks, fold, layer.power_of_two_scales,
    )  # fmt: skip
    return out


@gluon.jit
def _gate_up_hopper(
    x, x_scale, weight, weight_scale, experts, out, x_scale_stride, width, ahead, ahead_bytes,
    PICKS: gl.constexpr, ALL_PICKS: gl.constexpr, STEPS: gl.constexpr, LIMIT: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    """Half of the lines are rows of the gate, and half those of the up projection."""
    HALF: gl.constexpr = HEIGHT // 2
    OUTPUTS: gl.constexpr = HALF // PIECES
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PIECES, 32])
    pick, first = gl.program_id(0), gl.program_id(1) * OUTPUTS
    weights = gl.allocate_shared_memory(weight.dtype, [STEPS, HEIGHT, 128], weight.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(loaded, 1)
    prefetch(ahead, ahead_bytes, PDL)
    wait_for_inputs(PDL)
    # Each warp reads all the picks, and so needs nothing from the others.
    ACROSS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    expert, other = gl.load(experts + pick), gl.arange(0, ALL_PICKS, gl.SliceLayout(0, ACROSS))
    alike = gl.load(experts + other, other < gl.num_programs(0), -1) == expert
    earlier = gl.sum((alike & (other < pick)).to(gl.int32), 0)
    left = gl.sum(alike.to(gl.int32), 0) - earlier
    turns = gl.where(earlier % TURNS == 0, gl.minimum(left, TURNS), 0)
    if (expert < 0) | (turns == 0):
        return
    mbarrier.expect(loaded, 2 * STEPS * weight.block_type.nbytes)
    for half in gl.static_range(2):
        top = ((2 * expert + half) * width + first) * PIECES
        for step in gl.static_range(STEPS):
            lines = weights.index(step).slice(half * HALF, HALF)
            stream_tile(weight, [top, step * 128], loaded, lines)
    line = gl.arange(0, HEIGHT, gl.SliceLayout(1, MMA))
    band = ((2 * expert + line // HALF) * width + first) // 128
    by_line = ()
    for step in gl.static_range(STEPS):
        by_line += (gl.load(weight_scale + (band * PIECES + line % PIECES) * STEPS + step),)  # type: ignore[assignment]

    for _ in range(turns):
        token = pick // PICKS
        source = (x + token * STEPS * PIECES * 128, x_scale + token, x_scale_stride)
        gate, up = _gates_and_ups(weights, by_line, loaded, source, out.dtype.element_ty, MMA)
        target = out + pick * width + first + gl.arange(0, OUTPUTS, gate.type.layout)
        gl.store(target, swiglu(gate, up, LIMIT))
        pick = gl.min(gl.where(alike & (other > pick), other, ALL_PICKS), 0)


@gluon.jit
def _gates_and_ups(weights, by_line, loaded, source, dtype: gl.constexpr, MMA: gl.constexpr):
    x, x_scale, x_scale_stride = source
    STEPS: gl.constexpr = weights.shape[0]
    COPY: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 2], [32, 1], [4, 1], [1, 0])
    line = gl.arange(0, HEIGHT, gl.SliceLayout(1, COPY))[:, None]  # by step, then piece
    x += (line % PIECES * STEPS + line // PIECES) * 128
    x += gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :]
    values = gl.load(x, line < STEPS * PIECES, 0.0)
    piece, scales = gl.arange(0, HEIGHT, gl.SliceLayout(1, MMA)) % PIECES, ()
    for step in gl.static_range(STEPS):
        scales += (by_line[step] * gl.load(x_scale + (piece * STEPS + step) * x_scale_stride),)  # type: ignore[assignment]
    xs = gl.allocate_shared_memory(weights.dtype, [HEIGHT, 128], weights.layout, values)
    parts = _multiply(weights, xs, loaded, PIECES, MMA)
    total = parts[0] * scales[0][:, None]  # type: ignore[misc]
    for step in gl.static_range(1, STEPS):
        total += parts[step] * scales[step][:, None]
    column = gl.arange(0, PIECES, gl.SliceLayout(0, MMA))[None, :]
    total = gl.where(column == piece[:, None], total, 0.0)
    total = gl.sum(gl.sum(total.reshape(2, HEIGHT // 2 // PIECES, PIECES, PIECES), 3), 2)
    return gl.split(gl.convert_layout(total.permute(1, 0), PAIRS).to(dtype))


@gluon.jit
def _multiply(weights, xs, loaded, EACH: gl.constexpr, MMA: gl.constexpr):
    """Each tile of weights has EACH lines of `xs`, and meets the eight among which those lie."""
    fence_async_shared()
    mbarrier.wait(loaded, 0)
    tl.debug_barrier()
    TILES: gl.constexpr = weights.shape[0]
    zeros, parts = gl.zeros([HEIGHT, PIECES], gl.float32, MMA), ()
    for tile in gl.static_range(TILES):
        lines = xs.slice(tile * EACH // PIECES * PIECES, PIECES).permute((1, 0))
        part = warpgroup_mma(weights.index(tile), lines, zeros, use_acc=False, is_async=True)
        parts += (part,)  # type: ignore[assignment]
    return warpgroup_mma_wait(0, parts + (zeros,))  # noqa: RUF005  # a lone one would come back bare


@gluon.jit
def _down_hopper(
    x, weight, weight_scale, experts, shares, out, outputs,
    PICKS: gl.constexpr, FOLD: gl.constexpr, POWER_OF_TWO: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """Holds its rows of all the token's experts, fetched while the kernel before still runs."""
    OUTPUTS: gl.constexpr = HEIGHT // FOLD
    LINES: gl.constexpr = max(next_power_of_2(PICKS * FOLD), 16)
    COPY: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PIECES, 32])
    token, first = gl.program_id(0), gl.program_id(1) * OUTPUTS
    weights = gl.allocate_shared_memory(weight.dtype, [PICKS, HEIGHT, 128], weight.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(loaded, 1)
    start_next(PDL)

    # The routes are older than the last matmul. A line of the input is one group of one pick.
    experts, shares = experts + token * PICKS, shares + token * PICKS
    chosen = ()
    for pick in gl.static_range(PICKS):
        chosen += (gl.load(experts + pick, cache_modifier=".cg"),)  # type: ignore[assignment]
    line = gl.arange(0, LINES, gl.SliceLayout(1, COPY))
    expert = gl.load(experts + line // FOLD, line < PICKS * FOLD, -1, cache_modifier=".cg")
    mbarrier.expect(loaded, PICKS * weight.block_type.nbytes)
    for pick in gl.static_range(PICKS):  # an unused pick's rows lie outside, and come as zeros
        corner = [(chosen[pick] * outputs + first) * FOLD, 0]
        stream_tile(weight, corner, loaded, weights.index(pick))
    band = expert * (outputs // 128) + first // 128
    share = gl.load(shares + line // FOLD, expert >= 0, 0.0, cache_modifier=".cg")
    share *= gl.load(weight_scale + band * FOLD + line % FOLD, expert >= 0, 0.0)
    x += (token * PICKS * FOLD + line)[:, None] * 128
    x += gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :]
    wait_for_inputs(PDL)

    values = gl.load(x, (expert >= 0)[:, None], 0.0)
    small, scale = quantise_groups(values, weight.dtype, POWER_OF_TWO)
    xs = gl.allocate_shared_memory(weight.dtype, [LINES, 128], weight.layout, small)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    scales = gl.allocate_shared_memory(gl.float32, [LINES], PLAIN, scale * share)
    parts = _multiply(weights, xs, loaded, FOLD, MMA)

    piece = gl.arange(0, HEIGHT, gl.SliceLayout(1, MMA))[:, None] % FOLD
    column, total = gl.arange(0, PIECES, gl.SliceLayout(0, MMA))[None, :], gl.zeros_like(parts[0])
    for pick in gl.static_range(PICKS):
        factor = scales.slice(pick * FOLD // PIECES * PIECES, PIECES).load(gl.SliceLayout(0, MMA))
        total += gl.where(
            column == pick * FOLD % PIECES + piece, parts[pick] * factor[None, :], 0.0
        )
    result = gl.sum(gl.sum(total.reshape(OUTPUTS, FOLD, PIECES), 2), 1)
    gl.store(out + token * outputs + first + gl.arange(0, OUTPUTS, result.type.layout), result)
