"""The matrix product for many tokens on Hopper, in Gluon.

One program stays on each processor and works through tiles of 128 tokens x 256 outputs. Four of
its warps only load, and two groups of four multiply 64 tokens each: while one group scales what it
has multiplied, the other has the tensor cores.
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
from rorqual.ops.kernels.copies import copy_gathered, copy_tile
from rorqual.ops.kernels.launch import launch, platform, wait_for_inputs
from rorqual.ops.kernels.portable import locate
from rorqual.ops.kernels.quantise import quantise_groups, swiglu
from rorqual.ops.kernels.routing import Routes
from rorqual.ops.weights import Linear

STAGES = gl.constexpr(4)
_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}
_LAYOUTS = {size: gl.NVMMASharedLayout(128, 8 * size) for size in (1, 2)}


def describe(weight: Tensor, length: int, rows: int) -> TensorDescriptor:
    """`weight` as rows of `length`, for copying 128 bytes of each of `rows` at a time."""
    shape, box = [weight.numel() // length, length], [rows, 128 // weight.itemsize]
    return TensorDescriptor(weight, shape, [length, 1], box, _LAYOUTS[weight.itemsize])


def multiply(
    x: Activation, layer: Linear, routes: Routes | None, out: Activation, gated: bool
) -> None:
    """Fills `out`: only its FP8 form, if it has one."""
    outputs, inputs = layer.weight.shape[-2:]
    weight, rows = describe(layer.weight, inputs, 128), out.values.shape[0]
    source, x_scale = (x.values, None) if layer.scale is None else (x.quantised, x.scale)
    target = out.values if out.quantised is None else out.quantised
    assert source is not None
    tables = (routes.order, routes.blocks, routes.filled) if routes else (None, None, None)
    launch(
        _multiply_many, (platform().processors,), source, x_scale, weight, layer.scale, target,
        out.scale, *tables, rows, outputs, inputs, source.stride(0),
        0 if x_scale is None else source.shape[0], 0 if out.scale is None else target.shape[0],
        rows // x.values.shape[0], gated, layer.power_of_two_scales, _DTYPES[x.values.dtype],
        num_warps=4, maxnreg=168,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["rows"])
def _multiply_many(
    x, x_scale, weight, weight_scale, out, out_scale, order, blocks, filled,
    rows, outputs, inputs, x_stride, x_scale_stride, out_scale_stride,
    ROWS_PER_X: gl.constexpr, GATED: gl.constexpr, POWER_OF_TWO: gl.constexpr, DTYPE: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    STEP: gl.constexpr = weight.block_type.shape[1]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    xs = gl.allocate_shared_memory(weight.dtype, [STAGES, 128, STEP], weight.layout)
    weights = gl.allocate_shared_memory(weight.dtype, [2 * STAGES, 128, STEP], weight.layout)
    x_scales = gl.allocate_shared_memory(gl.float32, [STAGES, 128], PLAIN)
    weight_scales = gl.allocate_shared_memory(gl.float32, [STAGES, 128], PLAIN)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 129)  # each loading thread, and the weights' bytes
        mbarrier.init(freed.index(stage), 2)
    wait_for_inputs(PDL)
    count = gl.cdiv(rows, 128) if filled is None else gl.load(filled)
    ring = (xs, weights, x_scales, weight_scales, loaded, freed)
    work = (count, gl.cdiv(outputs, 256), inputs // STEP, rows, outputs)
    source = (x, x_scale, weight, weight_scale, x_stride, x_scale_stride)
    target = (out, out_scale, out_scale_stride)
    gl.warp_specialize(
        [
            (_compute, (ring, work, order, blocks, target, 0, GATED, POWER_OF_TWO, DTYPE)),
            (_compute, (ring, work, order, blocks, target, 64, GATED, POWER_OF_TWO, DTYPE)),
            (_load, (ring, work, order, blocks, source, ROWS_PER_X, GATED)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


@gluon.jit
def _rows_of(block, nth, order, blocks, rows):
    """The rows at places `nth` of a block, and which of those places are used."""
    if order is None:
        row = block * 128 + nth
        used = row < rows
    else:
        row = gl.load(order + block * 128 + nth)
        used = nth < gl.load(blocks + 2 * block + 1)
    return row, used


@gluon.jit
def _load(ring, work, order, blocks, source, ROWS_PER_X: gl.constexpr, GATED: gl.constexpr):
    x, x_scale, weight, weight_scale, x_stride, x_scale_stride = source
    xs, weights, x_scales, weight_scales, loaded, freed = ring
    count, tiles, steps, rows, outputs = work
    STEP: gl.constexpr = weight.block_type.shape[1]
    WIDE: gl.constexpr = gl.BlockedLayout([1, STEP // 8], [4, 8], [4, 1], [1, 0])
    nth = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    channel = gl.arange(0, STEP, gl.SliceLayout(0, WIDE))[None, :]
    turn = 0
    for index in range(gl.program_id(0), count * tiles, gl.num_programs(0)):
        block, tile = locate(index, count, tiles, 8 if order is None else 1)
        expert = 0 if order is None else gl.load(blocks + 2 * block)
        first = tile * (128 if GATED else 256)
        second = first + (outputs // 2 if GATED else 128)
        row, used = _rows_of(block, gl.arange(0, 128, gl.SliceLayout(1, WIDE)), order, blocks, rows)
        lines = x + (row // ROWS_PER_X).to(gl.int64)[:, None] * x_stride + channel
        if weight_scale is not None:
            scale_row, scale_used = _rows_of(block, nth, order, blocks, rows)
            by_token = x_scale + scale_row // ROWS_PER_X
            # Each half's scale, repeated for 64 tokens.
            band = gl.minimum(gl.where(nth < 64, first, second), outputs - 1) // 128
            by_half = weight_scale + (expert * gl.cdiv(outputs, 128) + band) * steps
        for step in range(steps):
            stage = turn % STAGES
            ready = loaded.index(stage)
            mbarrier.wait(freed.index(stage), (turn // STAGES & 1) ^ 1)
            mbarrier.expect(ready, 2 * weight.block_type.nbytes)
            for half in gl.static_range(2):
                corner = [expert * outputs + (second if half else first), step * STEP]
                copy_tile(weight, corner, ready, weights.index(2 * stage + half))
            copy_gathered(xs.index(stage), lines + step * STEP, used[:, None])
            if weight_scale is not None:
                copy_gathered(x_scales.index(stage), by_token + step * x_scale_stride, scale_used)
                copy_gathered(weight_scales.index(stage), by_half + step)
            async_copy.mbarrier_arrive(ready, increment_count=False)
            turn += 1


@gluon.jit
def _compute(
    ring, work, order, blocks, target,
    OFFSET: gl.constexpr, GATED: gl.constexpr, POWER_OF_TWO: gl.constexpr, DTYPE: gl.constexpr,
):  # fmt: skip
    out, out_scale, out_scale_stride = target
    xs, weights, x_scales, weight_scales, loaded, freed = ring
    count, tiles, steps, rows, outputs = work
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, xs.shape[2] // 4])
    BY_TOKEN: gl.constexpr = gl.SliceLayout(1, MMA)
    turn = 0
    for index in range(gl.program_id(0), count * tiles, gl.num_programs(0)):
        block, tile = locate(index, count, tiles, 8 if order is None else 1)
        nth = OFFSET + gl.arange(0, 64, BY_TOKEN)
        row, used = _rows_of(block, nth, order, blocks, rows)
        first, second = gl.zeros([64, 128], gl.float32, MMA), gl.zeros([64, 128], gl.float32, MMA)
        for _ in range(steps):
            stage = turn % STAGES
            mbarrier.wait(loaded.index(stage), turn // STAGES & 1)
            x = xs.index(stage).slice(OFFSET, 64)
            one = weights.index(2 * stage).permute((1, 0))
            other = weights.index(2 * stage + 1).permute((1, 0))
            if xs.dtype.is_fp8():
                part = warpgroup_mma(x, one, gl.zeros_like(first), use_acc=False, is_async=True)
                by_token = x_scales.index(stage).slice(OFFSET, 64).load(BY_TOKEN)
                first_scale = by_token * weight_scales.index(stage).slice(0, 64).load(BY_TOKEN)
                second_scale = by_token * weight_scales.index(stage).slice(64, 64).load(BY_TOKEN)
                part = warpgroup_mma_wait(0, (part,))
                first = _add_scaled(first, part, first_scale)
                part = warpgroup_mma(x, other, part, use_acc=False)
                mbarrier.arrive(freed.index(stage))
                second = _add_scaled(second, part, second_scale)
            else:
                one = warpgroup_mma(x, one, first, is_async=True)
                other = warpgroup_mma(x, other, second, is_async=True)
                first, second = warpgroup_mma_wait(0, (one, other))
                mbarrier.arrive(freed.index(stage))
            turn += 1

        if GATED:
            result = swiglu(first.to(DTYPE), second.to(DTYPE))
            if out_scale is not None:
                result, scale = quantise_groups(result, out.dtype.element_ty, POWER_OF_TWO)
                gl.store(out_scale + tile * out_scale_stride + row, scale, used)
            _store(out, result, row, used, tile * 128, outputs // 2)
        else:
            _store(out, first, row, used, tile * 256, outputs)
            _store(out, second, row, used, tile * 256 + 128, outputs)


@gluon.jit
def _add_scaled(total, part, scale):
    """In assembly, which stays in place: put off past the next product, this spills registers."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [part, scale[:, None], total],
        gl.float32,
        False,
        1,
    )


@gluon.jit
def _store(out, result, row, used, start, width):
    WIDE: gl.constexpr = _wide(out.dtype.element_ty.primitive_bitwidth)
    result = gl.convert_layout(result.to(out.dtype.element_ty), WIDE)
    row = gl.convert_layout(gl.where(used, row, -1), gl.SliceLayout(1, WIDE))[:, None]
    column = start + gl.arange(0, 128, gl.SliceLayout(0, WIDE))[None, :]
    gl.store(out + row.to(gl.int64) * width + column, result, (row >= 0) & (column < width))


@gluon.constexpr_function
def _wide(bits):
    """Eight threads span 128 bytes of a row, and a warp has the 16 rows that it multiplied."""
    each = 128 // bits
    columns = [[0, 1 << i] for i in range(7) if not each <= 1 << i < 8 * each]
    threads = [[0, each], [0, 2 * each], [0, 4 * each], [1, 0], [2, 0]]
    warps = [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout([*columns, [4, 0], [8, 0]], threads, warps, [], [64, 128])
