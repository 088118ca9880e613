"""A short cut to the top-k of a long row, for the programs that share it.

Each works out the same threshold from a sample of the row, and lists the scores in its own part
that reach it. If between k and 2k do, the best k are among them, and one small search finds them.
Otherwise the short cut gives up, so the sample never decides the result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.runtime.shapes import log2, padded
from rorqual.ops.sparse.threshold import (
    ABSENT,
    FAN,
    close_in,
    extent,
    keep_best,
    list_marked,
    load_groups,
    marks,
    maxima,
)

MOST_SHARERS = tl.constexpr(64)


class Lists(NamedTuple):
    """Each has a row for each program."""

    counts: Tensor  # may be more than the list has room for
    positions: Tensor
    scores: Tensor  # filled up with ABSENT to a whole group

    @classmethod
    def empty(cls, programs: int, topk: int, like: Tensor) -> "Lists":
        scores = like.new_empty(programs, FAN.value * _groups(topk))
        positions = torch.empty_like(scores, dtype=torch.int32)
        return cls(positions.new_empty(programs), positions, scores)


@triton.constexpr_function
def _groups(topk: int) -> int:
    """How many a list has room for."""
    return padded(topk // 4)


@triton.jit
def list_share(scores, context, groups, sharers, lists, TOPK: tl.constexpr):
    """Also writes this program's share of the first level, in case the short cut fails."""
    GROUPS: tl.constexpr = _groups(TOPK)
    counts, positions, listed = lists
    own = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    positions, listed = positions + own * GROUPS * FAN, listed + own * GROUPS * FAN
    least = _estimate(scores, context, TOPK)
    nodes = tl.cdiv(groups, FAN) * FAN
    share = tl.cdiv(nodes, sharers * GROUPS) * GROUPS
    first, count = tl.program_id(1) * share, 0
    for done in range(first, tl.minimum(first + share, nodes), GROUPS):
        group = done + tl.arange(0, GROUPS)
        values = load_groups(scores, group, group < groups)
        tl.store(scores + groups * FAN + group, maxima(values), group < nodes)
        kept = marks(values, least)
        before, count = count, count + tl.sum(kept >> 8)
        if count <= GROUPS * FAN:
            list_marked(kept, group, positions + before)
    tl.store(counts + own, count)
    tl.debug_barrier()
    for done in range(0, tl.where(count <= GROUPS * FAN, count, 0), GROUPS):
        place = done + tl.arange(0, GROUPS)
        position = tl.load(positions + place, place < count, 0)
        tl.store(listed + place, tl.load(scores + position, place < count, ABSENT))
    tl.debug_barrier()


@triton.jit
def best_listed(sharers, lists, chosen, TOPK: tl.constexpr):
    """Writes the best TOPK positions to `chosen`, in order, if it can. Says whether it did."""
    GROUPS: tl.constexpr = _groups(TOPK)
    counts, positions, listed = lists
    first, sharer = tl.program_id(0) * tl.num_programs(1), tl.arange(0, MOST_SHARERS)
    count = tl.load(counts + first + sharer, sharer < sharers, 0)
    sizes = tl.cdiv(count, FAN)
    groups = tl.sum(sizes)
    succeeds = (tl.sum(count) >= TOPK) & (groups <= GROUPS)
    if succeeds:
        starts, nth = tl.cumsum(sizes, 0) - sizes, tl.arange(0, GROUPS)
        owner = tl.zeros_like(nth)  # the last list to start at or before each group
        for step in tl.static_range(1, log2(MOST_SHARERS) + 1):
            later = owner + (MOST_SHARERS >> step)
            owner = tl.where(tl.gather(starts, later, 0) <= nth, later, owner)
        group = (first + owner) * GROUPS + nth - tl.gather(starts, owner, 0)
        values = load_groups(listed, group, nth < groups)
        low, high = extent(values)
        keep_best(values, group, groups, low, high, chosen, TOPK)
        lane = tl.arange(0, padded(TOPK))
        best = tl.load(positions + tl.load(chosen + lane, lane < TOPK, 0), lane < TOPK)
        tl.debug_barrier()
        tl.store(chosen + lane, best, lane < TOPK)
        tl.debug_barrier()
    return succeeds


@triton.jit
def _estimate(scores, context, TOPK: tl.constexpr):
    """The ordinal that about 1.4 TOPK of the row's scores reach."""
    SAMPLES: tl.constexpr = _groups(TOPK) * FAN
    nth = tl.arange(0, SAMPLES)
    sample = tl.load(scores + nth * (context // SAMPLES) + nth * (context % SAMPLES) // SAMPLES)
    sample = sample[:, None, None]
    low, high = extent(sample)
    fewest = TOPK * 4 // 3 * SAMPLES // context + 1
    return close_in(sample, SAMPLES, low, high, fewest, fewest + fewest // 8)[0]
