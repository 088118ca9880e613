"""Sharing trees' keys evenly among programs, and merging what the programs found.

A tree's tiles cover its context, and then its window. All the trees' tiles are laid end to end,
and each program takes an equal run of them, which it works out from the true lengths. Where a
run meets a tree is a piece. Piece `tree + program` is unique, and a tree's pieces are adjacent.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Trees

LOWEST = tl.constexpr(-1e30)  # where a running maximum starts: -inf would make NaN
LOG2_E = 1.4426950408889634


class Pieces(NamedTuple):
    outputs: Tensor  # [pieces, tokens of a tree, heads, channels], each normalised on its own
    log_masses: Tensor  # float32 [pieces, tokens of a tree, heads], in base 2
    spans: Tensor  # [trees, 2]: each tree's first piece, and how many it has

    @classmethod
    def empty(
        cls, trees: Trees, programs: int, heads: int, channels: int, like: Tensor
    ) -> "Pieces":
        count, width = trees.masks.shape
        shape = (count + programs, width, heads)
        return cls(
            like.new_empty((*shape, channels)),
            like.new_empty(shape, dtype=torch.float32),
            like.new_empty((count, 2), dtype=torch.int32),
        )


@triton.jit
def find_run(contexts, trees, window, lanes, TILE: tl.constexpr):
    """This program's first tree, the tile where that tree starts, and every run's length."""
    total = 0
    for first in range(0, trees, lanes.shape[0]):
        total += tl.sum(_tiles(contexts, first + lanes, trees, window, TILE), 0)
    run = (total + tl.num_programs(1) - 1) // tl.num_programs(1)
    begin, tree, start, total = tl.program_id(1) * run, 0, 0, 0
    for first in range(0, trees, lanes.shape[0]):
        tiles = _tiles(contexts, first + lanes, trees, window, TILE)
        passed = (total + tl.cumsum(tiles, 0) <= begin) & (tiles > 0)
        tree += tl.sum(passed.to(tl.int32), 0)
        start += tl.sum(tiles * passed.to(tl.int32), 0)
        total += tl.sum(tiles, 0)
    return tree, start, run


@triton.jit
def _tiles(contexts, tree, trees, window, TILE: tl.constexpr):
    tiles = (tl.load(contexts + tree, tree < trees, 0) + TILE - 1) // TILE
    return (tiles + (window + TILE - 1) // TILE) * (tree < trees).to(tl.int32)


@triton.jit
def record_span(spans, tree, start, tiles, run):
    """Every program that meets the tree stores the same."""
    tl.store(spans + 2 * tree, tree + start // run)
    tl.store(spans + 2 * tree + 1, (start + tiles - 1) // run - start // run + 1)


@triton.jit
def tile_keys(tile, lanes, context, window_mask, TILE: tl.constexpr):
    """Where a tile's keys are in their row, and which of them the mask lets a token see."""
    past = (tile - (context + TILE - 1) // TILE) * TILE
    index = (tile * TILE if past < 0 else context + past) + lanes
    bit = (index - context).to(tl.int64)
    is_ancestor = (window_mask >> (bit & 63) & 1) == 1
    return index, (bit < 0) | ((past >= 0) & (bit < 64) & is_ancestor)


@triton.jit
def merge(
    outputs, log_masses, spans, token, tokens, width, head, channel,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """Float32 [token, channel] of one head's attention."""
    tree = token // width
    first = tl.load(spans + 2 * tree, token < tokens, 0)
    count = tl.load(spans + 2 * tree + 1, token < tokens, 0)
    top = tl.full(token.shape, LOWEST, tl.float32)
    mass = tl.zeros(token.shape, tl.float32)
    total = tl.zeros([token.shape[0], channel.shape[0]], tl.float32)
    for done in range(0, tl.max(count), AT_ONCE):
        piece = done + tl.arange(0, AT_ONCE)[:, None]
        row = ((first[None, :] + piece) * width + (token % width)[None, :]) * HEADS + head
        exists = piece < count[None, :]
        log_mass = tl.load(log_masses + row, exists, -float("inf"))
        entry = row.to(tl.int64)[:, :, None] * CHANNELS + channel[None, None, :]
        output = tl.load(outputs + entry, exists[:, :, None] & (channel < CHANNELS), 0)
        new_top = tl.maximum(top, tl.max(log_mass, 0))
        weight, decay = tl.exp2(log_mass - new_top[None, :]), tl.exp2(top - new_top)
        total = total * decay[:, None] + tl.sum(weight[:, :, None] * output.to(tl.float32), 0)
        top, mass = new_top, mass * decay + tl.sum(weight, 0)
    return total / tl.where(mass == 0, 1.0, mass)[:, None]
