"""The matmul that runs on every platform: dense or by expert, quantised or not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul.quantise import swiglu, takes_fp8
from rorqual.ops.matmul.tiles import Tile
from rorqual.ops.matmul.widen import MX_BLOCK, load_widened, scales_fit_bfloat16, widens_in_pairs
from rorqual.ops.moe.routing import Routes, blocks_of
from rorqual.ops.runtime.launch import launch, wait_for_inputs
from rorqual.ops.runtime.prefetch import all_or_none, prefetch
from rorqual.ops.weights import Linear

# The most that is brought into the L2 cache while the kernels before still run.
DENSE_AHEAD_BYTES, SHARED_AHEAD_BYTES = 16 << 20, 4 << 20


def matmul(
    x: Activation,
    layer: Linear,
    routes: Routes | None,
    tile: Tile,
    out: Tensor,
    gated: bool,
    limit: float = 0,
) -> None:
    """Fills `out`, which is [splits, rows, outputs], or half as wide if `gated`."""
    weight, fp8 = layer.weight, takes_fp8(layer)
    outputs, inputs = weight.shape[-2], layer.inputs
    source = x.quantised if fp8 else x.values
    assert source is not None
    if layer.scale is not None and not fp8:
        weight = weight.view(torch.uint8 if layer.is_widened else torch.int8)
    splits, rows = out.shape[:2]
    share = -(-inputs // (splits * tile.inputs)) * tile.inputs
    rows_per_x = rows // max(x.values.shape[0], 1)
    blocks, picks, tables = blocks_of(routes, rows, tile.tokens)
    ahead = _known_ahead(weight, routes, tile, first=rows_per_x > 1)
    launch(
        _matmul_portable, (blocks * -(-outputs // tile.outputs), splits),
        source, x.scale if fp8 else None, weight, layer.scale, layer.bias, out, *tables,
        rows, outputs, inputs, share, source.stride(0), source.shape[0] if fp8 else 0,
        rows_per_x, *ahead, layer.block_rows, picks, gated, inputs % tile.inputs == 0,
        tile.tokens, tile.outputs, tile.inputs, tile.stages, float(limit),
        layer.is_widened and widens_in_pairs(source.dtype) and scales_fit_bfloat16(layer),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _known_ahead(
    weight: Tensor, routes: Routes | None, tile: Tile, first: bool
) -> tuple[Tensor, int]:
    """Weights that are needed whatever the input, and how many bytes to prefetch: all or none."""
    most = DENSE_AHEAD_BYTES if routes is None and tile.tokens < 64 else 0
    if routes and routes.shared and first:  # the memory is idle while tokens are routed
        weight, most = weight[-routes.shared :], SHARED_AHEAD_BYTES
    return all_or_none(weight, most)


@triton.jit
def locate(index, blocks, tiles, TOGETHER: tl.constexpr):
    """A block of tokens and a tile of outputs, such that neighbours share both in the cache."""
    first = index // (TOGETHER * tiles) * TOGETHER
    together, index = tl.minimum(blocks - first, TOGETHER), index % (TOGETHER * tiles)
    return first + index % together, index // together


@triton.jit
def _picks_like(pick, experts, picks, PICKS: tl.constexpr, TOKENS: tl.constexpr):
    """Each token's pick of the same expert, or -1. Only the first such pick has work to do."""
    expert = tl.load(experts + pick)
    row = tl.full((TOKENS,), -1, tl.int32)
    for nth in tl.static_range(PICKS):
        other = tl.arange(0, TOKENS) * PICKS + nth
        row = tl.where(tl.load(experts + other, other < picks, -1) == expert, other, row)
    return expert, row, (expert >= 0) & (tl.min(tl.where(row < 0, picks, row)) == pick)


