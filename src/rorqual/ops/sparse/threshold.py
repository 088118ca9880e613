"""The best k of the values that one program holds, by searching for the value that k of them reach.

Values come in groups of FAN adjacent ones, as [groups, 4, 2], so that one thread holds each group.
"""

import triton
import triton.language as tl

from rorqual.ops.sparse import types

FAN = tl.constexpr(8)
ABSENT = tl.constexpr(-float("inf"))  # below every score
_BEYOND = tl.constexpr(4 * types.SCORE_BOUND)


@triton.jit
def load_groups(nodes, group, wanted):
    halves = nodes + group[:, None] * FAN + tl.arange(0, 4)[None, :]
    first = tl.load(halves, wanted[:, None], ABSENT)
    return tl.join(first, tl.load(halves + 4, wanted[:, None], ABSENT))


@triton.jit
def maxima(values):
    return tl.max(tl.max(values, 2), 1)


@triton.jit
def extent(values):
    """The ordinal of the least value that is present, and the first ordinal above them all."""
    least = tl.min(tl.min(tl.min(tl.where(values > ABSENT, values, _BEYOND), 2), 1))
    return _ordinal(least), _ordinal(tl.max(maxima(values)) + 0.0) + 1  # -0 equals 0


@triton.jit
def keep_best(values, group, groups, low, high, chosen, TOPK: tl.constexpr):
    """Lists the best in `chosen`, in order. Gives their count, and a `low` for their children.

    At least TOPK values reach the ordinal `low` (or all that are present do), and none reaches
    `high`. Of equal values, the earlier win.
    """
    low, at_low, high, at_high = close_in(values, groups * FAN, low, high, TOPK, TOPK)
    kept = marks(values, low)
    if at_low > TOPK:
        above = marks(values, high)
        tied, kept = kept - above, above
        room = TOPK - at_high - _before(tied)
        for child in range(FAN):
            is_tied = tied >> child & 1
            kept += tl.where(room > 0, is_tied * (256 + (1 << child)), 0)
            room -= is_tied
    tl.debug_barrier()  # `group` may have come from `chosen`
    list_marked(kept, group, chosen)
    tl.debug_barrier()
    lowest = _ordinal(tl.full((), -_BEYOND, tl.float32))
    return tl.minimum(at_low, TOPK), tl.where(at_low < TOPK, lowest, low)


@triton.jit
def list_marked(kept, group, target):
    place = _before(kept).to(tl.uint32)
    for child in tl.static_range(FAN):
        is_kept = kept & (1 << child) != 0
        tl.store(target + place, group * FAN + child, is_kept)
        place = tl.where(is_kept, place + 1, place)


@triton.jit
def close_in(values, total, low, high, fewest, most):
    """Until `fewest` to `most` values reach `low`, or only equal ones lie between it and `high`.

    The log-odds of reaching a value are nearly linear in it, so false position usually takes six
    steps, with Anderson and Björck's damping. Halving the floats that are left cannot fail.
    """
    at_low, at_high = _count(values, low), 0
    over, under = _miss(at_low, total, fewest), _miss(at_high, total, fewest)
    step, moved = 0, -1
    while (at_low > most) & (low + 1 < high):
        guess = _ordinal(_float(low) + over / (over + under) * (_float(high) - _float(low)))
        guess = tl.where((step < 10) | (step % 2 == 1), guess, (low >> 1) + (high >> 1))
        guess = tl.minimum(tl.maximum(guess, low + 1), high - 1)
        reached = _count(values, guess)
        enough, miss = reached >= fewest, _miss(reached, total, fewest)
        damping = tl.maximum(1 - miss / tl.where(enough, over, under), 0.25)
        damping = tl.where(moved == enough.to(tl.int32), damping, 1.0)
        low, at_low = tl.where(enough, guess, low), tl.where(enough, reached, at_low)
        high, at_high = tl.where(enough, high, guess), tl.where(enough, at_high, reached)
        over = tl.where(enough, miss, over * damping)
        under = tl.where(enough, under * damping, miss)
        step, moved = step + 1, enough.to(tl.int32)
    return low, at_low, high, at_high


@triton.jit
def _miss(count, total, wanted):
    """How far `count` is from `wanted`, in log-odds."""
    ratio = (count + 0.5) * (total - wanted + 0.5) / ((total - count + 0.5) * (wanted + 0.5))
    return tl.abs(tl.log2(ratio))


@triton.jit
def _count(values, ordinal):
    """Of those that reach it. Adding up sign bits takes half the instructions of comparing."""
    least = _float(tl.where(ordinal == 0, -1, ordinal))  # since -0 less 0 is negative
    below = (values - least).to(tl.uint32, bitcast=True) >> 31
    return values.numel - tl.sum(tl.sum(tl.sum(below, 2), 1)).to(tl.int32)


@triton.jit
def marks(values, ordinal):
    """For each group, a bit for each value that reaches it, and from bit 8 on their count."""
    child = tl.arange(0, 4)[None, :, None] + 4 * tl.arange(0, 2)[None, None, :]
    return tl.sum(tl.sum(tl.where(values >= _float(ordinal), 256 + (1 << child), 0), 2), 1)


@triton.jit
def _before(marked):
    """How many values the earlier groups have marked."""
    return tl.cumsum(marked >> 8, 0) - (marked >> 8)


@triton.jit
def _ordinal(value):
    """An int32 that orders floats as they are ordered, with adjacent floats one apart."""
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _float(ordinal):
    return (ordinal ^ (ordinal >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
