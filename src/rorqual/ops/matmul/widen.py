"""How kernels decode MXFP4, and FP8 in blocks of 32, for GPUs that multiply neither."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.attention.entry_access import from_e4m3
from rorqual.ops.matmul import fp4
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.weights import Linear

MX_BLOCK = tl.constexpr(fp4.MX_BLOCK)

# A code's bits, moved to where bfloat16 keeps them, are its value over 2 ** 126 (E2M1) or 2 ** 120
# (E4M3). Each of these takes four bytes, and works on two numbers at a time. One multiplication
# undoes that factor and another applies the scale, since the product of the two could overflow.
_E2M1_PAIRS = tl.constexpr(
    """{
    .reg .b32 even, odd, pair, factor;
    mov.b32 factor, 0x7E807E80;
    and.b32 even, $4, 0x0F0F0F0F;
    shr.u32 odd, $4, 4;
    and.b32 odd, odd, 0x0F0F0F0F;"""
    + "".join(
        f"""
    prmt.b32 pair, even, odd, {0x8480 + 0x0101 * byte:#x};
    mul.lo.u32 pair, pair, 0x1040;
    and.b32 pair, pair, 0x81C081C0;
    mul.rn.bf16x2 pair, pair, factor;
    mul.rn.bf16x2 ${byte}, pair, ${5 + byte};"""
        for byte in range(4)
    )
    + "}"
)
_E4M3_PAIRS = tl.constexpr(
    """{
    .reg .b32 codes, pair, factor;
    mov.b32 factor, 0x7B807B80;
    mov.b32 codes, $2;"""
    + "".join(
        f"""
    prmt.b32 pair, codes, codes, {0x9180 + 0x2222 * half:#x};
    shl.b32 pair, pair, 4;
    and.b32 pair, pair, 0x87F087F0;
    mul.rn.bf16x2 pair, pair, factor;
    mul.rn.bf16x2 ${half}, pair, ${3 + half};"""
        for half in range(2)
    )
    + "}"
)


def widens_in_pairs(dtype: torch.dtype) -> bool:
    """Whether codes become `dtype` by `in_pairs`. Its scales must be exact in bfloat16."""
    return dtype == torch.bfloat16 and platform().capability >= 90


def scales_fit_bfloat16(layer: Linear) -> bool:
    return layer.is_fp4 or layer.power_of_two_scales


def widened_copy(layer: Linear, dtype: torch.dtype) -> Tensor:
    """Of a dense matrix. Beside a matmul over many tokens, it costs little."""
    assert layer.scale is not None
    outputs, inputs = len(layer.weight), layer.inputs
    out = layer.weight.new_empty(outputs, inputs, dtype=dtype)
    launch(
        _widen, (triton.cdiv(outputs, 16), triton.cdiv(inputs, 256)),
        layer.weight.view(torch.uint8), layer.scale, out, outputs, inputs, layer.block_rows,
        widens_in_pairs(dtype) and scales_fit_bfloat16(layer), 16, 256,
    )  # fmt: skip
    return out


@triton.jit
def _widen(
    weight, scales, out, outputs, inputs, SCALE_ROWS: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), outputs - 1)[:, None]
    start = tl.program_id(1) * STEP
    weight += row.to(tl.int64) * (inputs // 2 if scales.dtype.element_ty == tl.uint8 else inputs)
    scales += row // SCALE_ROWS * (inputs // MX_BLOCK)
    values = load_widened(weight, scales, start, inputs, out.dtype.element_ty, STEP, PAIRS)
    wait_for_inputs(PDL)
    column = start + tl.arange(0, STEP)[None, :]
    tl.store(out + row.to(tl.int64) * inputs + column, values, column < inputs)


@triton.jit
def load_widened(
    rows, scales, start, inputs, dtype: tl.constexpr, STEP: tl.constexpr, PAIRS: tl.constexpr
):
    """[rows, STEP], from column `start` on, with zeros past `inputs`.

    `rows` and `scales` are columns of pointers, each to the start of a row.
    """
    BITS: tl.constexpr = 4 if scales.dtype.element_ty == tl.uint8 else 8
    byte = start // (8 // BITS) + tl.arange(0, STEP * BITS // 8)[None, :]
    block = start // MX_BLOCK + tl.arange(0, STEP // MX_BLOCK)[None, :]
    codes = tl.load(rows + byte, byte < inputs // (8 // BITS), 0)
    scale = tl.load(scales + block, block < inputs // MX_BLOCK, 0)
    return widened(codes, from_e8m0(scale) if BITS == 4 else scale, BITS, dtype, PAIRS)


@triton.jit
def widened(codes, scales, BITS: tl.constexpr, dtype: tl.constexpr, PAIRS: tl.constexpr):
    """From [rows, bytes] and float32 [rows, blocks], to [rows, columns]."""
    ROWS: tl.constexpr = codes.shape[0]
    BLOCKS: tl.constexpr = scales.shape[1]
    by_byte = scales[:, :, None].broadcast_to(ROWS, BLOCKS, codes.shape[1] // BLOCKS)
    by_byte = by_byte.reshape(ROWS, codes.shape[1])
    if PAIRS:
        values = in_pairs(codes, by_byte, BITS)
    elif BITS == 4:
        values = tl.join(from_e2m1(codes & 15) * by_byte, from_e2m1(codes >> 4) * by_byte)
    else:
        values = from_e4m3(codes).to(tl.float32) * by_byte
    return values.to(dtype).reshape(ROWS, codes.shape[1] * 8 // BITS)


@triton.jit
def in_pairs(codes, scales, BITS: tl.constexpr):
    """Bfloat16, with a last axis of 2 if a byte has two codes. From Hopper on."""
    if BITS == 4:
        twice = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,f", [scales], tl.int32, True, 1
        )
        pairs = tl.inline_asm_elementwise(
            _E2M1_PAIRS, "=r,=r,=r,=r,r,r,r,r,r", [codes, twice], tl.int32, True, 4
        )
        values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        values = values.to(tl.bfloat16, bitcast=True)
    else:
        values = tl.inline_asm_elementwise(
            _E4M3_PAIRS, "=r,=r,r,r,r", [codes, scales.to(tl.bfloat16)], tl.bfloat16, True, 4
        )
    return values


@triton.jit
def from_e2m1(codes):
    """As `fp4.unpack` does it."""
    bits = codes.to(tl.uint16)
    return ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 2**14


@triton.jit
def from_e8m0(scales):
    """The byte for NaN gives infinity, and that for 2 ** -127 gives 0."""
    return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
