"""Attention over a window and compressed entries. Each program takes some of one token's heads.

A step with few tokens deals each token's tiles of keys to several programs, and merges theirs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from rorqual.ops.attention.decode import accumulate
from rorqual.ops.attention.paging import slots_of
from rorqual.ops.attention.split_kv import LOG2_E, LOWEST
from rorqual.ops.batch import Places
from rorqual.ops.compressed.entry_access import angles_at, load_entries, turn
from rorqual.ops.compressed.types import Chosen, Entries, WindowAttention
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.matmul.widen import widens_in_pairs
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs

PART_TAIL = tl.constexpr(16)  # floats after a split's sums: its top score, its mass, and padding
TO_BASE_2 = tl.constexpr(LOG2_E)
_MOST_SPLITS = tl.constexpr(16)
_MERGED_AT_ONCE = tl.constexpr(64)  # channels


class _Variant(NamedTuple):
    kernel: triton.JITFunction
    heads: int  # that a program takes
    keys: int  # in a tile
    sharing: int  # how many programs fit a processor
    options: dict[str, int]


def _variant(dtype: torch.dtype, heads: int) -> _Variant:
    if platform().has_gluon and dtype == torch.bfloat16:
        from rorqual.ops.compressed import hopper_attend  # late: see `Platform.has_gluon`

        kernel = hopper_attend.attend_window_hopper
        if heads <= 8:
            return _Variant(kernel, 8, 64, 3, {"maxnreg": 168})
        return _Variant(kernel, 16, 64, 2, {})
    # On AMD, eight warps would each have half the registers, and spill.
    return _Variant(_attend_window, 16, 16, 2, {"num_warps": 4 if platform().is_amd else 8})


def window_attention(
    q: Tensor,
    layer: WindowAttention,
    window: Tensor,
    places: Places,
    compressed: Entries | None,
    chosen: Chosen | None,
) -> Tensor:
    encoding, target, tokens = layer.encoding, platform(), len(q)
    heads, channels, rotary = len(layer.sinks), encoding.channels, encoding.rope.shape[1]
    kernel, at_once, tile, sharing, options = _variant(q.dtype, heads)
    blocks = cdiv(heads, at_once)
    room = 1 if target.invariant else sharing * target.processors // (bucket(tokens) * blocks)
    splits = min(max(room, 1), _MOST_SPLITS.value)
    out = q.new_empty(tokens, heads * channels)
    parts = None
    if splits > 1:
        parts = q.new_empty(tokens, splits, heads, channels + PART_TAIL.value, dtype=torch.float32)
    plane, stored, ratio = compressed or Entries(window, encoding, 0)
    indexes, counts = chosen or (None, None)
    ending = (layer.sinks, places.positions, encoding.rope, out)
    launch(
        kernel, (tokens, blocks, splits),
        q, q.stride(0), layer.query_eps, places.rows, places.earlier,
        window, places.window_table, plane, places.page_table, places.page_table.stride(0),
        indexes, counts, chosen.indexes.stride(0) if chosen else 0, parts, *ending,
        heads, channels, rotary, places.page_size, layer.window, layer.block, ratio,
        at_once, tile, widens_in_pairs(q.dtype),
        window.shape[1], *encoding.rounding, plane.shape[1], *stored.rounding,
        num_stages=1, **options,
    )  # fmt: skip
    if parts is not None:
        grid = (tokens, heads, channels // _MERGED_AT_ONCE.value)
        launch(_merge_window, grid, parts, splits, *ending, heads, channels, rotary, num_warps=1)
    return out


@triton.jit(do_not_specialize=["table_stride", "sinks"])
def _attend_window(
    q, q_stride, query_eps, rows, earlier, window, window_table, plane, page_table, table_stride,
    indexes, counts, indexes_stride, parts, sinks, positions, rope, out,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, RUN: tl.constexpr, RATIO: tl.constexpr,
    AT_ONCE: tl.constexpr, TILE: tl.constexpr, PAIRS: tl.constexpr,
    W_WIDTH: tl.constexpr, W_BITS: tl.constexpr, W_BLOCK: tl.constexpr, W_TAIL: tl.constexpr,
    W_E4M3: tl.constexpr,
    WIDTH: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
    E4M3: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    head = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    channel, lane = tl.arange(0, CHANNELS)[None, :], tl.arange(0, TILE)[:, None]
    position, table_row = tl.load(positions + token), tl.load(rows + token).to(tl.int64)
    query = tl.load(
        q + token * q_stride + head[:, None] * CHANNELS + channel, head[:, None] < HEADS, 0.0
    )
    wide = query.to(tl.float32)
    if query_eps is not None:
        wide *= tl.rsqrt(tl.sum(wide * wide, 1) / CHANNELS + query_eps)[:, None]
    pair = tl.arange(0, CHANNELS // 2)[None, :]
    query = turn(wide, angles_at(rope, position, pair, CHANNELS, ROTARY)).to(query.dtype)
    top, mass = tl.full(head.shape, LOWEST, tl.float32), tl.zeros(head.shape, tl.float32)
    total = tl.zeros(wide.shape, tl.float32)

    last = position - tl.load(earlier + token) + RUN - 1 if RUN else position
    pages, count = window_table + table_row * table_stride, tl.minimum(last + 1, WINDOW + RUN)
    for done in range(split * TILE, count, splits * TILE):
        seen = done + lane < count
        keys = window + slots_of(pages, last - done - lane, seen, PAGE) * W_WIDTH
        keys = load_entries(
            keys, seen, query.dtype, PAIRS, CHANNELS, W_BITS, W_BLOCK, W_TAIL, W_E4M3
        )
        top, mass, total = _take(query, keys, seen, top, mass, total)
    if RATIO:
        pages = page_table + table_row * table_stride
        count = (position + 1) // RATIO if counts is None else tl.load(counts + token)
        for done in range((splits - 1 - split) * TILE, count, splits * TILE):
            index, seen = done + lane, done + lane < count
            if indexes is not None:
                index = tl.load(indexes + token * indexes_stride + index, seen, 0)
            entries = plane + slots_of(pages, index, seen, PAGE // RATIO) * WIDTH
            entries = load_entries(
                entries, seen, query.dtype, PAIRS, CHANNELS, BITS, BLOCK, TAIL, E4M3
            )
            top, mass, total = _take(query, entries, seen, top, mass, total)

    if parts is None:
        sink, angles = (
            tl.load(sinks + head, head < HEADS, 0.0),
            angles_at(rope, position, pair, CHANNELS, ROTARY),
        )
        result = _finished(total, mass[:, None], top[:, None], sink[:, None], angles)
        tl.store(
            out + (token * HEADS + head[:, None]) * CHANNELS + channel,
            result,
            head[:, None] < HEADS,
        )
    else:
        part = parts + ((token * splits + split) * HEADS + head) * (CHANNELS + PART_TAIL)
        tl.store(part[:, None] + channel, total, head[:, None] < HEADS)
        tl.store(part + CHANNELS, top, head < HEADS)
        tl.store(part + CHANNELS + 1, mass, head < HEADS)


@triton.jit(do_not_specialize=["splits", "sinks"])
def _merge_window(
    parts, splits, sinks, positions, rope, out,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, ROTARY: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, first = tl.arange(0, _MOST_SPLITS)[:, None], tl.program_id(2) * _MERGED_AT_ONCE
    channel = first + tl.arange(0, _MERGED_AT_ONCE)[None, :]
    pair = first // 2 + tl.arange(0, _MERGED_AT_ONCE // 2)[None, :]
    part = parts + ((token * splits + split) * HEADS + head) * (CHANNELS + PART_TAIL)
    sink = tl.load(sinks + head)
    # The kernel before this one has waited, and writes nothing but `parts`.
    angles = angles_at(rope, tl.load(positions + token), pair, CHANNELS, ROTARY)
    wait_for_inputs(PDL)
    totals = tl.load(part + channel, split < splits, 0.0)
    tops = tl.load(part + CHANNELS, split < splits, LOWEST)
    masses = tl.load(part + CHANNELS + 1, split < splits, 0.0)
    top = tl.max(tops, 0, keep_dims=True)
    share = tl.exp2(tops - top)
    total, mass = tl.sum(share * totals, 0)[None, :], tl.sum(share * masses, 0)[None, :]
    result = _finished(total, mass, top, sink, angles)
    tl.store(out + (token * HEADS + head) * CHANNELS + channel, result)


@triton.jit
def _take(query, entries, seen, top, mass, total):
    score = tl.dot(query, entries.T, input_precision="ieee") * (query.shape[1] ** -0.5 * TO_BASE_2)
    return accumulate(score, seen.T, entries, top, mass, total)


@triton.jit
def _finished(total, mass, top, sink, angles):
    """Lets the sink take its share, and turns the result back."""
    cos, sin = angles
    return turn(total * (1 / (mass + tl.exp2(sink * TO_BASE_2 - top))), (cos, -sin))
