"""The matmul for a few tokens on Hopper, in Gluon.

A program holds all of its weights in shared memory, and where it can it fetches them while the
kernels before it still run. When its input is ready, little is left but to multiply.

A tensor core takes 64 rows of weights, which would leave most processors without a tile. So a tile
of 16 outputs, say, is folded: each row is cut in four, and so is each token, and of the matmuls of
their pieces only those of matching pieces are kept.
"""

import triton.language as tl
from torch import Tensor
from triton import next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from rorqual.ops.batch import Activation
from rorqual.ops.matmul.hopper import describe
from rorqual.ops.matmul.tiles import Tile
from rorqual.ops.moe.routing import Routes, blocks_of
from rorqual.ops.runtime.async_copies import copy_gathered
from rorqual.ops.runtime.launch import launch, start_next, wait_for_inputs
from rorqual.ops.runtime.streaming import stream_tile
from rorqual.ops.weights import Linear

# Asked for all at once, weights of this size would hold up the loads of the kernels before them.
# Smaller ones soon pass, and larger ones need all the bandwidth.
PACED_BYTES = range(8 << 20, 20 << 20)
BURST_BYTES = 4 << 20  # on their way at a time; fewer leave the memory idle


def matmul(x: Activation, layer: Linear, routes: Routes | None, tile: Tile, out: Tensor) -> None:
    """Fills `out`, which is [splits, rows, outputs]."""
    splits, rows, outputs = out.shape
    inputs, fold = layer.weight.shape[-1], max(64 // tile.outputs, 1)
    weight = describe(layer.weight, inputs // fold, tile.outputs * fold)
    source, x_scale = (x.values, None) if layer.scale is None else (x.quantised, x.scale)
    assert source is not None
    blocks, picks, tables = blocks_of(routes, rows, tile.tokens)
    rows_per_x = rows // max(x.values.shape[0], 1)
    # The down projection, with a row of input for each pick, follows a matmul that saw its routes.
    settled = routes is None or (rows_per_x == 1 and routes.experts.shape[1] > 1)
    steps = tile.inputs * layer.weight.itemsize // (128 * fold)
    burst = _burst(layer, routes, steps) if settled else steps
    launch(
        _matmul_resident, (splits, -(-outputs // tile.outputs), blocks),
        source, x_scale, weight, layer.scale, out, *tables, rows, outputs, inputs,
        source.stride(0), 0 if x_scale is None else source.shape[0], rows_per_x,
        picks, tile.tokens, fold, steps, burst, settled,
    )  # fmt: skip


def _burst(layer: Linear, routes: Routes | None, steps: int) -> int:
    """How many of its steps a program asks for at a time."""
    size = layer.weight.nbytes
    if routes:
        size = size // len(layer.weight) * routes.expected_blocks
    burst = round(steps * BURST_BYTES / size) if size in PACED_BYTES else steps
    return min(max(burst, 1), steps)


@gluon.jit
def _find_work(block, picks, blocks, rows, PICKS: gl.constexpr, TOKENS: gl.constexpr):
    """The block's expert, its rows with -1 for none, and whether it has any."""
    if blocks is None:  # a block for each pick, and the first to name an expert takes all its picks
        # Each warp reads them all, and so needs nothing from the others.
        ACROSS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
        pick = gl.arange(0, next_power_of_2(TOKENS * PICKS), gl.SliceLayout(0, ACROSS))
        expert = gl.load(picks + block, cache_modifier=".cg")
        earlier = gl.load(picks + pick, pick < block, -1, cache_modifier=".cg")
        BY_TOKEN: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [4, 1], [1, 0])
        nth = gl.arange(0, next_power_of_2(PICKS), gl.SliceLayout(0, BY_TOKEN))[None, :]
        every = gl.arange(0, TOKENS, gl.SliceLayout(1, BY_TOKEN))[:, None] * PICKS + nth
        named = gl.load(picks + every, (nth < PICKS) & (every < rows), -1, cache_modifier=".cg")
        row = gl.max(gl.where(named == expert, every, -1), 1)
        has_work = (expert >= 0) & (gl.max((earlier == expert).to(gl.int32), 0) == 0)
    else:
        nth = gl.arange(0, TOKENS, gl.BlockedLayout([1], [32], [4], [0]))
        expert = gl.load(blocks + 2 * block, cache_modifier=".cg")
        count = gl.load(blocks + 2 * block + 1, cache_modifier=".cg")
        row = gl.where(nth < count, gl.load(picks + block * TOKENS + nth, cache_modifier=".cg"), -1)
        has_work = count > 0
    return expert, row, has_work


@gluon.jit
def _row_at(nth, found, rows, TOKENS: gl.constexpr):
    """The block's `nth` rows, counting round and round, with -1 for none."""
    if found is None:
        row = gl.program_id(2) * TOKENS + nth % TOKENS
        row = gl.where(row < rows, row, -1)
    else:
        row = gl.gather(found, nth % TOKENS, 0)
    return row


@gluon.jit(do_not_specialize=["rows", "rows_per_x"])
def _matmul_resident(
    x, x_scale, weight, weight_scale, out, picks, blocks,
    rows, outputs, inputs, x_stride, x_scale_stride, rows_per_x,
    PICKS: gl.constexpr, TOKENS: gl.constexpr, FOLD: gl.constexpr, STEPS: gl.constexpr,
    BURST: gl.constexpr, SETTLED: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    HEIGHT: gl.constexpr = weight.block_type.shape[0]
    STEP: gl.constexpr = weight.block_type.shape[1]
    OUTPUTS: gl.constexpr = HEIGHT // FOLD
    WIDTH: gl.constexpr = TOKENS * FOLD
    LINES: gl.constexpr = next_power_of_2(STEPS) * WIDTH
    COPY: gl.constexpr = gl.BlockedLayout([1, STEP // 8], [4, 8], [4, 1], [1, 0])
    STORE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    split, tile = gl.program_id(0), gl.program_id(1)
    weights = gl.allocate_shared_memory(weight.dtype, [STEPS, HEIGHT, STEP], weight.layout)
    xs = gl.allocate_shared_memory(weight.dtype, [LINES, STEP], weight.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(loaded, 1)
    if SETTLED and picks is not None:  # the next layer's weights can follow these at once
        start_next(PDL)
    if not SETTLED:
        wait_for_inputs(PDL)
    if picks is None:
        expert = 0
        found: gl.constexpr = None
    else:
        expert, found, has_work = _find_work(gl.program_id(2), picks, blocks, rows, PICKS, TOKENS)
        if not has_work:
            wait_for_inputs(PDL)
            return

    BURSTS: gl.constexpr = (STEPS + BURST - 1) // BURST
    corner = (expert * outputs * FOLD + tile * HEIGHT, split * STEPS * STEP)
    _fetch(weight, corner, weights, loaded, 0, BURST)

    # The input goes into shared memory in lines of 128 bytes: by step, then token, then piece.
    line = gl.arange(0, LINES, gl.SliceLayout(1, COPY))
    x_row, step = _row_at(line // FOLD, found, rows, TOKENS), line // WIDTH
    wanted = (x_row >= 0) & (step < STEPS)
    step += line % FOLD * (inputs // STEP // FOLD) + split * STEPS
    x += ((x_row // rows_per_x).to(gl.int64) * x_stride + step * STEP)[:, None]
    x += gl.arange(0, STEP, gl.SliceLayout(0, COPY))[None, :]
    if weight_scale is not None:
        line = gl.arange(0, LINES, gl.BlockedLayout([1], [32], [4], [0]))
        x_row, step = _row_at(line // FOLD, found, rows, TOKENS), line // WIDTH
        scaled = (x_row >= 0) & (step < STEPS)
        step += line % FOLD * (inputs // STEP // FOLD) + split * STEPS
        band = expert * gl.cdiv(outputs, 128) + tile * OUTPUTS // 128
        scale = gl.load(weight_scale + band * (inputs // 128) + step, scaled, 0.0)
        x_scale += step * x_scale_stride + x_row // rows_per_x
    row = _row_at(gl.arange(0, TOKENS, gl.SliceLayout(1, STORE)), found, rows, TOKENS)[:, None]
    for burst in gl.static_range(1, BURSTS):
        mbarrier.wait(loaded, (burst - 1) % 2)
        tl.debug_barrier()
        _fetch(weight, corner, weights, loaded, burst * BURST, min(BURST, STEPS - burst * BURST))
    if SETTLED:
        wait_for_inputs(PDL)

    copy_gathered(xs, x, wanted[:, None])
    async_copy.commit_group()
    if weight_scale is None:
        scales: gl.constexpr = None
    else:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scale *= gl.load(x_scale, scaled, 0.0)
        scales = gl.allocate_shared_memory(gl.float32, [LINES], PLAIN, scale)
    async_copy.wait_group(0)
    mbarrier.wait(loaded, (BURSTS - 1) % 2)
    tl.debug_barrier()
    total = _accumulate(weights, xs, scales, WIDTH)

    if FOLD > 1:
        mine = gl.arange(0, HEIGHT, gl.SliceLayout(1, total.type.layout))[:, None] % FOLD
        theirs = gl.arange(0, WIDTH, gl.SliceLayout(0, total.type.layout))[None, :] % FOLD
        total = gl.where(mine == theirs, total, 0.0).reshape(OUTPUTS, FOLD, TOKENS, FOLD)
        total = gl.sum(gl.sum(total, 3), 1)
    result = gl.convert_layout(total.to(out.dtype.element_ty).permute(1, 0), STORE)
    column = tile * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(0, STORE))[None, :]
    out += (split * rows + row).to(gl.int64) * outputs + column
    gl.store(out, result, (row >= 0) & (column < outputs))


@gluon.jit
def _fetch(weight, corner, weights, loaded, first, COUNT: gl.constexpr):
    mbarrier.expect(loaded, COUNT * weight.block_type.nbytes)
    for step in range(first, first + COUNT):
        at = [corner[0], corner[1] + step * weight.block_type.shape[1]]
        stream_tile(weight, at, loaded, weights.index(step))


@gluon.jit
def _accumulate(weights, xs, scales, WIDTH: gl.constexpr):
    """With scales, each step's matmul is scaled while the next is under way."""
    STEPS: gl.constexpr = weights.shape[0]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, xs.shape[1] // 4])
    zeros = gl.full([weights.shape[1], WIDTH], 0, gl.float32, MMA)
    total, part = zeros, zeros
    for step in gl.static_range(STEPS + 1):
        before = part
        if step < STEPS:
            x = xs.slice(step * WIDTH, WIDTH).permute((1, 0))
            carried = part if scales is None else zeros
            part = warpgroup_mma(
                weights.index(step), x, carried, use_acc=scales is None, is_async=True
            )
        if scales is not None and step > 0:
            scale = scales.slice((step - 1) * WIDTH, WIDTH).load(gl.SliceLayout(0, MMA))
            total += warpgroup_mma_wait(1 if step < STEPS else 0, (before,)) * scale[None, :]
    if scales is None:
        total = warpgroup_mma_wait(0, (part,))
    return total
