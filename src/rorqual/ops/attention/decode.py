"""Attention for trees, straight from the paged cache."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from rorqual.ops.attention.entry_access import load_group, load_tail
from rorqual.ops.attention.paging import slots_of
from rorqual.ops.attention.split_kv import (
    LOG2_E,
    LOWEST,
    PER_MERGE,
    Attended,
    KvSplits,
    count_programs,
    first_split,
    first_token_of,
    merge_lanes,
    merge_tokens,
    record_span,
    split_bounds,
    split_index,
    tile_keys,
    visible_keys,
)
from rorqual.ops.batch import Bundles, ForwardBatch, Trees
from rorqual.ops.bundles import past_prefixes
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.runtime.shapes import padded


class Heads(NamedTuple):
    """How many heads there are of each, and their size.

    Without a rotary part, a slot holds keys and then values. With one, the key is the value.
    """

    queries: int
    keys: int
    dim: int
    rotary: int
    softmax_scale: float


def attend_trees(
    q: Tensor, heads: Heads, cache: Tensor, batch: ForwardBatch, trees: Trees
) -> KvSplits:
    """`q` is [tokens, heads * (dim + rotary)]."""
    count, width = trees.masks.shape
    rows, fixed = width * heads.queries // heads.keys, platform().invariant
    block, tile, warps, stages = _tiles(64 if fixed else rows, heads, q.element_size(), cache)
    blocks = cdiv(rows, block) * heads.keys
    programs = count_programs(trees, cdiv(2 * platform().processors, blocks))
    splits = KvSplits.empty(trees, programs, heads.queries, heads.dim, q)
    launch(
        _attend, (blocks, programs),
        q, q.stride(0), cache, batch.page_table, batch.page_table.stride(0),
        trees.rows, trees.context, trees.masks, trees.firsts, count, width, trees.window,
        q.shape[0], *splits,
        heads.softmax_scale * LOG2_E,
        HEADS=heads.queries, KV_HEADS=heads.keys, DIM=heads.dim, ROTARY=heads.rotary,
        PAGE=batch.page_size, ROWS=block, TILE=tile, FIXED=fixed,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return splits


def attend_bundles(
    q: Tensor, heads: Heads, cache: Tensor, batch: ForwardBatch, bundles: Bundles
) -> tuple[KvSplits, KvSplits]:
    """The splits of the rests, and those of the prefixes."""
    rests = attend_trees(q, heads, cache, past_prefixes(batch, bundles), bundles.rests)
    return rests, attend_trees(q, heads, cache, batch, bundles.prefixes)


def merge_splits(attended: Attended, out: Tensor) -> None:
    heads, dim = attended.outputs.shape[2:]
    launch(_merge, (len(out), heads), *attended, out, HEADS=heads, DIM=dim, num_warps=2)


def _tiles(rows: int, heads: Heads, element_size: int, cache: Tensor) -> tuple[int, int, int, int]:
    """Query rows, keys, warps and stages, such that two programs fit one processor if they can."""
    key_bytes = next_power_of_2(heads.dim) * element_size
    block = max(16, min(next_power_of_2(rows), 64, 32768 // key_bytes))
    tile = max(16, min(64, (32768 if heads.rotary else 16384) // key_bytes))
    roomy = platform().shared_memory >= 160 * 1024 and element_size == 2
    is_large, is_packed = block * key_bytes >= 32768, cache.element_size() == 1
    if platform().is_amd:  # each warp holds all the queries, and eight get half the registers each
        return block, max(16, tile // 2) if is_large or is_packed else tile, 4, 3 if roomy else 1
    warps = 8 if is_large or (is_packed and platform().name == "sm100") else 4
    return block, tile, warps, 3 if roomy else 1


PER_STEP = [
    "table_stride",
    "rows",
    "contexts",
    "masks",
    "firsts",
    "trees",
    "width",
    "window",
    "tokens",
]


@triton.jit(do_not_specialize=PER_STEP)
def _attend(
    q, q_stride, cache, page_table, table_stride, rows, contexts, masks, firsts, trees, width,
    window, tokens, outputs, log_masses, spans, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, FIXED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    GROUPS: tl.constexpr = 1 if ROTARY else 2 * KV_HEADS
    dtype: tl.constexpr = q.dtype.element_ty
    if FIXED:  # its trees may be new; otherwise they are older than the kernel before
        wait_for_inputs(PDL)
    kv_head, row = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * ROWS
    row += tl.arange(0, ROWS)
    node, head, is_row = row // GROUP, kv_head * GROUP + row % GROUP, row < width * GROUP
    lanes, nodes = tl.arange(0, TILE), tl.arange(0, 64)
    channel, turn = tl.arange(0, padded(DIM))[None, :], tl.arange(0, padded(ROTARY))[None, :]

    tree, start, run = first_split(contexts, trees, window, tl.arange(0, 256), TILE, FIXED)
    begin = tl.program_id(1) * run
    # Few programs have a second tree, so offsets that were worked out ahead would only spill.
    while tl.condition((tree < trees) & (start < begin + run), disable_licm=True):
        context = tl.load(contexts + tree)
        pages = page_table + tl.load(rows + tree).to(tl.int64) * table_stride
        mask = tl.load(masks + tree * width + node, is_row, 0)
        seen = tl.reduce_or(tl.load(masks + tree * width + nodes, nodes < width, 0), 0)
        token = first_token_of(firsts, tree, width) + node
        query = q + (token * q_stride + head * (DIM + ROTARY))[:, None]
        exists = (is_row & (token < tokens))[:, None]
        wait_for_inputs(PDL)
        plain = tl.load(query + channel, exists & (channel < DIM), 0)
        if ROTARY:
            rotated = tl.load(query + DIM + turn, exists & (turn < ROTARY), 0)

        first, last, tiles = split_bounds(context, seen, window, start, run, TILE, FIXED)
        top, mass = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
        total = tl.zeros([ROWS, padded(DIM)], tl.float32)
        for tile in range(first, last):
            index, wanted = tile_keys(tile, lanes, context, seen, TILE, FIXED)
            slots, wanted = slots_of(pages, index, wanted, PAGE)[:, None], wanted[:, None]
            key = load_group(cache, slots, wanted, kv_head, GROUPS, DIM, ROTARY, dtype)
            score = tl.dot(plain, key.T, input_precision="ieee")
            if ROTARY:
                shared = load_tail(cache, slots, wanted, GROUPS, DIM, ROTARY, dtype)
                score, value = tl.dot(rotated, shared.T, score, input_precision="ieee"), key
            else:
                value = load_group(cache, slots, wanted, KV_HEADS + kv_head, GROUPS, DIM, 0, dtype)
            visible = visible_keys(tile, lanes[None, :], context, mask[:, None], TILE, FIXED)
            top, mass, total = accumulate(score * scale, visible, value, top, mass, total)

        split = (split_index(tree, FIXED) * width + node) * HEADS + head
        total /= tl.where(mass == 0, 1.0, mass)[:, None]
        tl.store(outputs + split[:, None] * DIM + channel, total, is_row[:, None] & (channel < DIM))
        tl.store(log_masses + split, top + tl.log2(mass), is_row)
        record_span(spans, tree, context, seen, start, tiles, run, TILE, FIXED)
        tree, start = tree + 1, start + tiles
    wait_for_inputs(PDL)  # even if no program had work, the next kernel counts on this


@triton.jit
def accumulate(score, visible, value, top, mass, total):
    """One step of the online softmax, in base 2."""
    if visible is not None:
        score = tl.where(visible, score, -float("inf"))
    new_top = tl.maximum(top, tl.max(score, 1))
    weight, decay = tl.exp2(score - new_top[:, None]), tl.exp2(top - new_top)
    total = tl.dot(weight.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
    return new_top, mass * decay + tl.sum(weight, 1), total


@triton.jit(do_not_specialize=PER_MERGE)
def _merge(
    outputs, log_masses, spans, places, width,
    shared_outputs, shared_masses, shared_spans, shared_places, shared_width,
    out, HEADS: tl.constexpr, DIM: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    token, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, padded(DIM))
    own = (outputs, log_masses, spans, places, width)
    shared = (shared_outputs, shared_masses, shared_spans, shared_places, shared_width)
    x, log_mass = merge_lanes(own, shared, token, token + 1, head, channel, HEADS, DIM, 1, 4, 4)
    entry = out + (token * HEADS + head) * DIM + channel[None, :]
    tl.store(entry, merge_tokens(x, log_mass, 1), channel[None, :] < DIM)
