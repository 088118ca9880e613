"""MLA's up-projection for trees: queries move into the latent space, and results out of it.

Both kernels read and decode their weights before they wait for the kernel ahead of them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from rorqual.ops.attention.cache_write import latent_sizes, write_latent_entry
from rorqual.ops.attention.entry_access import from_e4m3
from rorqual.ops.attention.split_kv import PER_MERGE, Attended, merge_lanes, merge_tokens
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.matmul.quantise import quantise_groups
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.runtime.prefetch import all_or_none, prefetch
from rorqual.ops.runtime.shapes import padded
from rorqual.ops.weights import LatentAttention, Linear

# With a few tokens, few programs read the values' projection, and would wait long for it.
AHEAD_TOKENS, AHEAD_BYTES = 8, 4 << 20


def absorb_queries(
    q: Tensor,
    kv: Tensor,
    layer: LatentAttention,
    cache: Tensor,
    batch: ForwardBatch,
    part: slice,
    bound: int,
    early: bool,
) -> Tensor:
    """Writes `part` of the batch to the cache, and gives its queries in the form of cache entries.

    Tiles are chosen for `bound` tokens. Attention may start `early`, and read its context and its
    page table, only if no kernel since the latest matmul has written to them.
    """
    q, kv, sizes = q[part], kv[part], latent_sizes(layer)
    queries = q.new_empty((len(q), layer.heads * kv.shape[1]))
    block, columns = _absorb_tiles(bound, layer.heads, q.element_size())
    programs = len(q) + cdiv(len(q), block) * layer.heads * cdiv(sizes["RANK"], columns)
    _, ahead_bytes = all_or_none(layer.kv_up.weight, AHEAD_BYTES if bound <= AHEAD_TOKENS else 0)
    launch(
        _absorb, (programs,),
        q, q.stride(0), kv, kv.stride(0), queries, len(q), cache,
        batch.positions[part], batch.slots[part], layer.rope, layer.kv_norm.gain, layer.kv_norm.eps,
        *_stored(layer.kv_up), ahead_bytes, int(early),
        **sizes, VALUE=layer.value_dim, BLOCK_ROWS=layer.kv_up.block_rows,
        TOKENS=block, COLUMNS=columns, num_warps=4,
    )  # fmt: skip
    return queries


def project_values(
    attended: Attended,
    layer: LatentAttention,
    out: Activation,
    feeds: Linear,
    part: slice,
    bound: int,
) -> None:
    """Merges the splits, and writes each head's values to `part` of `out`."""
    heads, rank = attended.outputs.shape[2:]
    tokens = part.stop - part.start
    block, rows, columns, unroll = _project_tiles(
        bound, layer, out.values.element_size(), whole_heads=out.scale is not None
    )
    launch(
        _project, (cdiv(layer.value_dim, rows), heads, cdiv(tokens, block)),
        *attended, tokens, *_stored(layer.kv_up), *destination(out), part.start,
        HEADS=heads, NOPE=layer.nope_dim, RANK=rank, VALUE=layer.value_dim,
        BLOCK_ROWS=layer.kv_up.block_rows, POWER_OF_TWO=feeds.power_of_two_scales,
        TOKENS=block, ROWS=rows, COLUMNS=columns, UNROLL=unroll, num_warps=8, num_stages=1,
    )  # fmt: skip


