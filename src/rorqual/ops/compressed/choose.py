"""The indexer's kernels: its queries, their scores in a bounded workspace, and the best of those.

A token with candidates scores only those, so its row of scores is a list of their blocks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from rorqual.config import v4
from rorqual.ops.attention.paging import slots_of
from rorqual.ops.batch import Places
from rorqual.ops.compressed.entry_access import angles_at, load_entries, rounded, scale_of, turn
from rorqual.ops.compressed.types import Chosen, Entries, Indexer
from rorqual.ops.matmul.widen import widened, widens_in_pairs
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.runtime.shapes import padded
from rorqual.ops.sparse.encode import hadamard
from rorqual.ops.sparse.kernel import WORKSPACE_FLOATS
from rorqual.ops.sparse.scores import SCORE_BOUND
from rorqual.ops.sparse.threshold import ABSENT
from rorqual.ops.sparse.topk import list_best, row_size, warps_for

CANDIDATE_BLOCK = tl.constexpr(v4.CANDIDATE_BLOCK)
_HEADS_AT_ONCE, _KEYS_AT_ONCE = tl.constexpr(8), tl.constexpr(64)
_COLUMNS = 128  # tokens times heads in one dot, where a chunk's tokens share its keys


def choose_entries(
    q: Tensor,
    head_weights: Tensor,
    indexer: Indexer,
    keys: Entries,
    places: Places,
    candidates: Chosen | None,
) -> tuple[Chosen, Chosen | None]:
    tokens, split = len(q), places.tree_tokens
    queries = _encode_queries(q, indexer, keys, places)
    best = _empty(places, indexer.topk)
    blocks = _empty(places, indexer.candidate_blocks) if indexer.candidate_blocks else None
    fewest = min(indexer.topk, indexer.candidate_blocks * v4.CANDIDATE_BLOCK or indexer.topk)

    listed = candidates.indexes.shape[1] * v4.CANDIDATE_BLOCK if candidates else 0

    def choose(
        start: int,
        stop: int,
        reach: int,
        among: Chosen | None,
        together: int,
        scores: Tensor | None,
    ) -> None:
        most = listed if among else reach
        size = _room(most, blocks is not None)
        if scores is None:
            scores = head_weights.new_empty(min(stop * size, max(WORKSPACE_FLOATS, size)))
        at_once = len(scores) // size
        for first in range(start, stop, at_once):
            part = range(first, min(first + at_once, stop))
            rows = scores[: len(part) * size].view(-1, size)
            _score(queries, head_weights, keys, places, among, part, together, fewest, rows)
            if blocks:
                _rank(rows, row_size(most), keys, places, None, part, blocks)
            _rank(rows, 0, keys, places, among, part, best)

    if split:  # only the device knows these lengths, so each token has room for the longest
        choose(
            0,
            split,
            places.page_table.shape[1] * places.page_size // keys.ratio,
            candidates,
            1,
            None,
        )
    if split < tokens:  # even a short chunk takes the whole workspace, as the warm-up's did
        reach = places.chunks_end // keys.ratio
        among = candidates if reach > listed else None  # until then, every block is a candidate
        shares = not (among or platform().invariant) and q.element_size() == 2
        together = max(_COLUMNS // queries.shape[1], 1) if shares else 1
        workspace = head_weights.new_empty(max(WORKSPACE_FLOATS, _room(reach, True)))
        choose(split, tokens, reach, among, together, workspace)
    return best, blocks


def _room(keys: int, with_blocks: bool) -> int:
    """A token's scores, and after them the maxima of their blocks."""
    return row_size(keys) + with_blocks * row_size(cdiv(keys, v4.CANDIDATE_BLOCK))


def _empty(places: Places, most: int) -> Chosen:
    return Chosen(places.rows.new_empty(len(places.rows), most), torch.empty_like(places.rows))


