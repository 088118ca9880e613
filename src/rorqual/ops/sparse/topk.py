"""An exact top-k of each token's scores, with no sort.

Scores are ranked by value, and then by position. A program holds FAN * k of them at once, and finds
the best k as `threshold.py` says. A longer row is first summed up in levels, each with the maximum
of every FAN adjacent nodes of the level below. The best k nodes of a level must all lie under the
best k of the level above, so going down from the top, no step has more than FAN * k nodes to
consider. The levels are kept in the row of scores, after its end.

Where tokens are few, several programs share a long row. They write its first level and try the
short cut of `shortlist.py`, and the last of them to finish does the rest.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from rorqual.ops.attention.paging import slots_of
from rorqual.ops.batch import ForwardBatch, Trees
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.runtime.shapes import padded
from rorqual.ops.sparse.scores import LONGEST_TILE
from rorqual.ops.sparse.shortlist import MOST_SHARERS, Lists, best_listed, list_share
from rorqual.ops.sparse.threshold import ABSENT, FAN, extent, keep_best, load_groups, maxima
from rorqual.ops.sparse.types import Selection

_MOST_PROGRAMS = 256  # that share rows


def row_size(keys: int) -> int:
    """The floats that a token needs for its scores and their levels."""
    return (cdiv(keys + keys // (FAN.value - 1), LONGEST_TILE) + 1) * LONGEST_TILE


def choose(scores: Tensor, batch: ForwardBatch, trees: Trees, first: int, out: Selection) -> None:
    """Row i of `scores` is for the trees' token i, and the batch's `first + i`. It is spoiled."""
    tokens, topk = trees.masks.numel(), out.slots.shape[1]
    sharers = min(_MOST_PROGRAMS // tokens, scores.shape[1] // (2 * topk), MOST_SHARERS.value)
    lists = Lists.empty(_MOST_PROGRAMS, topk, scores)
    visible, words = out.slots, 0
    if out.visible is not None and first >= batch.tree_tokens:
        visible, words = out.visible, out.visible.stride(0)
    registers = {"maxnreg": 128} if platform().name == "sm90" else {}  # for two on a processor
    launch(
        _choose_top_k, (tokens, max(sharers, 1)),
        scores, scores.stride(0), batch.page_table, batch.page_table.stride(0),
        trees.rows, trees.context, trees.masks, trees.masks.shape[1], trees.window, first,
        _arrivals(scores.device), *lists,
        out.slots, out.trees.rows, out.trees.context, out.trees.masks, visible, words,
        TOPK=topk, PAGE=batch.page_size, num_warps=warps_for(topk), num_stages=1, **registers,
    )  # fmt: skip


def warps_for(topk: int) -> int:
    return max(1, padded(topk) // 256)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """How many of each token's programs have finished. A launch leaves these at zero."""
    return torch.zeros(_MOST_PROGRAMS, dtype=torch.int32, device=device)


