"""What `hopper_mla_decode` does with 16 rows of queries and an FP8 cache, in Gluon.

Widening is slow, so entries stay in FP8 in shared memory, and scores are taken from them as they
are. Values must be transposed, which the hardware does only for 16 bits. So each pair of channels
passes for one float16, and is widened in registers, the even channel apart from the odd.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
    warpgroup_mma_wait,
)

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