def _encode_queries(q: Tensor, indexer: Indexer, keys: Entries, places: Places) -> Tensor:
    """Rounded as the keys are, which bfloat16 holds exactly. Heads are padded with zeros."""
    encoding, heads = indexer.queries, padded(indexer.heads)
    queries = q.new_empty(len(q), heads, encoding.channels)
    bits, block, _, e4m3_scales = encoding.rounding
    launch(
        _encode_index_queries, (len(q), heads // _HEADS_AT_ONCE.value),
        q, q.stride(0), places.positions, encoding.rope, queries,
        indexer.heads, encoding.channels, encoding.rope.shape[1], encoding.hadamard,
        keys.plane.dtype == torch.uint8, bits, block, e4m3_scales, num_warps=2,
    )  # fmt: skip
    return queries


def _score(
    queries: Tensor,
    head_weights: Tensor,
    keys: Entries,
    places: Places,
    candidates: Chosen | None,
    tokens: range,
    together: int,
    fewest: int,
    out: Tensor,
) -> None:
    """A token that sees at most `fewest` keys needs no scores."""
    plane, encoding, ratio = keys
    groups = cdiv(len(tokens), together)
    launch(
        _score_entries, (groups, cdiv(4 * platform().processors, groups)),
        queries, head_weights, head_weights.stride(0), plane, *_lists(candidates),
        places.rows, places.positions, places.earlier, places.page_table,
        places.page_table.stride(0), tokens.start, tokens.stop, out, out.stride(0),
        head_weights.shape[1], fewest, together, places.page_size // ratio, ratio,
        plane.shape[1], encoding.channels, *encoding.rounding, widens_in_pairs(queries.dtype),
        num_stages=2,
    )  # fmt: skip


def _rank(
    scores: Tensor,
    maxima_from: int,
    keys: Entries,
    places: Places,
    candidates: Chosen | None,
    tokens: range,
    out: Chosen,
) -> None:
    """With `maxima_from`, where a row of `scores` has room for them, it ranks blocks."""
    most = out.indexes.shape[1]
    launch(
        _rank_entries, (len(tokens),),
        scores, scores.stride(0), maxima_from or None, *_lists(candidates), places.positions,
        tokens.start, *out, keys.ratio, most, num_warps=warps_for(most), num_stages=1,
    )  # fmt: skip


def _lists(candidates: Chosen | None) -> tuple[Tensor | None, Tensor | None, int]:
    return (*candidates, candidates.indexes.stride(0)) if candidates else (None, None, 0)


@triton.jit
def _encode_index_queries(
    q, stride, positions, rope, queries,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, HADAMARD: tl.constexpr,
    ROUNDS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, E4M3: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)[:, None]
    column = head * DIM + tl.arange(0, DIM)[None, :]
    x = tl.load(q + token * stride + column, head < HEADS, 0.0).to(tl.float32)
    x = turn(
        x, angles_at(rope, tl.load(positions + token), tl.arange(0, DIM // 2)[None, :], DIM, ROTARY)
    )
    if HADAMARD:
        x = hadamard(x)
    if ROUNDS:
        codes, scales = rounded(x, BITS, BLOCK, E4M3)
        x = widened(codes, scale_of(scales, E4M3), BITS, tl.float32, False)
    tl.store(queries + token * padded(HEADS) * DIM + column, x)


@triton.jit
def _listed(positions, counts, token, wanted, RATIO: tl.constexpr):
    """The length of a token's row of scores. Its newest block is always its last candidate."""
    length = (tl.load(positions + token, wanted, -1) + 1) // RATIO
    if counts is not None:
        passed_over = tl.cdiv(length, CANDIDATE_BLOCK) - tl.load(counts + token, wanted, 0)
        length -= passed_over * CANDIDATE_BLOCK
    return length


@triton.jit
def _entry_of(index, wanted, candidates, token, stride):
    """From a place in a token's row of scores."""
    if candidates is not None:
        block = tl.load(candidates + token * stride + index // CANDIDATE_BLOCK, wanted, 0)
        index = block * CANDIDATE_BLOCK + index % CANDIDATE_BLOCK
    return index


@triton.jit(do_not_specialize=["table_stride", "start", "stop"])
def _score_entries(
    queries, head_weights, weights_stride, plane, candidates, counts, candidates_stride,
    rows, positions, earlier, page_table, table_stride, start, stop, out, out_stride,
    HEADS: tl.constexpr, FEWEST: tl.constexpr, TOKENS: tl.constexpr, PAGE: tl.constexpr,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr,
    BITS: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr, E4M3: tl.constexpr,
    PAIRS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The programs of a few adjacent tokens take turns at the keys, for each run among them."""
    wait_for_inputs(PDL)
    first = start + tl.program_id(0).to(tl.int64) * TOKENS
    column = tl.arange(0, TOKENS * padded(HEADS))
    owner, head = first + column // padded(HEADS), column % padded(HEADS)
    source = queries + (first * padded(HEADS) + column)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    query = tl.load(source, (owner < stop)[:, None], 0.0).T
    weight = head_weights + owner * weights_stride + head
    weight = tl.load(weight, (owner < stop) & (head < HEADS), 0.0) * (HEADS * DIM) ** -0.5
    token = first + tl.arange(0, TOKENS)
    lengths = _listed(positions, counts, token, token < stop, RATIO)
    leaders = tl.maximum(token - tl.load(earlier + token, token < stop, 0), first)
    targets = out + (token - start)[None, :] * out_stride
    for leader in range(first, tl.minimum(first + TOKENS, stop)):
        ours = tl.where((leaders == leader) & (lengths > FEWEST), lengths, 0)
        length, step = tl.max(ours), tl.num_programs(1) * _KEYS_AT_ONCE
        pages = page_table + tl.load(rows + leader).to(tl.int64) * table_stride
        for done in range(tl.program_id(1) * _KEYS_AT_ONCE, length, step):
            index = done + tl.arange(0, _KEYS_AT_ONCE)[:, None]
            entry = _entry_of(index, index < length, candidates, leader, candidates_stride)
            key = plane + slots_of(pages, entry, index < length, PAGE) * WIDTH
            key = load_entries(
                key, index < length, query.dtype, PAIRS, DIM, BITS, BLOCK, TAIL, E4M3
            )
            products = tl.dot(key, query, input_precision="ieee")
            products = tl.maximum(products, 0.0) * weight[None, :]
            total = tl.sum(products.reshape(_KEYS_AT_ONCE, TOKENS, padded(HEADS)), 2)
            total = tl.where(total > -SCORE_BOUND, total, -SCORE_BOUND)  # NaN too
            tl.store(targets + index, tl.minimum(total, SCORE_BOUND), index < ours[None, :])


@triton.jit(do_not_specialize=["start"])
def _rank_entries(
    scores, stride, maxima_from, candidates, counts, candidates_stride, positions, start,
    indexes, out_counts, RATIO: tl.constexpr, MOST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    token, lane = start + tl.program_id(0).to(tl.int64), tl.arange(0, padded(MOST))
    scores += tl.program_id(0).to(tl.int64) * stride
    chosen, length = indexes + token * MOST, _listed(positions, counts, token, True, RATIO)
    if maxima_from is not None:
        entries, length = length, tl.cdiv(length, CANDIDATE_BLOCK)
        for done in range(0, tl.where(length > MOST, length, 0), padded(MOST)):
            block = done + lane
            index = block[:, None] * CANDIDATE_BLOCK + tl.arange(0, CANDIDATE_BLOCK)[None, :]
            maxima = tl.max(tl.load(scores + index, index < entries, ABSENT), 1)
            maxima = tl.where(block == length - 1, 2 * SCORE_BOUND, maxima)
            tl.store(scores + maxima_from + block, maxima, block < length)
        scores += maxima_from
    best, count = lane, length
    if length > MOST:
        count = list_best(scores, length, 0, tl.zeros((), tl.int64), chosen, MOST)
        best = tl.load(chosen + lane, lane < count, 0)
    best = _entry_of(best, lane < count, candidates, token, candidates_stride)
    tl.debug_barrier()
    tl.store(chosen + lane, best, lane < MOST)
    tl.store(out_counts + token, count)
