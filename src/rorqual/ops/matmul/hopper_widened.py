"""The matmul of a few tokens with MXFP4, or FP8 in blocks of 32, on Hopper, in Gluon.

Weights go from memory straight to the registers that feed the tensor core. A thread reads adjacent
bytes of a row, which share a scale, and the same channels of a token. The tensor core expects
other channels there, but a sum does not depend on which channel is which.

A program's warps share out its rows and its inputs, so no second kernel has to sum splits. It asks
for its first weights while the kernels before it still run.
"""

# mypy: disable-error-code="assignment, var-annotated"
# (Kernels grow tuples, since Triton has no lists.)

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from rorqual.ops.matmul.quantise import swiglu
from rorqual.ops.matmul.tiles import Tile
from rorqual.ops.matmul.widen import MX_BLOCK, from_e8m0, in_pairs
from rorqual.ops.moe.routing import Routes, blocks_of
from rorqual.ops.runtime.launch import launch, wait_for_inputs
from rorqual.ops.weights import Linear


def matmul(
    x: Tensor, layer: Linear, routes: Routes | None, tile: Tile, out: Tensor, limit: float | None
) -> None:
    """Fills `out`, which is [rows, outputs], or with a `limit` is gated and half as wide."""
    rows, outputs = len(out), layer.weight.shape[-2]
    blocks, picks, tables = blocks_of(routes, rows, tile.tokens)
    rows_per_x = rows // max(len(x), 1)
    # The down projection, with a row of input for each pick, follows a matmul that saw its routes.
    settled = routes is None or (rows_per_x == 1 and routes.experts.shape[1] > 1)
    across = tile.warps // max(tile.outputs // 32, 1)
    launch(
        _matmul_widened, (blocks * cdiv(outputs, tile.outputs),),
        x, layer.weight.view(torch.uint8), layer.scale, out, *tables, rows, x.stride(0), rows_per_x,
        outputs, layer.inputs, layer.block_rows, picks, routes.block if routes else 0, settled,
        tile.tokens, tile.outputs, across, tile.inputs // (4 * across), tile.stages,
        None if limit is None else float(limit), num_warps=tile.warps,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["rows", "rows_per_x"])