@triton.jit
def _decode(bits, dtype: tl.constexpr):
    """E4M3's bits, moved to where float16 keeps them, are the value over 256."""
    return ((bits.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True).to(dtype)


@triton.jit(do_not_specialize=["rows", "rows_per_x"])
def _matmul_portable(
    x, x_scale, weight, weight_scale, bias, out, picks, blocks,
    rows, outputs, inputs, share, x_stride, x_scale_stride, rows_per_x, ahead, ahead_bytes,
    SCALE_ROWS: tl.constexpr, PICKS: tl.constexpr, GATED: tl.constexpr, EVEN: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, PAIRS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(outputs, OUTPUTS)
    count = tl.num_programs(0) // tiles
    block, tile = locate(tl.program_id(0), count, tiles, 8 if picks is None else 1)
    start = tl.program_id(1) * share
    stop = tl.minimum(start + share, inputs)
    column = tile * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_row = tl.minimum(column, outputs - 1)
    if GATED:  # each gate row beside its up row
        weight_row = weight_row // 2 + weight_row % 2 * (outputs // 2)
    prefetch(ahead, ahead_bytes, PDL)
    wait_for_inputs(PDL)

    if picks is None:
        expert, row = 0, block * TOKENS + tl.arange(0, TOKENS)
        used = row < rows
    elif blocks is None:
        expert, row, has_work = _picks_like(block, picks, rows, PICKS, TOKENS)
        if not has_work:
            return
        used = row >= 0
    else:
        expert, filled = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
        row = tl.load(picks + block * TOKENS + tl.arange(0, TOKENS))
        if filled == 0:
            return
        used = tl.arange(0, TOKENS) < filled

    # A tensor core wants 64 rows on its left, so a few tokens go on its right. And only its left
    # can come from registers, where weights are widened.
    SWAP: tl.constexpr = TOKENS < 64 or PAIRS
    WIDENS: tl.constexpr = weight.dtype.element_ty == tl.uint8
    STEP: tl.constexpr = INPUTS if weight_scale is None or WIDENS else 128
    x_row = row if picks is None else row // rows_per_x
    channel = tl.arange(0, STEP)[None, :]
    x += x_row.to(tl.int64)[:, None] * x_stride + channel
    in_stack = (expert * outputs + weight_row).to(tl.int64)[:, None]
    if WIDENS:
        FP4: tl.constexpr = weight_scale.dtype.element_ty == tl.uint8
        weight += in_stack * (inputs // 2 if FP4 else inputs)
        scale_row = expert * tl.cdiv(outputs, SCALE_ROWS) + weight_row // SCALE_ROWS
        weight_scale += scale_row.to(tl.int64)[:, None] * (inputs // MX_BLOCK)
    else:
        weight += in_stack * inputs + channel
    if weight_scale is not None and not WIDENS:
        scale_row = tile * OUTPUTS if SCALE_ROWS % OUTPUTS == 0 and not GATED else weight_row
        scale_row = expert * tl.cdiv(outputs, SCALE_ROWS) + scale_row // SCALE_ROWS
        weight_scale += scale_row * (inputs // 128)
    total = tl.zeros((OUTPUTS, TOKENS) if SWAP else (TOKENS, OUTPUTS), tl.float32)
    for base in tl.range(start, stop, INPUTS, num_stages=STAGES):  # pipelines the scales too
        for step in tl.static_range(INPUTS // STEP):
            k = tl.multiple_of(base + step * STEP, STEP)
            if WIDENS:
                a = tl.load(x + k, used[:, None] & (k + channel < inputs), 0.0)
                b = load_widened(weight, weight_scale, k, inputs, a.dtype, STEP, PAIRS)
            elif EVEN:
                a, b = tl.load(x + k, used[:, None], 0.0), tl.load(weight + k)
            else:
                inside = k + channel < inputs
                a, b = tl.load(x + k, used[:, None] & inside, 0.0), tl.load(weight + k, inside, 0.0)
            if b.dtype == tl.int8:
                b = _decode(b, a.dtype)
            left, right = (b, a.T) if SWAP else (a, b.T)
            if weight_scale is None or WIDENS:
                total = tl.dot(left, right, total, input_precision="ieee")
            else:
                group = (k if EVEN else tl.minimum(k, inputs - 1)) // 128  # no scale lies beyond
                by_output = tl.load(weight_scale + group)
                if len(by_output.shape) > 0:
                    by_output = tl.expand_dims(by_output, 1 if SWAP else 0)
                if x_scale is None:
                    scale = by_output * 256  # see `_decode`
                else:
                    by_token = tl.load(x_scale + group * x_scale_stride + x_row, used, 0.0)
                    scale = by_output * tl.expand_dims(by_token, 0 if SWAP else 1)
                total += tl.dot(left, right, input_precision="ieee") * scale
    if SWAP:
        total = total.T

    if bias is not None:
        total += tl.load(bias + weight_row, start == 0, 0.0).to(tl.float32)[None, :]
    result = total.to(out.dtype.element_ty)
    if GATED:
        gate, up = tl.split(result.reshape(TOKENS, OUTPUTS // 2, 2))
        result = swiglu(gate, up, LIMIT)
        column, outputs = tile * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2), outputs // 2
    out += (tl.program_id(1) * rows + row).to(tl.int64)[:, None] * outputs + column[None, :]
    tl.store(out, result, used[:, None] & (column < outputs)[None, :])
