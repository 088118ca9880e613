"""The matmul for many tokens on Hopper, in Gluon.

One program stays on each processor and works through tiles of 128 tokens x 256 outputs. Four of
its warps only load, and two groups of four multiply 64 tokens each: while one group scales what it
has multiplied, the other has the tensor cores.

A job is one tile, or where rows are short, a run of tiles for the same block of tokens.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul import hopper_ring, hopper_turns
from rorqual.ops.matmul.hopper_epilogue import store, store_gated, swiglu
from rorqual.ops.matmul.hopper_ring import STAGES, stage_of
from rorqual.ops.matmul.portable import locate
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.async_copies import copy_gathered, copy_tile
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.runtime.streaming import stream_tile
from rorqual.ops.runtime.work_queue import claim, claims
from rorqual.ops.weights import Linear

LEAST_STEPS = 8  # in a job, or claiming it would hold up the loads
ADDING_STEPS = 4  # in a job that adds, or the columns being added to would outgrow the L2 cache
_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}
_LAYOUTS = {size: gl.NVMMASharedLayout(128, 8 * size) for size in (1, 2)}


def describe(weight: Tensor, length: int, rows: int) -> TensorDescriptor:
    """`weight` as rows of `length`, for copying 128 bytes of each of `rows` at a time."""
    shape, box = [weight.numel() // length, length], [rows, 128 // weight.itemsize]
    return TensorDescriptor(weight, shape, [length, 1], box, _LAYOUTS[weight.itemsize])


def matmul(
    x: Activation,
    layer: Linear,
    routes: Routes | None,
    out: Activation,
    gated: bool,
    adds: bool = False,
) -> None:
    """Fills `out`: only its FP8 form, if it has one.

    Or `adds` each pick to its token's row, but for those of the last shared expert.
    """
    outputs, inputs = layer.weight.shape[-2:]
    weight = describe(layer.weight, inputs, 128)
    rows = routes.experts.numel() if routes else len(out.values)
    source, x_scale = (x.values, None) if layer.scale is None else (x.quantised, x.scale)
    target = out.values if out.quantised is None else out.quantised
    assert source is not None
    tables = (routes.order, routes.blocks, routes.filled) if routes else (None, None, None)
    run = max((ADDING_STEPS if adds else LEAST_STEPS) * 128 // (inputs * layer.weight.itemsize), 1)
    keeps = adds and inputs * source.itemsize == 256
    ragged = x_scale is not None and 0 < outputs % 256 <= 128  # the last tile has only one half
    lines: Tensor | TensorDescriptor = source
    if routes is None:  # its rows are adjacent, so they come as tiles
        shape, strides = list(source.shape), list(source.stride())
        lines = TensorDescriptor(source, shape, strides, weight.block_shape, weight.layout)
    launch(
        _matmul_hopper, (platform().processors,), lines, x_scale, weight, layer.scale, target,
        out.scale, *tables, claims(target.device), rows, outputs, inputs, source.stride(0),
        0 if x_scale is None else source.shape[0], 0 if out.scale is None else target.shape[0],
        rows // len(x.values), rows // len(out.values) if adds else 0, run, keeps, gated,
        ragged, layer.power_of_two_scales, _DTYPES[x.values.dtype], num_warps=4, maxnreg=168,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["rows"])
def _matmul_hopper(
    x, x_scale, weight, weight_scale, out, out_scale, order, blocks, filled, claims,
    rows, outputs, inputs, x_stride, x_scale_stride, out_scale_stride,
    ROWS_PER_X: gl.constexpr, ADDS: gl.constexpr, RUN: gl.constexpr, KEEPS: gl.constexpr,
    GATED: gl.constexpr, RAGGED: gl.constexpr, POWER_OF_TWO: gl.constexpr, DTYPE: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    """Unless it is 0, `ADDS` is how many rows are added to each of `out`'s.

    With KEEPS a row is two steps long, and a job keeps its tokens in one half of `xs` throughout.
    If they are 64 or fewer, both groups get them all, and take every other tile.
    """
    STEP: gl.constexpr = weight.block_type.shape[1]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    xs = gl.allocate_shared_memory(weight.dtype, [STAGES, 128, STEP], weight.layout)
    weights = gl.allocate_shared_memory(weight.dtype, [2 * STAGES, 128, STEP], weight.layout)
    x_scales = gl.allocate_shared_memory(gl.float32, [STAGES, 128], PLAIN)
    weight_scales = gl.allocate_shared_memory(gl.float32, [STAGES, 128], PLAIN)
    ring = hopper_ring.make()
    wait_for_inputs(PDL)
    count = gl.cdiv(rows, 128) if filled is None else gl.load(filled)
    if ADDS:
        left_out = gl.load(filled + 1)
        count, order, blocks = count - left_out, order + 128 * left_out, blocks + 2 * left_out
    stages = (xs, weights, x_scales, weight_scales)
    work = (count, gl.cdiv(outputs, 256 * RUN), inputs // STEP, rows, outputs)
    source = (x, x_scale, weight, weight_scale, x_stride, x_scale_stride)
    target, both = (out, out_scale, out_scale_stride), (ring, stages, work, order, blocks)
    gl.warp_specialize(
        [
            (_compute, (both, target, 0, ADDS, RUN, KEEPS, GATED, RAGGED, POWER_OF_TWO, DTYPE)),
            (_compute, (both, target, 64, ADDS, RUN, KEEPS, GATED, RAGGED, POWER_OF_TWO, DTYPE)),
            (_load, (both, claims, source, ROWS_PER_X, ADDS, RUN, KEEPS, GATED)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


@gluon.jit
def _job(job, work, blocks, ADDS: gl.constexpr, RUN: gl.constexpr):
    """Its block, how many rows that holds, its first tile, and how many tiles it has."""
    count, runs, _, rows, outputs = work
    if ADDS:  # all the blocks add to the same few columns at a time, which stay in the L2 cache
        block, run = job % count, job // count
    else:
        block, run = locate(job, count, runs, 8 if blocks is None else 1)
    size = rows - block * 128 if blocks is None else gl.load(blocks + 2 * block + 1)
    tiles = 1 if RUN == 1 else gl.minimum(gl.cdiv(outputs, 256) - run * RUN, RUN)
    return block, size, run * RUN, tiles


@gluon.jit
def _rows_of(block, size, nth, order, KEEPS: gl.constexpr):
    """The rows at places `nth` of a block, and which of those places are used."""
    if KEEPS:
        nth &= gl.where(size <= 64, 63, 127)
    row = block * 128 + nth
    return row if order is None else gl.load(order + row), nth < size


@gluon.jit
def _look_up(
    job, work, order, blocks, nth, ADDS: gl.constexpr, RUN: gl.constexpr, KEEPS: gl.constexpr
):
    """As `_job`, then its expert, whether no other block has that one, and its rows.

    Past the last job, those of the first.
    """
    count, runs, steps, rows, outputs = work
    job = gl.where(job < count * runs, job, 0)
    work = (gl.maximum(count, 1), runs, steps, rows, outputs)
    block, size, first_tile, tiles = _job(job, work, blocks, ADDS, RUN)
    expert, alone = 0, False
    if order is not None:
        expert = gl.load(blocks + 2 * block)
        alone = (size < 128) & (gl.load(blocks + 2 * block - 2, block > 0, -1) != expert)
    row, used = _rows_of(block, size, nth, order, KEEPS)
    return block, size, first_tile, tiles, expert, alone, row, used


@gluon.jit
def _load(
    both, claims, source, ROWS_PER_X: gl.constexpr, ADDS: gl.constexpr, RUN: gl.constexpr,
    KEEPS: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    x, x_scale, weight, weight_scale, x_stride, x_scale_stride = source
    ring, stages, work, order, blocks = both
    xs, weights, x_scales, weight_scales = stages
    count, runs, steps, _, outputs = work
    STEP: gl.constexpr = weight.block_type.shape[1]
    WIDE: gl.constexpr = gl.BlockedLayout([1, STEP // 8], [4, 8], [4, 1], [1, 0])
    nth = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    channel = gl.arange(0, STEP, gl.SliceLayout(0, WIDE))[None, :]
    turn, kept, job = 0, 0, gl.program_id(0)
    coming = _look_up(job, work, order, blocks, nth, ADDS, RUN, KEEPS)
    while job < count * runs:
        block, size, first_tile, tiles, expert, alone, scale_row, scaled = coming
        if order is not None:
            places = gl.arange(0, 128, gl.SliceLayout(1, WIDE))
            row, used = _rows_of(block, size, places, order, KEEPS)
            lines = x + (row // ROWS_PER_X).to(gl.int64)[:, None] * x_stride + channel
        if weight_scale is not None:
            by_token = x_scale + scale_row // ROWS_PER_X
        hopper_ring.announce(ring, turn, job, LAST=False)
        for done in range(tiles):
            first = (first_tile + done) * (128 if GATED else 256)
            second = first + (outputs // 2 if GATED else 128)
            if weight_scale is not None:  # each half's, repeated for 64 tokens
                band = gl.minimum(gl.where(nth < 64, first, second), outputs - 1) // 128
                by_half = weight_scale + (expert * gl.cdiv(outputs, 128) + band) * steps
            for step in range(steps):
                stage, ready = stage_of(turn), hopper_ring.take(ring, turn)
                mbarrier.expect(ready, (3 if order is None else 2) * weight.block_type.nbytes)
                for half in gl.static_range(2):
                    corner = [expert * outputs + (second if half else first), step * STEP]
                    if order is not None and alone:
                        stream_tile(weight, corner, ready, weights.index(2 * stage + half))
                    else:
                        copy_tile(weight, corner, ready, weights.index(2 * stage + half))
                if order is None:
                    copy_tile(x, [block * 128, step * STEP], ready, xs.index(stage))
                elif not KEEPS or done == 0:
                    slot = kept + step if KEEPS else stage
                    copy_gathered(xs.index(slot), lines + step * STEP, used[:, None])
                if weight_scale is not None:
                    copy_gathered(x_scales.index(stage), by_token + step * x_scale_stride, scaled)
                    copy_gathered(weight_scales.index(stage), by_half + step)
                async_copy.mbarrier_arrive(ready, increment_count=False)
                turn += 1
            if done == 0:  # early, or the ring would run dry between short jobs
                job = claim(claims, count * runs)
                coming = _look_up(job, work, order, blocks, nth, ADDS, RUN, KEEPS)
        kept ^= 2
    hopper_ring.announce(ring, turn, job, LAST=True)


@gluon.jit
def _compute(
    both, target, OFFSET: gl.constexpr, ADDS: gl.constexpr, RUN: gl.constexpr, KEEPS: gl.constexpr,
    GATED: gl.constexpr, RAGGED: gl.constexpr, POWER_OF_TWO: gl.constexpr, DTYPE: gl.constexpr,
):  # fmt: skip
    ring, stages, work, order, blocks = both
    count, runs, steps, _, outputs = work
    STEP: gl.constexpr = stages[0].shape[2]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, STEP // 4])
    nth = OFFSET + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    # With short rows, it pays more to let one group store its results while the other runs ahead.
    TURNS: gl.constexpr = RUN == 1 and stages[0].dtype.is_fp8()
    turn, kept = 0, 0
    job = hopper_ring.next_job(ring, turn)
    if TURNS and OFFSET > 0:
        hopper_turns.give(1, 1)
    while job < count * runs:
        block, size, first_tile, tiles = _job(job, work, blocks, ADDS, RUN)
        row, used = _rows_of(block, size, nth, order, KEEPS)
        in_turns, slot = (size > 64).to(gl.int32) if TURNS else None, kept if KEEPS else None
        for done in range(tiles):
            tile = first_tile + done
            # A block of 64 rows or fewer is work for one group.
            if (size <= 64) & (done % 2 != OFFSET // 64) if KEEPS else OFFSET > 0 and size <= 64:
                for step in range(steps):
                    hopper_ring.wait(ring, turn + step)
                    hopper_ring.free(ring, turn + step)
            elif RAGGED and tile * 256 + 128 >= outputs:
                only = _accumulate(ring, stages, turn, steps, in_turns, slot, OFFSET, MMA, 1)[0]
                store(target[0], only, row, used, tile * 256, outputs, ADDS)
            else:
                first, second = _accumulate(
                    ring, stages, turn, steps, in_turns, slot, OFFSET, MMA, 2
                )
                if GATED:
                    result = swiglu(first, second, DTYPE)
                    store_gated(target, result, row, used, tile, outputs // 2, POWER_OF_TWO, DTYPE)
                else:
                    store(target[0], first, row, used, tile * 256, outputs, ADDS)
                    store(target[0], second, row, used, tile * 256 + 128, outputs, ADDS)
            turn += steps
        job, kept = hopper_ring.next_job(ring, turn), kept ^ 2
    if TURNS and OFFSET == 0:
        hopper_turns.take(0, 1)


@gluon.jit
def _accumulate(
    ring, stages, start, steps, in_turns, kept,
    OFFSET: gl.constexpr, MMA: gl.constexpr, HALVES: gl.constexpr,
):  # fmt: skip
    """A tile's two halves, or just its first. FP8 sees to the ring while a matmul runs."""
    xs, weights, x_scales, weight_scales = stages
    BY_TOKEN: gl.constexpr = gl.SliceLayout(1, MMA)
    first, second = gl.zeros([64, 128], gl.float32, MMA), gl.zeros([64, 128], gl.float32, MMA)
    hopper_ring.wait(ring, start)
    for step in range(steps):
        turn = start + step
        stage = stage_of(turn)
        x = xs.index(stage if kept is None else kept + step).slice(OFFSET, 64)
        one = weights.index(2 * stage).permute((1, 0))
        other = weights.index(2 * stage + 1).permute((1, 0))
        if xs.dtype.is_fp8():
            part = _start(x, one, gl.zeros_like(first), in_turns, OFFSET // 64)
            hopper_ring.free(ring, turn - 1, step > 0)
            by_token = x_scales.index(stage).slice(OFFSET, 64).load(BY_TOKEN)
            first_scale = by_token * weight_scales.index(stage).slice(0, 64).load(BY_TOKEN)
            second_scale = by_token * weight_scales.index(stage).slice(64, 64).load(BY_TOKEN)
            part = warpgroup_mma_wait(0, (part,))
            first = _add_scaled(first, part, first_scale)
            if HALVES == 2:
                part = _start(x, other, part, in_turns, OFFSET // 64)
            hopper_ring.wait(ring, turn + 1, step + 1 < steps)
            if HALVES == 2:
                second = _add_scaled(second, warpgroup_mma_wait(0, (part,)), second_scale)
        else:
            one = warpgroup_mma(x, one, first, is_async=True)
            other = warpgroup_mma(x, other, second, is_async=True)
            first, second = warpgroup_mma_wait(0, (one, other))
            hopper_ring.free(ring, turn, step + 1 < steps)
            hopper_ring.wait(ring, turn + 1, step + 1 < steps)
    hopper_ring.free(ring, start + steps - 1)
    return first, second


@gluon.jit
def _start(x, weights, part, in_turns, GROUP: gl.constexpr):
    """Starts a matmul into `part`'s registers."""
    if in_turns is not None:
        hopper_turns.take(GROUP, in_turns)
    part = warpgroup_mma(x, weights, part, use_acc=False, is_async=True)
    if in_turns is not None:
        hopper_turns.give(GROUP, in_turns)
    return part


@gluon.jit
def _add_scaled(total, part, scale):
    """In assembly, which stays in place: put off past the next matmul, this spills registers."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [part, scale[:, None], total],
        gl.float32,
        False,
        1,
    )
