"""How kernels make, round, write and read the entries that `formats.py` defines.

Values are float32 [rows, channels]. BITS, BLOCK, TAIL and E4M3 are the fields of a `Rounding`.
"""

import triton
import triton.language as tl

from rorqual.ops.attention.entry_access import from_e4m3, to_e4m3
from rorqual.ops.compressed import formats
from rorqual.ops.matmul.widen import from_e8m0, widened

LARGEST_8, LARGEST_4 = (tl.constexpr(formats.LARGEST[bits]) for bits in (8, 4))
SMALLEST_8, SMALLEST_4 = (tl.constexpr(formats.SMALLEST_AMAX[bits]) for bits in (8, 4))
SMALLEST_E4M3 = tl.constexpr(formats.SMALLEST_E4M3)


@triton.jit
def angles_at(rope, position, pair, CHANNELS: tl.constexpr, ROTARY: tl.constexpr):
    """Cosines and sines for a row of the numbers of pairs of channels. Only the last pairs turn."""
    pair -= (CHANNELS - ROTARY) // 2
    angles = rope + position.to(tl.int64) * ROTARY + pair
    return tl.load(angles, pair >= 0, 1.0), tl.load(angles + ROTARY // 2, pair >= 0, 0.0)


@triton.jit
def turn(x, angles):
    cos, sin = angles
    even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape[0], x.shape[1])


@triton.jit
def rounded(x, BITS: tl.constexpr, BLOCK: tl.constexpr, E4M3: tl.constexpr):
    """The bytes of the codes, and a byte of scale for each block."""
    LARGEST: tl.constexpr = LARGEST_8 if BITS == 8 else LARGEST_4
    blocks = x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK)
    amax = tl.max(tl.abs(blocks), 2)
    is_finite = tl.sum(blocks * 0, 2) == 0  # a NaN does not win a maximum
    if E4M3:
        least = tl.clamp(tl.div_rn(amax, LARGEST), SMALLEST_E4M3, LARGEST_8)
        scales = tl.where(is_finite, to_e4m3(least), 0x7F).to(tl.uint8)
    else:
        least = tl.maximum(amax, SMALLEST_8 if BITS == 8 else SMALLEST_4) * (1 / LARGEST)
        exponent = least.to(tl.int32, bitcast=True) + 0x7FFFFF >> 23
        scales = tl.where(is_finite, exponent, 0xFF).to(tl.uint8)
    scaled = tl.div_rn(*tl.broadcast(blocks, scale_of(scales, E4M3)[:, :, None]))
    scaled = tl.clamp(scaled, -LARGEST, LARGEST).reshape(x.shape[0], x.shape[1])
    if BITS == 8:
        codes = to_e4m3(scaled)
    else:
        low, high = tl.split(_to_e2m1(scaled).reshape(x.shape[0], x.shape[1] // 2, 2))
        codes = low | high << 4
    return codes, scales


@triton.jit
def store_entry(
    entry, x, BITS: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr, E4M3: tl.constexpr
):
    """`x` has one row."""
    CHANNELS: tl.constexpr = x.shape[1]
    BODY: tl.constexpr = CHANNELS - TAIL
    channel = tl.arange(0, CHANNELS)[None, :]
    if entry.dtype.element_ty != tl.uint8:
        tl.store(entry + channel, x)
    else:
        codes, scales = rounded(x, BITS, BLOCK, E4M3)
        byte, block = tl.arange(0, codes.shape[1]), tl.arange(0, CHANNELS // BLOCK)
        tl.store(entry + byte[None, :], codes, byte[None, :] < BODY * BITS // 8)
        entry += BODY * BITS // 8
        tl.store(entry + 2 * TAIL + block[None, :], scales, block[None, :] < BODY // BLOCK)
        if TAIL:
            tl.store(entry.to(tl.pointer_type(tl.bfloat16)) + (channel - BODY), x, channel >= BODY)


@triton.jit
def load_entries(
    entries, wanted, dtype: tl.constexpr, PAIRS: tl.constexpr, CHANNELS: tl.constexpr,
    BITS: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr, E4M3: tl.constexpr,
):  # fmt: skip
    """`entries` is a column of pointers. Zeros where they are not `wanted`."""
    BODY: tl.constexpr = CHANNELS - TAIL
    channel = tl.arange(0, CHANNELS)[None, :]
    if entries.dtype.element_ty != tl.uint8:
        x = tl.load(entries + channel, wanted, 0.0).to(dtype)
    else:
        byte, block = tl.arange(0, CHANNELS * BITS // 8), tl.arange(0, CHANNELS // BLOCK)
        codes = tl.load(entries + byte[None, :], wanted & (byte[None, :] < BODY * BITS // 8), 0)
        rest, has_scale = entries + BODY * BITS // 8, wanted & (block[None, :] < BODY // BLOCK)
        scales = tl.load(rest + 2 * TAIL + block[None, :], has_scale, 0)
        x = widened(codes, scale_of(scales, E4M3), BITS, dtype, PAIRS)
        if TAIL:
            tail = rest.to(tl.pointer_type(tl.bfloat16)) + (channel - BODY)
            x = tl.where(
                channel < BODY, x, tl.load(tail, wanted & (channel >= BODY), 0.0).to(dtype)
            )
    return x


@triton.jit
def scale_of(scales, E4M3: tl.constexpr):
    if E4M3:
        scale = tl.where(scales == 0x7F, float("nan"), from_e4m3(scales).to(tl.float32))
    else:
        scale = from_e8m0(scales)
    return scale


@triton.jit
def _to_e2m1(x):
    """To the nearest code, and a tie to the even one."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code += (size > 2.5).to(tl.int32) + (size >= 3.5) + (size > 5.0)
    return (code | x.to(tl.int32, bitcast=True) >> 28 & 8).to(tl.uint8)
