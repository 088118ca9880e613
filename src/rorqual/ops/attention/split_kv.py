"""Sharing trees' keys evenly among programs, and merging what the programs found.

A tree's tiles cover its context, and then its window. All the trees' tiles are laid end to end,
and each program takes an equal run of them, which it works out from the true lengths. Where a
run meets a tree is a split. Split `tree + program` is unique, and a tree's splits are adjacent.
Trees with no tiles must come first. A token in a bundle also has the splits of its shared prefix.

With FIXED, the same functions follow the rule of `invariant.py` instead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.attention import invariant
from rorqual.ops.batch import NO_PLACE, Trees
from rorqual.ops.runtime.launch import platform

LOWEST = tl.constexpr(-1e30)  # where a running maximum starts: -inf would make NaN
LOG2_E = 1.4426950408889634
_NO_PLACE = tl.constexpr(NO_PLACE)


class KvSplits(NamedTuple):
    outputs: Tensor  # [splits, tokens of a tree, heads, channels], each normalised on its own
    log_masses: Tensor  # float32 [splits, tokens of a tree, heads], in base 2
    spans: Tensor  # [trees, 2]: each tree's first split, and how many it has

    @classmethod
    def empty(
        cls, trees: Trees, programs: int, heads: int, channels: int, like: Tensor
    ) -> "KvSplits":
        count, width = trees.masks.shape
        shape = (programs if platform().invariant else count + programs, width, heads)
        return cls(
            like.new_empty((*shape, channels)),
            like.new_empty(shape, dtype=torch.float32),
            like.new_empty((count, 2), dtype=torch.int32),
        )


class Attended(NamedTuple):
    """What the merging kernels take: the trees' splits, and then any bundles'."""

    outputs: Tensor
    log_masses: Tensor
    spans: Tensor
    places: Tensor | None
    width: int
    shared_outputs: Tensor | None = None
    shared_masses: Tensor | None = None
    shared_spans: Tensor | None = None
    shared_places: Tensor | None = None
    shared_width: int = 0


PER_MERGE = ["places", "width", "shared_places", "shared_width"]


def count_programs(trees: Trees, usual: int) -> int:
    """How many programs share the trees, for each block of queries."""
    return trees.masks.shape[0] * invariant.SPLITS.value if platform().invariant else usual


@triton.jit
def first_split(
    contexts, trees, window, lanes, TILE: tl.constexpr, FIXED: tl.constexpr, programs=None
):
    """As `find_run`. A program goes on to the next tree until `start` passes its run."""
    if FIXED:
        tree, start, run = tl.program_id(1) // invariant.SPLITS, tl.program_id(1), 1
    else:
        tree, start, run = find_run(contexts, trees, window, lanes, TILE, programs)
    return tree, start, run


@triton.jit
def split_bounds(context, seen, window, start, run, TILE: tl.constexpr, FIXED: tl.constexpr):
    """Which tiles of a tree this program takes, and how far `start` moves on.

    `seen` has the bits of all the tree's masks.
    """
    if FIXED:
        first, last, tiles = 0, invariant.split_tiles(invariant.keys_seen(context, seen), TILE), 1
    else:
        tiles = (context + TILE - 1) // TILE + (window + TILE - 1) // TILE
        begin = tl.program_id(1) * run - start
        first, last = tl.maximum(begin, 0), tl.minimum(begin + run, tiles)
    return first, last, tiles


@triton.jit
def split_index(tree, FIXED: tl.constexpr):
    return (tl.program_id(1) if FIXED else tree + tl.program_id(1)).to(tl.int64)


@triton.jit
def find_run(contexts, trees, window, lanes, TILE: tl.constexpr, programs=None):
    """This program's first tree, the tile where that tree starts, and every run's length.

    With `programs`, only the first so many get any work.
    """
    if programs is None:
        programs = tl.num_programs(1)
    total = 0
    for first in range(0, trees, lanes.shape[0]):
        total += tl.sum(_tiles(contexts, first + lanes, trees, window, TILE), 0)
    run = (total + programs - 1) // programs
    begin, tree, start, total = tl.program_id(1) * run, 0, 0, 0
    for first in range(0, trees, lanes.shape[0]):
        tiles = _tiles(contexts, first + lanes, trees, window, TILE)
        passed = (total + tl.cumsum(tiles, 0) <= begin) & (first + lanes < trees)
        tree += tl.sum(passed.to(tl.int32), 0)
        start += tl.sum(tiles * passed.to(tl.int32), 0)
        total += tl.sum(tiles, 0)
    return tree, start, run


@triton.jit
def _tiles(contexts, tree, trees, window, TILE: tl.constexpr):
    tiles = (tl.load(contexts + tree, tree < trees, 0) + TILE - 1) // TILE
    return (tiles + (window + TILE - 1) // TILE) * (tree < trees).to(tl.int32)


@triton.jit
def record_span(
    spans, tree, context, seen, start, tiles, run, TILE: tl.constexpr, FIXED: tl.constexpr
):
    """Every program that meets the tree stores the same."""
    if FIXED:
        first = tree * invariant.SPLITS
        count = invariant.splits_with_keys(invariant.keys_seen(context, seen), TILE)
    else:
        first, count = tree + start // run, (start + tiles - 1) // run - start // run + 1
    tl.store(spans + 2 * tree, first)
    tl.store(spans + 2 * tree + 1, count)


@triton.jit
def tile_keys(tile, lanes, context, seen, TILE: tl.constexpr, FIXED: tl.constexpr):
    """Where a tile's keys are in their row, and which of them some token of the tree sees."""
    if FIXED:
        index = invariant.indexes(invariant.positions(tile, lanes, TILE), context, seen)
    else:
        index = _window_keys(tile, lanes, context, seen, TILE)[0]
    return index, visible_keys(tile, lanes, context, seen, TILE, FIXED)