def _matmul_widened(
    x, weight, scales, out, picks, blocks, rows, x_stride, rows_per_x,
    OUTPUTS: gl.constexpr, INPUTS: gl.constexpr, SCALE_ROWS: gl.constexpr, PICKS: gl.constexpr,
    BLOCK: gl.constexpr, SETTLED: gl.constexpr, TOKENS: gl.constexpr, HEIGHT: gl.constexpr,
    ACROSS: gl.constexpr, RUN: gl.constexpr, AHEAD: gl.constexpr,
    LIMIT: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """Operands are [warps, rows, 4 threads, RUN channels]. ACROSS warps share each row."""
    WARPS: gl.constexpr = gl.num_warps()
    TILES: gl.constexpr = (OUTPUTS + HEIGHT - 1) // HEIGHT
    ROWS: gl.constexpr = HEIGHT * ACROSS // WARPS
    PER_BYTE: gl.constexpr = 2 if scales.dtype.element_ty == gl.uint8 else 1
    block, tile = gl.program_id(0) // TILES, gl.program_id(0) % TILES
    if not SETTLED:
        wait_for_inputs(PDL)
    expert, count = _work_of(block, picks, blocks, rows, PICKS, BLOCK, TOKENS)

    warp, nth, thread, byte = _axes(ROWS, RUN // PER_BYTE)
    output = weight_row(tile * HEIGHT + warp // ACROSS * ROWS + nth, OUTPUTS, LIMIT)
    start = (warp % ACROSS * 4 + thread) * RUN
    weight += expert.to(gl.int64) * (OUTPUTS * INPUTS // PER_BYTE)
    weight += output * (INPUTS // PER_BYTE) + start // PER_BYTE + byte
    scales += expert.to(gl.int64) * ((OUTPUTS + SCALE_ROWS - 1) // SCALE_ROWS * INPUTS // MX_BLOCK)
    scales += output // SCALE_ROWS * (INPUTS // MX_BLOCK) + start // MX_BLOCK

    for first in range(0, count, TOKENS):
        x_warp, token, x_thread, channel = _axes(TOKENS, RUN)
        x_row = _row_of(first + token, block, expert, count, picks, blocks, rows, PICKS, BLOCK)
        x_start = (x_warp % ACROSS * 4 + x_thread) * RUN
        source = x + (x_row // rows_per_x).to(gl.int64) * x_stride + x_start + channel
        xs = (source, x_row >= 0, x_start)
        total = _multiply((weight, scales, start), xs, INPUTS, ACROSS * 4 * RUN, AHEAD, PDL)
        total = gl.sum(total.reshape(WARPS // ACROSS, ACROSS, ROWS, TOKENS), 1)
        result = total.reshape(HEIGHT, TOKENS).to(out.dtype.element_ty)
        if LIMIT is not None:
            result = gated(result, LIMIT)
        LAYOUT: gl.constexpr = result.type.layout
        WIDTH: gl.constexpr = OUTPUTS if LIMIT is None else OUTPUTS // 2
        row = gl.convert_layout(x_row.reshape(TOKENS), gl.SliceLayout(0, LAYOUT))[None, :]
        column = tile * result.shape[0] + gl.arange(0, result.shape[0], gl.SliceLayout(1, LAYOUT))
        target = out + row.to(gl.int64) * WIDTH + column[:, None]
        gl.store(target, result, (row >= 0) & (column[:, None] < WIDTH))
    wait_for_inputs(PDL)  # even a program that had no work must


@gluon.jit
def weight_row(nth, OUTPUTS: gl.constexpr, LIMIT: gl.constexpr):
    """If gated, eight gate rows and then their up rows: one thread gets the sums of each pair."""
    if LIMIT is not None:
        nth = (nth >> 4 << 3) + (nth & 7) + (nth >> 3 & 1) * (OUTPUTS // 2)
    return gl.minimum(nth, OUTPUTS - 1)


@gluon.jit
def gated(sums, LIMIT: gl.constexpr):
    """From [rows, tokens], in the order of `weight_row`, to half as many rows."""
    ROWS: gl.constexpr = sums.shape[0]
    gate, up = gl.split(sums.reshape(ROWS // 16, 2, 8, sums.shape[1]).permute(0, 2, 3, 1))
    return swiglu(gate, up, LIMIT).reshape(ROWS // 2, sums.shape[1])


@gluon.jit
def _axes(ROWS: gl.constexpr, RUN: gl.constexpr):
    """The indexes along each axis of an operand, ready to be broadcast."""
    WARPS: gl.constexpr = gl.num_warps()
    ALL: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, RUN], [1, 8, 4, 1], [WARPS, 1, 1, 1], [3, 2, 1, 0]
    )
    FIRST: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(3, ALL))
    LAST: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, ALL))
    return (
        gl.arange(0, WARPS, gl.SliceLayout(1, FIRST))[:, None][:, :, None][:, :, :, None],
        gl.arange(0, ROWS, gl.SliceLayout(0, FIRST))[None, :][:, :, None][:, :, :, None],
        gl.arange(0, 4, gl.SliceLayout(1, LAST))[:, None][None, :, :][None, :, :, :],
        gl.arange(0, RUN, gl.SliceLayout(0, LAST))[None, :][None, :, :][None, :, :, :],
    )


@gluon.jit
def _work_of(
    block, picks, blocks, rows, PICKS: gl.constexpr, BLOCK: gl.constexpr, TOKENS: gl.constexpr
):
    """The block's expert, and how many places it has for tokens."""
    if picks is None:
        expert, count = gl.to_tensor(0), TOKENS
    elif blocks is None:  # a block for each pick, and the first to name an expert takes all of them
        EACH_WARP: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
        pick = gl.arange(0, next_power_of_2(BLOCK * PICKS), gl.SliceLayout(0, EACH_WARP))
        expert = gl.load(picks + block, cache_modifier=".cg")
        earlier = gl.load(picks + pick, pick < block, -1, cache_modifier=".cg")
        is_first = (expert >= 0) & (gl.max((earlier == expert).to(gl.int32), 0) == 0)
        count = gl.where(is_first, rows // PICKS, 0)
    else:
        expert = gl.load(blocks + 2 * block, cache_modifier=".cg")
        count = gl.load(blocks + 2 * block + 1, cache_modifier=".cg")
    return expert, count


@gluon.jit
def _row_of(
    place, block, expert, count, picks, blocks, rows, PICKS: gl.constexpr, BLOCK: gl.constexpr
):
    """The row of the result at each of a block's places, or -1."""
    if picks is None:
        row = block * count + place
        row = gl.where(row < rows, row, -1)
    elif blocks is None:
        row = place * 0 - 1
        for nth in gl.static_range(PICKS):
            named = gl.load(picks + place * PICKS + nth, place < count, -1, cache_modifier=".cg")
            row = gl.where(named == expert, place * PICKS + nth, row)
    else:
        row = gl.load(picks + block * BLOCK + place, place < count, -1, cache_modifier=".cg")
    return row


@gluon.jit
def _multiply(
    weights, xs, INPUTS: gl.constexpr, STEP: gl.constexpr, AHEAD: gl.constexpr, PDL: gl.constexpr
):
    """Each warp's share of the sums: [warps, rows, tokens]. Loads keep AHEAD steps in front."""
    STEPS: gl.constexpr = (INPUTS + STEP - 1) // STEP
    WARPS: gl.constexpr = gl.num_warps()
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    loaded = ()
    for step in gl.static_range(min(AHEAD, STEPS)):
        loaded += (_load_weights(weights, step * STEP, INPUTS, STEP),)
    wait_for_inputs(PDL)
    x = _load_x(xs, 0, INPUTS, STEP)
    total = gl.zeros([WARPS, weights[0].shape[1], x.shape[1]], gl.float32, MMA)
    for step in gl.static_range(STEPS):
        right = _in_fragments(x).permute(0, 2, 1)
        right = gl.convert_layout(right, gl.DotOperandLayout(1, MMA, 2), True)
        if step + 1 < STEPS:
            x = _load_x(xs, (step + 1) * STEP, INPUTS, STEP)
        if step + AHEAD < STEPS:
            loaded += (_load_weights(weights, (step + AHEAD) * STEP, INPUTS, STEP),)
        codes, scale = loaded[step]
        if scale.dtype == gl.uint8:
            values = in_pairs(codes, from_e8m0(scale), 4)
        else:
            values = in_pairs(codes, scale, 8)
        left = gl.convert_layout(_in_fragments(values), gl.DotOperandLayout(0, MMA, 2), True)
        total = mma_v2(left, right, total)
    return total


@gluon.jit
def _load_weights(weights, DONE: gl.constexpr, INPUTS: gl.constexpr, STEP: gl.constexpr):
    codes, scales, start = weights
    codes += DONE // 2 if scales.dtype.element_ty == gl.uint8 else DONE
    scales += DONE // MX_BLOCK
    if DONE + STEP > INPUTS:
        inside = start < INPUTS - DONE
        loaded = gl.load(codes, inside, 0), gl.load(scales, inside, 0)
    else:
        loaded = gl.load(codes), gl.load(scales)
    return loaded


@gluon.jit
def _load_x(xs, DONE: gl.constexpr, INPUTS: gl.constexpr, STEP: gl.constexpr):
    source, wanted, start = xs
    if DONE + STEP > INPUTS:
        wanted &= start < INPUTS - DONE
    return gl.load(source + DONE, wanted, 0.0)


@gluon.jit
def _in_fragments(x):
    """[warps, rows, channels], in the tensor core's order: a pair of each thread's in turn."""
    WARPS: gl.constexpr = x.shape[0]
    ROWS: gl.constexpr = x.shape[1]
    PAIRS: gl.constexpr = x.numel // (WARPS * ROWS * 8)
    return (
        x.reshape(WARPS, ROWS, 4, PAIRS, 2).permute(0, 1, 3, 2, 4).reshape(WARPS, ROWS, 8 * PAIRS)
    )
