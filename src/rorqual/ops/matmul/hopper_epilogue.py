"""What `hopper` does with 64 tokens x 128 outputs, once they are multiplied, in Gluon.

The tensor cores wait meanwhile, so this keeps off the slow unit that converts and divides.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda.libdevice import fast_dividef

from rorqual.ops.attention.split_kv import LOG2_E
from rorqual.ops.matmul.quantise import quantise_groups

MINUS_LOG2_E = gl.constexpr(-LOG2_E)


@gluon.jit
def swiglu(gate, up, DTYPE: gl.constexpr):
    gate = _rounded(gate, DTYPE)
    return fast_dividef(gate, 1 + gl.exp2(gate * MINUS_LOG2_E)) * _rounded(up, DTYPE)


@gluon.jit
def store_gated(
    target, result, row, used, tile, width, POWER_OF_TWO: gl.constexpr, DTYPE: gl.constexpr
):
    """A tile is one FP8 group, if the target has scales."""
    out, scales, scale_stride = target
    if scales is not None:
        result, scale = quantise_groups(_rounded(result, DTYPE), out.dtype.element_ty, POWER_OF_TWO)
        gl.store(scales + tile * scale_stride + row, scale, used)
    store(out, result, row, used, tile * 128, width)


@gluon.jit
def store(out, result, row, used, start, width, ADDS: gl.constexpr = 0):
    WIDE: gl.constexpr = _wide(out.dtype.element_ty.primitive_bitwidth)
    result = gl.convert_layout(result.to(out.dtype.element_ty), WIDE)
    if ADDS:
        row //= ADDS
    row = gl.convert_layout(gl.where(used, row, -1), gl.SliceLayout(1, WIDE))[:, None]
    column = start + gl.arange(0, 128, gl.SliceLayout(0, WIDE))[None, :]
    out, inside = out + row.to(gl.int64) * width + column, (row >= 0) & (column < width)
    if ADDS:
        gl.atomic_add(out, result, inside, sem="relaxed")
    else:
        gl.store(out, result, inside)


@gluon.constexpr_function
def _wide(bits):
    """Eight threads span 128 bytes of a row, and a warp has the 16 rows that it multiplied."""
    each = 128 // bits
    columns = [[0, 1 << i] for i in range(7) if not each <= 1 << i < 8 * each]
    threads = [[0, each], [0, 2 * each], [0, 4 * each], [1, 0], [2, 0]]
    warps = [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout([*columns, [4, 0], [8, 0]], threads, warps, [], [64, 128])


@gluon.jit
def _rounded(x, DTYPE: gl.constexpr):
    """To DTYPE and back. Only as half of a pair does a bfloat16 avoid the slow unit."""
    if DTYPE.is_bf16():
        PAIR: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        x = gl.inline_asm_elementwise(PAIR, "=r,f", [x], gl.float32, True, 1)
    else:
        x = x.to(DTYPE).to(gl.float32)
    return x