def dequantised(up: Linear, dtype: torch.dtype) -> Tensor:
    if up.scale is None:
        return up.weight
    rows, rank = up.weight.shape
    out = torch.empty_like(up.weight, dtype=dtype)
    launch(
        _dequantise, (cdiv(rows, 32), rank // 128), *_stored(up), out,
        ROWS=rows, RANK=rank, BLOCK_ROWS=up.block_rows,
    )  # fmt: skip
    return out


def destination(out: Activation) -> tuple[Tensor | None, Tensor | None, int]:
    """The arguments of `store_head`."""
    if out.scale is None:
        return out.values, None, 0
    return out.quantised, out.scale, out.scale.stride(0)


def _stored(up: Linear) -> tuple[Tensor, Tensor | None]:
    as_bytes = up.scale is not None and not platform().multiplies_fp8
    return up.weight.view(torch.uint8) if as_bytes else up.weight, up.scale


def _absorb_tiles(tokens: int, heads: int, element_size: int) -> tuple[int, int]:
    """Tokens and latent columns for each program."""
    if tokens * heads <= 512 or element_size > 2:
        return 16, 64
    return 64, 128


def _project_tiles(
    tokens: int, layer: LatentAttention, element_size: int, whole_heads: bool
) -> tuple[int, int, int, int]:
    """Tokens, outputs, latent columns and splits at a time, for about one program a processor."""
    share = tokens * layer.heads / platform().processors  # of heads, for each program
    rows, rank = min(padded(layer.value_dim), 128), padded(len(layer.kv_norm.gain))
    if share <= 0.5 and not whole_heads:
        rows = min(rows, 64)
    block = min(64 if element_size == 2 else 16, next_power_of_2(math.ceil(share)))
    whole_rank = block <= 16 and element_size == 2 and platform().shared_memory > 160 * 1024
    columns = rank if whole_rank else min(rank, 256 // element_size)
    return block, rows, columns, 4 if block <= 8 else 2


@triton.jit
def store_head(
    out, scales, scale_stride, x, token, is_token, head, channel,
    HEADS: tl.constexpr, VALUE: tl.constexpr, POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """Stores [token, channel] of a head's output. With `scales`, the head is one FP8 group."""
    if scales is not None:
        x, scale = quantise_groups(x, out.dtype.element_ty, POWER_OF_TWO)
        tl.store(scales + head * scale_stride + token, scale, is_token)
    entry = (token.to(tl.int64)[:, None] * HEADS + head) * VALUE + channel[None, :]
    tl.store(out + entry, x, is_token[:, None] & (channel[None, :] < VALUE))


@triton.jit
def load_up(
    weight, scales, row, is_row, first, lanes, RANK: tl.constexpr, BLOCK_ROWS: tl.constexpr
):
    """Float32 [row, first + lanes] of the up-projection."""
    column = first + lanes[None, :]
    values = tl.load(weight + row[:, None] * RANK + column, is_row[:, None] & (column < RANK), 0.0)
    if values.dtype == tl.uint8:
        values = from_e4m3(values)
    values = values.to(tl.float32)
    if scales is not None:
        blocks = scales + row // BLOCK_ROWS * (RANK // 128) + first // 128
        scale = tl.load(blocks, is_row, 0)[:, None]
        for block in tl.static_range(1, lanes.shape[0] // 128):
            later = tl.load(blocks + block, is_row & (first + block * 128 < RANK), 0)
            scale = tl.where(lanes[None, :] // 128 == block, later[:, None], scale)
        values *= scale
    return values


@triton.jit
def _pinned(x, PDL: tl.constexpr):
    """Keeps the compiler from putting off the work that makes `x` until after the wait."""
    if PDL and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, pack=2)
    return x


@triton.jit(do_not_specialize=["tokens", "positions", "slots", "early"])
def _absorb(
    q, q_stride, kv, kv_stride, queries, tokens, cache, positions, slots, rope, gain, eps,
    weight, scales, ahead_bytes, early,
    HEADS: tl.constexpr, NOPE: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    VALUE: tl.constexpr, BLOCK_ROWS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The first programs each write a token and rotate its queries. The rest multiply."""
    SLOT: tl.constexpr = RANK + ROTARY
    PARTS: tl.constexpr = (RANK + COLUMNS - 1) // COLUMNS
    prefetch(weight, ahead_bytes, PDL)
    if early:  # unless attention must wait for the kernel before this one to write its context
        start_next(PDL)
    if tl.program_id(0) < tokens:
        own = tl.program_id(0).to(tl.int64)
        write_latent_entry(
            q + own * q_stride, queries + own * HEADS * SLOT + RANK, SLOT, kv + own * kv_stride,
            cache, positions + own, slots + own, rope, gain, eps, HEADS, NOPE, RANK, ROTARY, PDL,
        )  # fmt: skip
    else:
        job = tl.program_id(0) - tokens
        first, head = job % PARTS * COLUMNS, job // PARTS % HEADS
        token = (job // (PARTS * HEADS) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        channel, lanes = tl.arange(0, padded(NOPE)), tl.arange(0, COLUMNS)
        row, column = head * (NOPE + VALUE) + channel, first + lanes[None, :]
        up = load_up(weight, scales, row, channel < NOPE, first, lanes, RANK, BLOCK_ROWS)
        up = _pinned(up.to(q.dtype.element_ty), PDL)
        wait_for_inputs(PDL)
        source = q + token * q_stride + head * (NOPE + ROTARY) + channel[None, :]
        query = tl.load(source, (token < tokens) & (channel[None, :] < NOPE), 0)
        absorbed = tl.dot(query, up, input_precision="ieee")
        target = queries + (token * HEADS + head) * SLOT + column
        tl.store(target, absorbed, (token < tokens) & (column < RANK))


@triton.jit(do_not_specialize=[*PER_MERGE, "tokens", "offset"])
def _project(
    outputs, log_masses, spans, places, width,
    shared_outputs, shared_masses, shared_spans, shared_places, shared_width,
    tokens, weight, scales, out, out_scales, scale_stride, offset,
    HEADS: tl.constexpr, NOPE: tl.constexpr, RANK: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, POWER_OF_TWO: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, UNROLL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = outputs.dtype.element_ty
    LANES: tl.constexpr = max(TOKENS, 16)
    own = (outputs, log_masses, spans, places, width)
    shared = (shared_outputs, shared_masses, shared_spans, shared_places, shared_width)
    channel, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    first_token, row = tl.program_id(2) * TOKENS, head * (NOPE + VALUE) + NOPE + channel
    total, log_mass = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([LANES, 1], tl.float32)
    column = tl.arange(0, COLUMNS)
    for first in range(0, RANK, COLUMNS):
        up = load_up(weight, scales, row, channel < VALUE, first, column, RANK, BLOCK_ROWS)
        up = _pinned(up.to(dtype), PDL)
        wait_for_inputs(PDL)
        mixed, log_mass = merge_lanes(
            own, shared, first_token, tokens, head, first + column,
            HEADS, RANK, TOKENS, LANES, UNROLL,
        )  # fmt: skip
        total = tl.dot(up, mixed.to(dtype).T, total, input_precision="ieee")
    total, token = merge_tokens(total.T, log_mass, TOKENS), first_token + tl.arange(0, TOKENS)
    store_head(
        out, out_scales, scale_stride, total, offset + token, token < tokens, head, channel,
        HEADS, VALUE, POWER_OF_TWO,
    )  # fmt: skip


@triton.jit
def _dequantise(
    weight, scales, out, ROWS: tl.constexpr, RANK: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 128
    values = load_up(weight, scales, row, row < ROWS, first, tl.arange(0, 128), RANK, BLOCK_ROWS)
    wait_for_inputs(PDL)
    tl.store(out + row[:, None] * RANK + first + tl.arange(0, 128), values, row[:, None] < ROWS)
