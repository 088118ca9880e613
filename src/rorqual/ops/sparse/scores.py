"""Index scores: every key of a row, for a few of its tokens at a time."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from rorqual.ops.attention.entry_access import from_e4m3
from rorqual.ops.attention.paging import slots_of
from rorqual.ops.attention.split_kv import find_run
from rorqual.ops.batch import ForwardBatch
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.sparse import types
from rorqual.ops.sparse.encode import Queries

SCORE_BOUND = tl.constexpr(types.SCORE_BOUND)
MOST_TOKENS = 64  # in a group
LONGEST_TILE = 256  # a row of scores is written in whole tiles
PER_STEP = [
    "table_stride", "rows", "contexts", "window", "width", "firsts", "groups", "first_token"
]  # fmt: skip


class Tiles(NamedTuple):
    keys: int
    tokens: int  # in one dot
    dots: int  # with each tile of keys
    warps: int
    stages: int
    programs: int  # for each processor


class Readers(NamedTuple):
    """Groups of tokens that each score the first `context + window` keys of one row."""

    rows: Tensor
    context: Tensor
    window: int
    width: int  # the tokens in a group, or the most if `firsts` is given
    firsts: Tensor | None  # each group's first token, and where the last group ends


def choose_tiles(width: int, heads: int, element_size: int) -> Tiles:
    """For groups of `width` tokens, with `heads` already padded."""
    width = next_power_of_2(width)
    if element_size > 1 or not _multiplies_e4m3():
        return Tiles(64, 1, min(width, 2), 4, 2, 2)
    # With one token in a dot, its heads are summed in the same order whatever the step.
    tokens = 1 if platform().invariant else min(width, max(1, 128 // heads))
    return Tiles(64, tokens, min(width // tokens, 2), 4, 3, 4)


def chunk_width(queries: Queries) -> int:
    """How many of a chunk's tokens make a group."""
    tiles = choose_tiles(MOST_TOKENS, queries.values.shape[1], queries.values.element_size())
    return tiles.tokens * tiles.dots


def score(
    queries: Queries,
    cache: LayerCache,
    batch: ForwardBatch,
    readers: Readers,
    topk: int,
    first: int,
    out: Tensor,
) -> None:
    """Row i of `out` is for token `first + i`. Groups with at most `topk` keys are skipped.

    No mask applies here, so the score of a key that its token may not see can be anything.
    """
    values, keys = queries.values, cache["index_key"]
    _, heads, dim = values.shape
    tiles = choose_tiles(readers.width, heads, keys.element_size())
    if keys.dtype == torch.uint8 and _multiplies_e4m3():
        values, keys = values.view(torch.float8_e4m3fn), keys.view(torch.float8_e4m3fn)
    blocks = cdiv(readers.width, tiles.tokens * tiles.dots)
    launch(
        _score_index, (blocks, cdiv(tiles.programs * platform().processors, blocks)),
        values, queries.weights, keys, cache["index_scale"],
        batch.page_table, batch.page_table.stride(0), *readers, len(readers.rows), first,
        out, out.stride(0),
        HEADS=heads, DIM=dim, TOPK=topk, PAGE=batch.page_size,
        TILE=tiles.keys, TOKENS=tiles.tokens, DOTS=tiles.dots,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _multiplies_e4m3() -> bool:
    return platform().multiplies_fp8 and platform().fp8_dtype == torch.float8_e4m3fn


@triton.jit(do_not_specialize=PER_STEP)
def _score_index(
    queries, weights, keys, scales, page_table, table_stride,
    rows, contexts, window, width, firsts, groups, first_token, out, out_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, TOPK: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, TOKENS: tl.constexpr, DOTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Programs share the groups' tiles of keys evenly, as those of attention do."""
    wait_for_inputs(PDL)
    group, start, run = find_run(contexts, groups, window, tl.arange(0, 256), TILE)
    begin = tl.program_id(1) * run
    channel, column = tl.arange(0, DIM)[None, :], tl.arange(0, TOKENS * HEADS)
    while (group < groups) & (start < begin + run):
        context = tl.load(contexts + group)
        length = context + window
        if length > TOPK:
            first, stop = tokens_of(group, width, firsts, first_token)
            first += tl.program_id(0) * TOKENS * DOTS
            pages = page_table + tl.load(rows + group).to(tl.int64) * table_stride
            held = ()
            for dot in tl.static_range(DOTS):
                row = (first + dot * TOKENS).to(tl.int64) * HEADS + column
                inside = first + dot * TOKENS + column // HEADS < stop
                query = tl.load(queries + row[:, None] * DIM + channel, inside[:, None], 0.0)
                weight = tl.load(weights + row, inside, 0.0)
                held += ((_widened(query).T, weight[None, :]),)  # type: ignore[assignment]

            last = min(begin + run - start, tl.cdiv(length, TILE))
            for tile in range(max(begin - start, 0), last):
                index = tile * TILE + tl.arange(0, TILE)
                slot = slots_of(pages, index, index < length, PAGE)  # past the end, the null page
                key = _widened(tl.load(keys + slot[:, None] * DIM + channel))
                scale = tl.load(scales + slot)[:, None]
                for dot in tl.static_range(DOTS):
                    products = tl.dot(key, held[dot][0], input_precision="ieee")
                    products = tl.maximum(products, 0.0) * held[dot][1]
                    total = tl.sum(products.reshape(TILE, TOKENS, HEADS), 2) * scale
                    token = first + dot * TOKENS + tl.arange(0, TOKENS)[None, :]
                    target = out + (token - first_token).to(tl.int64) * out_stride + index[:, None]
                    tl.store(target, bounded(total), token < stop)
        group, start = group + 1, start + tl.cdiv(context, TILE) + tl.cdiv(window, TILE)


@triton.jit
def tokens_of(group, width, firsts, first_token):
    """A group's first token, and where its tokens end."""
    if firsts is None:
        first = first_token + group * width
        stop = first + width
    else:
        first, stop = tl.load(firsts + group), tl.load(firsts + group + 1)
    return first, stop


@triton.jit
def bounded(total):
    return tl.minimum(tl.where(total > -SCORE_BOUND, total, -SCORE_BOUND), SCORE_BOUND)  # NaN too


@triton.jit
def _widened(x):
    if x.dtype == tl.uint8:
        x = from_e4m3(x)
    return x
