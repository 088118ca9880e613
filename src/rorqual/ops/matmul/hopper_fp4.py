"""The matmul of MXFP4 experts with many tokens on Hopper, in Gluon.

A program takes one block of an expert's tokens through some tiles of its outputs. Weights are
widened in registers, and so they go on the tensor core's left. Several programs share a processor:
while one widens, another multiplies.
"""

import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from rorqual.ops.matmul.hopper_widened import gated, weight_row
from rorqual.ops.matmul.tiles import Tile
from rorqual.ops.matmul.widen import MX_BLOCK, from_e8m0, in_pairs
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.async_copies import copy_gathered
from rorqual.ops.runtime.launch import launch, wait_for_inputs
from rorqual.ops.runtime.shapes import log2
from rorqual.ops.weights import Linear

STEP = gl.constexpr(64)  # channels: 128 bytes of a token
LEAST_STEPS = 40  # in a program, or it would mostly wait for its first loads
_FEWEST = gl.constexpr(32)  # tokens in a matmul
_OF_TOKENS = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_OF_CODES = gl.constexpr(gl.SwizzledSharedLayout(16, 4, 2, [1, 0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


def matmul(
    x: Tensor, layer: Linear, routes: Routes | None, tile: Tile, out: Tensor, limit: float | None
) -> None:
    """Fills `out`, which is [picks, outputs], or with a `limit` is gated and half as wide."""
    assert routes and routes.order is not None
    outputs, inputs = layer.weight.shape[-2], layer.inputs
    run = max(LEAST_STEPS // cdiv(inputs, STEP.value), 1)
    launch(
        _matmul_fp4, (len(routes.order) * cdiv(outputs, tile.outputs * run),),
        x, layer.weight, layer.scale, out, routes.order, routes.blocks, x.stride(0),
        len(out) // max(len(x), 1), outputs, inputs, routes.block, tile.outputs, run, tile.stages,
        None if limit is None else float(limit), num_warps=tile.warps,
        maxnreg=128 if tile.warps == 8 else 168,  # so that two or three programs fit
    )  # fmt: skip


@gluon.jit(do_not_specialize=["rows_per_x"])
def _matmul_fp4(
    x, weight, scales, out, order, blocks, x_stride, rows_per_x,
    OUTPUTS: gl.constexpr, INPUTS: gl.constexpr, BLOCK: gl.constexpr, HEIGHT: gl.constexpr,
    RUN: gl.constexpr, STAGES: gl.constexpr, LIMIT: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    TILES: gl.constexpr = (OUTPUTS + HEIGHT - 1) // HEIGHT
    RUNS: gl.constexpr = (TILES + RUN - 1) // RUN
    block, first = gl.program_id(0) // RUNS, gl.program_id(0) % RUNS * RUN
    wait_for_inputs(PDL)
    expert, filled = gl.load(blocks + 2 * block).to(gl.int64), gl.load(blocks + 2 * block + 1)
    weight += expert * (OUTPUTS * INPUTS // 2)
    scales += expert * (OUTPUTS * INPUTS // MX_BLOCK)
    tiles = gl.minimum(TILES - first, RUN)
    job = (
        x,
        x_stride,
        rows_per_x,
        weight,
        scales,
        out,
        order + block * BLOCK,
        filled,
        first,
        tiles,
    )
    # An expert's last block is often nearly empty, and then a narrower matmul does.
    for halvings in gl.static_range(log2(BLOCK // _FEWEST)):
        if (filled > BLOCK >> halvings + 1) & (filled <= BLOCK >> halvings):
            _run(job, OUTPUTS, INPUTS, BLOCK >> halvings, HEIGHT, STAGES, LIMIT)
    if (filled > 0) & (filled <= _FEWEST):
        _run(job, OUTPUTS, INPUTS, _FEWEST, HEIGHT, STAGES, LIMIT)


@gluon.jit
def _run(
    job, OUTPUTS: gl.constexpr, INPUTS: gl.constexpr, TOKENS: gl.constexpr, HEIGHT: gl.constexpr,
    STAGES: gl.constexpr, LIMIT: gl.constexpr,
):  # fmt: skip
    """A turn is one step of one tile."""
    x, x_stride, rows_per_x, weight, scales, out, picks, filled, first, tiles = job
    STEPS: gl.constexpr = (INPUTS + STEP - 1) // STEP
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TOKENS, 16])
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    xs = gl.allocate_shared_memory(gl.bfloat16, [STAGES, TOKENS, STEP], _OF_TOKENS)
    codes = gl.allocate_shared_memory(gl.uint8, [STAGES, HEIGHT, STEP // 2], _OF_CODES)
    words = gl.allocate_shared_memory(gl.int32, [STAGES, HEIGHT, STEP // MX_BLOCK], _PLAIN)
    place = gl.arange(0, TOKENS, gl.SliceLayout(1, LINES))
    row = gl.load(picks + gl.minimum(place, filled - 1))[:, None]
    source = (x + (row // rows_per_x).to(gl.int64) * x_stride, weight, scales, first, tiles)
    for early in gl.static_range(STAGES - 1):
        _copy(source, (xs, codes, words), early, OUTPUTS, INPUTS, LIMIT)

    for done in range(tiles):
        total = gl.zeros([HEIGHT, TOKENS], gl.float32, MMA)
        for step in range(STEPS):
            turn = done * STEPS + step
            async_copy.wait_group(STAGES - 2)
            tl.debug_barrier()
            packed = codes.index(turn % STAGES).load(gl.DotOperandLayout(0, MMA, 1))
            packed = packed.reshape(HEIGHT, STEP // MX_BLOCK, MX_BLOCK // 2)
            BY_BLOCK: gl.constexpr = gl.SliceLayout(2, packed.type.layout)
            at, _ = _scales_at(first + done, step, BY_BLOCK, HEIGHT, OUTPUTS, INPUTS, LIMIT)
            scale = words.index(turn % STAGES).load(BY_BLOCK) >> (at & 3) * 8 & 0xFF
            left = in_pairs(packed, from_e8m0(scale)[:, :, None], 4).reshape(HEIGHT, STEP)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, MMA, 2), True)
            right = xs.index(turn % STAGES).permute((1, 0))
            total = warpgroup_mma(left, right, total, is_async=True)
            _copy(source, (xs, codes, words), turn + (STAGES - 1), OUTPUTS, INPUTS, LIMIT)
            total = warpgroup_mma_wait(0, (total, left))[0]

        result = total.to(gl.bfloat16)
        if LIMIT is not None:
            result = gated(result, LIMIT)
        WIDTH: gl.constexpr = OUTPUTS if LIMIT is None else OUTPUTS // 2
        column = (first + done) * result.shape[0]
        column += gl.arange(0, result.shape[0], gl.SliceLayout(0, LINES))[None, :]
        result = gl.convert_layout(result.permute(1, 0), LINES)
        inside = (place < filled)[:, None] & (column < WIDTH)
        gl.store(out + row.to(gl.int64) * WIDTH + column, result, inside)
    async_copy.wait_group(0)


@gluon.jit
def _copy(source, stages, turn, OUTPUTS: gl.constexpr, INPUTS: gl.constexpr, LIMIT: gl.constexpr):
    """Starts to fill the turn's stage. What lies past the inputs becomes zeros.

    The smallest copy is a word, so each scale comes with three others. A plain load of it would
    queue behind these copies, and wait for memory at every step.
    """
    lines, weight, scales, first, tiles = source
    xs, codes, words = stages
    HEIGHT: gl.constexpr = codes.shape[1]
    STEPS: gl.constexpr = (INPUTS + STEP - 1) // STEP
    ROWS: gl.constexpr = gl.BlockedLayout([1, 16], [16, 2], [gl.num_warps(), 1], [1, 0])
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [gl.num_warps(), 1], [1, 0])
    stage, is_wanted = turn % xs.shape[0], turn < tiles * STEPS
    tile, step = first + turn // STEPS, turn % STEPS
    channel = step * STEP + gl.arange(0, STEP, gl.SliceLayout(0, lines.type.layout))[None, :]
    copy_gathered(xs.index(stage), lines + channel, (channel < INPUTS) & is_wanted)
    nth = gl.arange(0, HEIGHT, gl.SliceLayout(1, ROWS))[:, None]
    byte = step * (STEP // 2) + gl.arange(0, STEP // 2, gl.SliceLayout(0, ROWS))[None, :]
    weight += weight_row(tile * HEIGHT + nth, OUTPUTS, LIMIT) * (INPUTS // 2) + byte
    copy_gathered(codes.index(stage), weight, (byte < INPUTS // 2) & is_wanted)
    at, inside = _scales_at(tile, step, WORDS, HEIGHT, OUTPUTS, INPUTS, LIMIT)
    scales = scales.to(gl.pointer_type(gl.int32)) + (at >> 2)
    copy_gathered(words.index(stage), scales, inside & is_wanted)
    async_copy.commit_group()


@gluon.jit
def _scales_at(
    tile, step, LAYOUT: gl.constexpr, HEIGHT: gl.constexpr, OUTPUTS: gl.constexpr,
    INPUTS: gl.constexpr, LIMIT: gl.constexpr,
):  # fmt: skip
    """Where a turn's scales are among the expert's, as [rows, blocks], and which of them exist."""
    nth = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    block = gl.arange(0, STEP // MX_BLOCK, gl.SliceLayout(0, LAYOUT))[None, :]
    block += step * (STEP // MX_BLOCK)
    row = weight_row(tile * HEIGHT + nth, OUTPUTS, LIMIT)
    return row * (INPUTS // MX_BLOCK) + block, block < INPUTS // MX_BLOCK