@triton.jit
def visible_keys(tile, lanes, context, mask, TILE: tl.constexpr, FIXED: tl.constexpr):
    if FIXED:
        visible = invariant.positions(tile, lanes, TILE) < invariant.keys_seen(context, mask)
    else:
        visible = _window_keys(tile, lanes, context, mask, TILE)[1]
    return visible


@triton.jit
def _window_keys(tile, lanes, context, window_mask, TILE: tl.constexpr):
    past = (tile - (context + TILE - 1) // TILE) * TILE
    index = (tile * TILE if past < 0 else context + past) + lanes
    bit = (index - context).to(tl.int64)
    is_ancestor = (window_mask >> (bit & 63) & 1) == 1
    return index, (bit < 0) | ((past >= 0) & (bit < 64) & is_ancestor)


@triton.jit
def first_token_of(firsts, tree, width):
    return (tree * width if firsts is None else tl.load(firsts + tree)).to(tl.int64)


@triton.jit
def find_splits(splits, token, wanted, head, HEADS: tl.constexpr):
    """In one half of `Attended`: each token's first row, the stride to the next, and the count."""
    spans, places, width = splits[2], splits[3], splits[4]
    if places is not None:
        token = tl.load(places + token, wanted, _NO_PLACE)
        wanted = token != _NO_PLACE
    span = spans + 2 * (token // width)
    first, count = tl.load(span, wanted, 0), tl.load(span + 1, wanted, 0)
    return (first * width + token % width) * HEADS + head, width * HEADS, count


@triton.jit
def merge_lanes(
    own, shared, first_token, tokens, head, channel,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, TOKENS: tl.constexpr, LANES: tl.constexpr,
    UNROLL: tl.constexpr,
):  # fmt: skip
    """Deals each token's splits of one head to several lanes, and merges each lane's.

    Gives [lane, channel] and [lane, 1] for `merge_tokens`. A projection can go between the two,
    and leave that fewer channels to sum across threads.
    """
    EACH: tl.constexpr = LANES // TOKENS
    lane = tl.arange(0, LANES)[:, None]
    token = first_token + lane // EACH
    top, mass = tl.full([LANES, 1], LOWEST, tl.float32), tl.zeros([LANES, 1], tl.float32)
    total = tl.zeros([LANES, channel.shape[0]], tl.float32)
    for half in tl.static_range(1 if shared[0] is None else 2):
        outputs, log_masses = (own, shared)[half][0], (own, shared)[half][1]
        first, stride, count = find_splits((own, shared)[half], token, token < tokens, head, HEADS)
        for done in range(0, tl.max(count), UNROLL * EACH):
            found, new_top = (), top
            for step in tl.static_range(UNROLL):
                split = done + step * EACH + lane % EACH
                row = first + split * stride
                entry = outputs + row.to(tl.int64) * CHANNELS + channel[None, :]
                output = tl.load(entry, (split < count) & (channel[None, :] < CHANNELS), 0)
                log_mass = tl.load(log_masses + row, split < count, -float("inf"))
                found += ((output, log_mass),)  # type: ignore[assignment]
                new_top = tl.maximum(new_top, log_mass)
            decay = tl.exp2(top - new_top)
            top, mass, total = new_top, mass * decay, total * decay
            for step in tl.static_range(UNROLL):
                weight = tl.exp2(found[step][1] - top)
                mass, total = mass + weight, total + weight * found[step][0].to(tl.float32)
    return total * (1 / tl.where(mass == 0, 1.0, mass)), top + tl.log2(mass)


@triton.jit
def merge_tokens(x, log_mass, TOKENS: tl.constexpr):
    """From [lane, channel] to [token, channel]."""
    EACH: tl.constexpr = x.shape[0] // TOKENS
    if EACH > 1:
        log_mass = log_mass.reshape(TOKENS, EACH, 1)
        weight = tl.exp2(log_mass - tl.maximum(tl.max(log_mass, 1, keep_dims=True), LOWEST))
        mass = tl.sum(weight, 1)
        x = tl.sum(x.reshape(TOKENS, EACH, x.shape[1]) * weight, 1) / tl.where(mass == 0, 1.0, mass)
    return x
