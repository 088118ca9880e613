"""Engram's kernels. The lookup reads the host's pinned memory across the bus."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.engram import twin
from rorqual.ops.engram.twin import EngramTable
from rorqual.ops.matmul.widen import MX_BLOCK, from_e8m0, widened
from rorqual.ops.runtime.launch import launch, wait_for_inputs

SMALLEST_AGREEMENT = tl.constexpr(twin.SMALLEST_AGREEMENT)
# These many reads in flight keep the bus busy, and leave most processors to the experts.
_PROGRAMS, _ROWS_AT_ONCE = 32, tl.constexpr(32)


def engram_lookup(rows: Tensor, table: EngramTable, dtype: torch.dtype) -> Tensor:
    (tokens, count), (held, channels) = rows.shape, table.values.shape
    out = rows.new_empty(tokens, count * channels, dtype=dtype)
    grid = (min(triton.cdiv(rows.numel(), _ROWS_AT_ONCE.value), _PROGRAMS),)
    launch(_look_up, grid, rows, rows.stride(0), rows.numel(), *table, held, out, count, channels)
    return out


def engram_update(
    streams: Tensor, keys_value: Tensor, gains: tuple[Tensor, Tensor], eps: float
) -> Tensor:
    (tokens, count, hidden), out = streams.shape, torch.empty_like(streams)
    launch(_update, (tokens, count), streams, keys_value, *gains, eps, out, hidden, num_warps=8)
    return out


@triton.jit(do_not_specialize=["rows", "stride", "total", "first_row", "held"])
def _look_up(
    rows, stride, total, values, scales, first_row, held, out,
    COUNT: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = CHANNELS // MX_BLOCK
    channel = tl.arange(0, triton.next_power_of_2(CHANNELS))[None, :]
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))[None, :]
    for done in range(tl.program_id(0) * _ROWS_AT_ONCE, total, tl.num_programs(0) * _ROWS_AT_ONCE):
        nth = (done + tl.arange(0, _ROWS_AT_ONCE)[:, None]).to(tl.int64)
        row = tl.load(rows + nth // COUNT * stride + nth % COUNT, nth < total, -1)
        row = row.to(tl.int64) - first_row
        wanted = (row >= 0) & (row < held)
        codes = tl.load(values + row * CHANNELS + channel, wanted & (channel < CHANNELS), 0)
        scale = tl.load(scales + row * BLOCKS + block, wanted & (block < BLOCKS), 0)
        x = widened(codes, from_e8m0(scale), 8, out.dtype.element_ty, False)
        tl.store(out + nth * CHANNELS + channel, x, (nth < total) & (channel < CHANNELS))


@triton.jit
def _update(
    streams, keys_value, query_gain, key_gain, eps, out, HIDDEN: tl.constexpr, PDL: tl.constexpr
):
    wait_for_inputs(PDL)
    token, stream, count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    channel = tl.arange(0, triton.next_power_of_2(HIDDEN))
    inside, own = channel < HIDDEN, stream * HIDDEN + channel
    keys_value += token * (count + 1) * HIDDEN
    x = tl.load(streams + token * count * HIDDEN + own, inside, 0.0).to(tl.float32)
    key = tl.load(keys_value + own, inside, 0.0).to(tl.float32)
    products = (
        x * key * tl.load(query_gain + own, inside, 0.0) * tl.load(key_gain + own, inside, 0.0)
    )
    agreement = tl.sum(products) * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * HIDDEN**-0.5
    agreement *= tl.rsqrt(tl.sum(key * key) / HIDDEN + eps)
    root = tl.sqrt(tl.maximum(tl.abs(agreement), SMALLEST_AGREEMENT))
    gate = tl.sigmoid(tl.where(agreement < 0, -root, root))
    value = tl.load(keys_value + count * HIDDEN + channel, inside, 0.0)
    tl.store(out + token * count * HIDDEN + own, x + gate * value, inside)
