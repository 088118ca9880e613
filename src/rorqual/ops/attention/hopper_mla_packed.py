"""How `hopper_mla_decode` reads an FP8 cache, in Gluon.

With 64 rows of queries, entries pass through the copying warps' registers, where they widen them.

With 16, that would take longer than the copy. So entries stay in FP8 in shared memory, and scores
are taken from them as they are. Values must be transposed, which the hardware does only for 16
bits. So each pair of channels passes for one float16, and is widened in registers, the even channel
apart from the odd.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from rorqual.ops.attention.entry_access import from_e4m3
from rorqual.ops.runtime.async_copies import copy_gathered

FP8_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 8))


@gluon.jit
def copy_packed(pairs, rotary, scale, source, wanted, loaded):
    """Starts copying entries. Those not wanted become zeros."""
    PAIRS: gl.constexpr = pairs.shape[1]
    ROTARY: gl.constexpr = rotary.shape[1]
    CHANNELS: gl.constexpr = gl.SliceLayout(0, source.type.layout)
    head = gl.multiple_of(source.to(gl.pointer_type(gl.float16)), [16, 16])
    copy_gathered(pairs, head + gl.arange(0, PAIRS, CHANNELS)[None, :], wanted)
    tail = gl.multiple_of((source + 2 * PAIRS).to(gl.pointer_type(rotary.dtype)), [16, 16])
    copy_gathered(rotary, tail + gl.arange(0, ROTARY, CHANNELS)[None, :], wanted)
    last = (source + 2 * (PAIRS + ROTARY)).to(gl.pointer_type(gl.float32))
    copy_gathered(scale, last.reshape(scale.shape), wanted.reshape(scale.shape))
    async_copy.mbarrier_arrive(loaded, increment_count=False)


@gluon.jit
def split_queries(plain, terms):
    """Stores each query as the sum of two in FP8, and gives what each row was divided by."""
    ROWS: gl.constexpr = plain.shape[0]
    queries = plain.load(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])).to(gl.float32)
    largest = gl.maximum(gl.max(gl.abs(queries), 1), 1e-30)
    # A power of two rounds nothing. This one leaves the largest between 128 and 256.
    scale = (largest.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)
    scale *= 1 / 128
    queries *= (1 / scale)[:, None]
    high = queries.to(gl.float8e4nv)
    terms.slice(0, ROWS).store(high)
    terms.slice(ROWS, ROWS).store((queries - high.to(gl.float32)).to(gl.float8e4nv))
    return scale


@gluon.jit
def latent_scores(pairs, terms, MMA: gl.constexpr):
    """[keys, rows], without the scales of either."""
    KEYS: gl.constexpr = pairs.shape[0]
    TERMS: gl.constexpr = terms.shape[0]
    BOTH: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TERMS, 32])
    keys = pairs._reinterpret(gl.float8e4nv, [KEYS, terms.shape[1]], FP8_LAYOUT)
    both = gl.zeros([KEYS, TERMS], gl.float32, BOTH)
    both = warpgroup_mma(keys, terms.permute((1, 0)), both, use_acc=False)
    return gl.convert_layout(gl.sum(both.reshape(KEYS, 2, TERMS // 2), 1), MMA)


@gluon.jit
def add_values(pairs, weights, evens, odds):
    """16 keys at a time, or their values would not fit the registers."""
    STEPS: gl.constexpr = pairs.shape[0] // 16
    LEFT: gl.constexpr = gl.DotOperandLayout(0, evens.type.layout, 2)
    for step in gl.static_range(STEPS):
        even, odd = _even_and_odd(pairs.slice(16 * step, 16).permute((1, 0)).load(LEFT))
        evens = warpgroup_mma(even, weights.slice(16 * step, 16), evens, is_async=True)
        odds = warpgroup_mma(odd, weights.slice(16 * step, 16), odds, is_async=True)
        evens, odds = warpgroup_mma_wait(2 if step < STEPS - 1 else 0, (evens, odds))
    return evens, odds


@gluon.jit
def _even_and_odd(pairs):
    """Widens each pair of channels to float16, leaving both in the thread that has them."""
    return gl.inline_asm_elementwise(
        """{ .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }""",
        "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2,
    )  # fmt: skip


@gluon.jit
def fetch_packed(latent, rotary, source, wanted):
    """Loads entries into registers, for `store_widened`. Those not wanted become zeros."""
    RANK: gl.constexpr = latent.shape[1]
    ROTARY: gl.constexpr = rotary.shape[1]
    CHANNELS: gl.constexpr = gl.SliceLayout(0, source.type.layout)
    channel = gl.arange(0, ROTARY, CHANNELS)[None, :]
    scale = gl.load((source + (RANK + 2 * ROTARY)).to(gl.pointer_type(gl.float32)), wanted, 0)
    tail = gl.load((source + RANK).to(gl.pointer_type(rotary.dtype)) + channel, wanted, 0)
    # As words, since each loaded byte would otherwise take a register of its own.
    words = source.to(gl.pointer_type(gl.int32))
    WORDS: gl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [4, 1], [1, 0])
    words = gl.convert_layout(words, WORDS) + gl.arange(0, 16, gl.SliceLayout(0, WORDS))[None, :]
    slabs = ()
    for slab in gl.static_range(RANK // 64):
        slabs += (gl.load(words + 16 * slab, gl.convert_layout(wanted, WORDS), 0),)  # type: ignore[assignment]
    return slabs, tail, scale


@gluon.jit
def store_widened(latent, rotary, entries, loaded):
    TILE: gl.constexpr = latent.shape[0]
    RANK: gl.constexpr = latent.shape[1]
    slabs, tail, scale = entries
    scale = gl.convert_layout(scale, slabs[0].type.layout)
    rotary.store(tail)
    for slab in gl.static_range(RANK // 64):
        a, b, c, d = _widen_word(slabs[slab], scale, latent.dtype)
        values = gl.join(gl.join(a, c), gl.join(b, d)).reshape(TILE, 64)
        latent.slice(64 * slab, 64, 1).store(values)
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(loaded)


@gluon.jit
def _widen_word(word, scale, dtype: gl.constexpr):
    """The four e4m3 values in each word, times the scale."""
    if dtype == gl.bfloat16:
        # Hopper converts to bfloat16 slowly. So the bits are moved to where bfloat16 keeps them,
        # two values at a time, and the scale makes up for the exponent's bias.
        factor = (scale * 2.0**120).to(gl.int32, bitcast=True)
        values = gl.inline_asm_elementwise(
            """{ .reg .b32 low, high, factor;
            prmt.b32 factor, $5, 0, 0x3232;
            prmt.b32 low, $4, 0, 0x9180; shl.b32 low, low, 4; and.b32 low, low, 0x87f087f0;
            prmt.b32 high, $4, 0, 0xb3a2; shl.b32 high, high, 4; and.b32 high, high, 0x87f087f0;
            mul.rn.bf16x2 low, low, factor; mov.b32 {$0, $1}, low;
            mul.rn.bf16x2 high, high, factor; mov.b32 {$2, $3}, high; }""",
            "=h,=h,=h,=h,r,r", [word, factor],
            (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16), True, 1,
        )  # fmt: skip
    else:
        values = ()
        for byte in gl.static_range(4):
            values += (from_e4m3((word >> 8 * byte).to(gl.uint8)) * scale.to(dtype),)
    return values
