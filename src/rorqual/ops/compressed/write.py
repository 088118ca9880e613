"""The kernels that pool groups of tokens, and that write entries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.config import v4
from rorqual.ops.attention.paging import slots_of
from rorqual.ops.batch import Places
from rorqual.ops.compressed import types
from rorqual.ops.compressed.entry_access import angles_at, store_entry, turn
from rorqual.ops.compressed.types import Compressor, Entries
from rorqual.ops.runtime.launch import launch, start_next, wait_for_inputs
from rorqual.ops.sparse.encode import hadamard

KEPT_STATES, NO_WEIGHT = tl.constexpr(v4.KEPT_STATES), tl.constexpr(types.NO_WEIGHT)
_CHANNELS_AT_ONCE = tl.constexpr(128)


def write_entries(x: Tensor, entries: Entries, positions: Tensor, slots: Tensor) -> None:
    plane, encoding, ratio = entries
    gain, eps = (encoding.norm.gain, encoding.norm.eps) if encoding.norm else (None, 0.0)
    launch(
        _write_entries, (len(x),), x, x.stride(0), plane, positions, slots, gain, eps,
        encoding.rope, ratio, plane.shape[1], encoding.channels, encoding.rope.shape[1],
        encoding.hadamard, *encoding.rounding, num_warps=max(encoding.channels // 128, 1),
    )  # fmt: skip


def compress(x: Tensor, compressor: Compressor, states: Tensor, places: Places) -> Tensor:
    """New states wait in a buffer, since one may take the slot of a state that its chunk reads."""
    halves, unit = 1 + compressor.overlaps, compressor.page_unit
    channels, width = x.shape[1] // (2 * halves), states.shape[1]
    pooled, fresh = x.new_empty(len(x), channels), x.new_empty(len(x), width)
    targets = x.new_empty(len(x), dtype=torch.int32)
    launch(
        _pool, (len(x), channels // _CHANNELS_AT_ONCE.value),
        x, x.stride(0), compressor.offsets, states, pooled, fresh, targets,
        places.rows, places.positions, places.earlier, places.later, places.window_slots,
        places.window_table, places.window_table.stride(0),
        places.page_size, unit, compressor.ratio, halves, channels, num_warps=1,
    )  # fmt: skip
    launch(_keep_states, (len(x),), fresh, targets, states, width)
    return pooled


@triton.jit(do_not_specialize=["positions", "slots"])
def _write_entries(
    x, stride, plane, positions, slots, gain, eps, rope,
    RATIO: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, ROTARY: tl.constexpr,
    HADAMARD: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
    E4M3: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)[None, :]
    gains = 1.0 if gain is None else tl.load(gain + channel)
    wait_for_inputs(PDL)
    row = tl.load(x + token * stride + channel).to(tl.float32)
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    if ((position + 1) % RATIO == 0) & (slot >= 0):
        if gain is not None:
            row = row * tl.rsqrt(tl.sum(row * row) / CHANNELS + eps) * gains
        row = turn(
            row,
            angles_at(
                rope, position + 1 - RATIO, tl.arange(0, CHANNELS // 2)[None, :], CHANNELS, ROTARY
            ),
        )
        if HADAMARD:
            row = hadamard(row)
        store_entry(plane + slot // RATIO * WIDTH, row, BITS, BLOCK, TAIL, E4M3)


@triton.jit(do_not_specialize=["table_stride"])
def _pool(
    x, stride, offsets, states, pooled, fresh, targets,
    rows, positions, earlier, later, window_slots, table, table_stride,
    PAGE: tl.constexpr, UNIT: tl.constexpr, RATIO: tl.constexpr, HALVES: tl.constexpr,
    CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token whose state is wanted replays its group, from the state before its run if need be."""
    wait_for_inputs(PDL)
    WIDE: tl.constexpr = HALVES * CHANNELS
    token, half = tl.program_id(0).to(tl.int64), tl.arange(0, HALVES)[:, None]
    channel = tl.program_id(1) * _CHANNELS_AT_ONCE + tl.arange(0, _CHANNELS_AT_ONCE)
    column = half * CHANNELS + channel[None, :]
    position, slot = tl.load(positions + token), tl.load(window_slots + token)
    ends = (position + 1) % RATIO == 0
    is_kept = ((tl.load(later + token) < 2) | ((position + 1) % UNIT == 0)) & (slot >= 0)
    tl.store(targets + token, tl.where(is_kept, _state_slot(slot, UNIT), -1))

    replayed = tl.minimum(tl.load(earlier + token), position % RATIO + (HALVES - 1) * RATIO)
    first, is_wanted = position - replayed, ends | is_kept
    resumes = is_wanted & (first > 0)
    pages = table + tl.load(rows + token).to(tl.int64) * table_stride
    before = slots_of(pages, tl.maximum(first - 1, 0), resumes, PAGE)
    state = states + _state_slot(before, UNIT) * 2 * WIDE + column
    mean, weight = tl.load(state, resumes, 0.0), tl.load(state + WIDE, resumes, NO_WEIGHT)
    for step in range(tl.where(is_wanted, replayed + 1, 0)):
        offset = (first + step) % RATIO
        if offset == 0:
            mean = tl.where(half == 0, 0.0, _row(mean, half, 0)[None, :])
            weight = tl.where(half == 0, NO_WEIGHT, _row(weight, half, 0)[None, :])
        source = x + (token - replayed + step) * stride + column
        gate = tl.load(source + WIDE)
        if offsets is not None:
            gate += tl.load(offsets + offset * WIDE + column)
        top = tl.maximum(weight, gate)
        old, new = tl.exp(weight - top), tl.exp(gate - top)
        mean, weight = (old * mean + new * tl.load(source)) / (old + new), top + tl.log(old + new)
    tl.store(fresh + token * 2 * WIDE + column, mean, is_kept)
    tl.store(fresh + token * 2 * WIDE + WIDE + column, weight, is_kept)
    tl.store(pooled + token * CHANNELS + channel, tl.where(ends, _row(mean, half, HALVES - 1), 0.0))


@triton.jit
def _keep_states(fresh, targets, states, WIDTH: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    target = tl.load(targets + token).to(tl.int64)
    if target >= 0:
        tl.store(states + target * WIDTH + column, tl.load(fresh + token * WIDTH + column))


@triton.jit
def _state_slot(slot, UNIT: tl.constexpr):
    return slot // UNIT * KEPT_STATES + slot % KEPT_STATES


@triton.jit
def _row(x, index, wanted):
    return tl.sum(tl.where(index == wanted, x, 0.0), 0)