@triton.jit(
    do_not_specialize=[
        "table_stride", "rows", "contexts", "masks", "width", "window", "first", "words"
    ]
)  # fmt: skip
def _choose_top_k(
    scores, stride, page_table, table_stride, rows, contexts, masks, width, window, first,
    arrivals, counts, positions, listed, slots, out_rows, out_contexts, out_masks, visible, words,
    TOPK: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The token's row of `slots` lists nodes, then positions, and at last their slots."""
    own, lane = tl.program_id(0), tl.arange(0, padded(TOPK))
    token = first + own
    scores += own.to(tl.int64) * stride
    chosen = slots + token.to(tl.int64) * TOPK
    context, mask = tl.load(contexts + own // width), tl.load(masks + own)
    pages = page_table + tl.load(rows + own // width).to(tl.int64) * table_stride
    groups, lists = tl.cdiv(context + window, FAN), (counts, positions, listed)
    sharers = tl.minimum(tl.num_programs(1), tl.cdiv(groups, padded(TOPK // 4)))
    sharers = tl.where(groups > TOPK, sharers, 1)
    if tl.program_id(1) >= sharers:
        return
    wait_for_inputs(PDL)
    count, is_done = TOPK, False
    if context + window <= TOPK:
        seen = _sees(lane, context, mask)
        tl.store(chosen + tl.cumsum(seen.to(tl.int32), 0) - 1, lane, seen)
        count, is_done = tl.sum(seen.to(tl.int32)), True
        tl.debug_barrier()
    else:
        _hide_unseen(scores, context, groups, mask)
    if sharers > 1:
        list_share(scores, context, groups, sharers, lists, TOPK)
        if tl.atomic_add(arrivals + own, 1, sem="acq_rel") < sharers - 1:
            return
        tl.store(arrivals + own, 0)
        is_done = best_listed(sharers, lists, chosen, TOPK)
    if not is_done:
        count = _descend(scores, groups, sharers > 1, chosen, TOPK)
    position = tl.load(chosen + lane, lane < count, 0)
    found = slots_of(pages, position, lane < count, PAGE)
    if words > 0:
        _set_bits(visible + token * words, position, lane < count, context + window)
    tl.debug_barrier()
    tl.store(chosen + lane, found, lane < TOPK)
    tl.store(out_rows + token, token)
    tl.store(out_contexts + token, count - 1)
    tl.store(out_masks + token, 1)


@triton.jit
def list_best(scores, context, window, mask, chosen, TOPK: tl.constexpr):
    """Writes the best positions to `chosen`, in order, and returns how many there are."""
    groups = tl.cdiv(context + window, FAN)
    _hide_unseen(scores, context, groups, mask)
    return _descend(scores, groups, False, chosen, TOPK)


@triton.jit
def _set_bits(row, position, wanted, length):
    for done in range(0, tl.cdiv(length, 32), 1024):
        word = done + tl.arange(0, 1024)
        tl.store(row + word, 0, word * 32 < length)
    tl.debug_barrier()
    tl.atomic_or(row + position // 32, 1 << position % 32, wanted, sem="relaxed", scope="cta")


@triton.jit
def _sees(index, context, mask):
    bit = (index - context).to(tl.int64)
    return (bit < 0) | ((bit < 64) & ((mask >> (bit & 63) & 1) == 1))


@triton.jit
def _hide_unseen(scores, context, groups, mask):
    """Levels are measured in groups of FAN nodes, and their last group is filled up with ABSENT."""
    tail = context + tl.arange(0, 128)
    tl.store(scores + tail, ABSENT, ~_sees(tail, context, mask) & (tail < groups * FAN))
    tl.debug_barrier()


@triton.jit
def _sum_up(level, groups, TILE: tl.constexpr):
    """Writes the next level, which follows this one."""
    nodes = tl.cdiv(groups, FAN) * FAN
    for done in range(0, nodes, TILE):
        group = done + tl.arange(0, TILE)
        best = maxima(load_groups(level, group, group < groups))
        tl.store(level + groups * FAN + group, best, group < nodes)
    tl.debug_barrier()


@triton.jit
def _descend(scores, lowest, has_first_level, chosen, TOPK: tl.constexpr):
    """`lowest` counts the groups of scores."""
    top, start, groups = 0, 0, lowest
    while groups > TOPK:
        if top > 0 or not has_first_level:
            _sum_up(scores + start * FAN, groups, padded(TOPK))
        top, start, groups = top + 1, start + groups, tl.cdiv(groups, FAN)

    count, low, high, level = groups, 0, 0, top
    if groups <= padded(TOPK // 4):  # a quarter of the work
        group = tl.arange(0, padded(TOPK // 4))
        few = load_groups(scores + start * FAN, group, group < groups)
        low, high = extent(few)
        count, low = keep_best(few, group, groups, low, high, chosen, TOPK)
        level -= 1
    while tl.condition(level >= 0, disable_licm=True):
        start, groups = 0, lowest
        for _ in range(level):
            start, groups = start + groups, tl.cdiv(groups, FAN)
        lane = tl.arange(0, padded(TOPK))
        parent = tl.load(chosen + lane, (level < top) & (lane < count), lane)
        values = load_groups(scores + start * FAN, parent, lane < count)
        if level == top:
            low, high = extent(values)
        count, low = keep_best(values, parent, count, low, high, chosen, TOPK)
        level -= 1
    return count
