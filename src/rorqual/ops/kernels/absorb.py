"""MLA's up-projection for trees: queries move into the latent space, and results out of it.

Both kernels read and decode their weights before they wait for the kernel ahead of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from rorqual.ops.batch import Activation, Batch
from rorqual.ops.kernels.launch import launch, platform, wait_for_inputs
from rorqual.ops.kernels.quantise import quantise_groups
from rorqual.ops.kernels.rope import latent_sizes, padded, write_latent_entry
from rorqual.ops.kernels.split_kv import Pieces, merge
from rorqual.ops.weights import LatentAttention, Linear


def absorb_queries(
    q: Tensor, kv: Tensor, layer: LatentAttention, cache: Tensor, batch: Batch, part: slice, bound: int
) -> Tensor:  # fmt: skip
    """Writes `part` of the batch to the cache, and gives its queries in the form of cache entries.

    Tiles are chosen for `bound` tokens.
    """
    q, kv, sizes = q[part], kv[part], latent_sizes(layer)
    queries = q.new_empty((len(q), layer.heads * cache.shape[1]))
    block, columns = _absorb_tiles(bound, layer.heads, q.element_size())
    programs = len(q) + cdiv(len(q), block) * layer.heads * cdiv(sizes["RANK"], columns)
    launch(
        _absorb, (programs,),
        q, q.stride(0), kv, kv.stride(0), queries, len(q), cache,
        batch.positions[part], batch.slots[part], layer.rope, layer.kv_norm.gain, layer.kv_norm.eps,
        *_stored(layer.kv_up),
        **sizes, VALUE=layer.value_dim, BLOCK_ROWS=layer.kv_up.block_rows,
        TOKENS=block, COLUMNS=columns, num_warps=4,
    )  # fmt: skip
    return queries


def project_values(
    pieces: Pieces, layer: LatentAttention, out: Activation, feeds: Linear, part: slice, bound: int
) -> None:
    """Merges the pieces, and writes each head's values to `part` of `out`."""
    _, width, heads, rank = pieces.outputs.shape
    tokens = part.stop - part.start
    block, rows, columns, at_once = _project_tiles(
        bound, layer, out.values.element_size(), whole_heads=out.scale is not None
    )
    launch(
        _project, (cdiv(layer.value_dim, rows), heads, cdiv(tokens, block)),
        *pieces, tokens, width, *_stored(layer.kv_up), *destination(out), part.start,
        HEADS=heads, NOPE=layer.nope_dim, RANK=rank, VALUE=layer.value_dim,
        BLOCK_ROWS=layer.kv_up.block_rows, POWER_OF_TWO=feeds.power_of_two_scales,
        TOKENS=block, ROWS=rows, COLUMNS=columns, AT_ONCE=at_once, num_warps=8, num_stages=1,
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
    """Tokens, outputs, latent columns and pieces at a time, for about one program a processor."""
    share = tokens * layer.heads / platform().processors  # of heads, for each program
    rows, rank = padded(layer.value_dim), padded(len(layer.kv_norm.gain))
    if share <= 1 and not whole_heads:
        return 1, min(rows, 32 if share <= 0.25 else 64), rank, 32
    block = min(64, max(2, next_power_of_2(int(share + 0.999))))
    whole_rank = block <= 16 and 2 * rows * rank * element_size <= platform().shared_memory * 5 // 4
    columns = rank if whole_rank else min(rank, 256 // element_size)
    return block, rows, columns, max(1, min(16, 16384 // (block * columns)))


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
def _weights(
    weight, scales, row, is_row, first, RANK: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Float32 [row, COLUMNS] of the up-projection, from column `first`."""
    GROUP: tl.constexpr = min(COLUMNS, 128)
    row, is_row = row[:, None, None], is_row[:, None, None]
    start = first + tl.arange(0, COLUMNS // GROUP)[None, :, None] * GROUP
    column = start + tl.arange(0, GROUP)[None, None, :]
    values = tl.load(weight + row * RANK + column, is_row & (column < RANK), 0.0)
    if values.dtype == tl.uint8:  # e4m3's bits, moved to where float16 keeps them
        bits = values.to(tl.uint16)
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    values = values.to(tl.float32)
    if scales is not None:
        block = row // BLOCK_ROWS * (RANK // 128) + start // 128
        values *= tl.load(scales + block, is_row & (start < RANK), 0)
    return values.reshape(row.shape[0], COLUMNS)


@triton.jit(do_not_specialize=["tokens", "positions", "slots"])
def _absorb(
    q, q_stride, kv, kv_stride, queries, tokens, cache, positions, slots, rope, gain, eps,
    weight, scales,
    HEADS: tl.constexpr, NOPE: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    VALUE: tl.constexpr, BLOCK_ROWS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The first programs each write a token and rotate its queries. The rest multiply."""
    SLOT: tl.constexpr = RANK + ROTARY
    PARTS: tl.constexpr = (RANK + COLUMNS - 1) // COLUMNS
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
        channel, column = tl.arange(0, padded(NOPE)), first + tl.arange(0, COLUMNS)[None, :]
        row = head * (NOPE + VALUE) + channel
        up = _weights(weight, scales, row, channel < NOPE, first, RANK, BLOCK_ROWS, COLUMNS)
        up = up.to(q.dtype.element_ty)
        wait_for_inputs(PDL)
        source = q + token * q_stride + head * (NOPE + ROTARY) + channel[None, :]
        query = tl.load(source, (token < tokens) & (channel[None, :] < NOPE), 0)
        absorbed = tl.dot(query, up, input_precision="ieee")
        target = queries + (token * HEADS + head) * SLOT + column
        tl.store(target, absorbed, (token < tokens) & (column < RANK))


@triton.jit(do_not_specialize=["tokens", "width", "first_token"])
def _project(
    outputs, log_masses, spans, tokens, width, weight, scales,
    out, out_scales, scale_stride, first_token,
    HEADS: tl.constexpr, NOPE: tl.constexpr, RANK: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, POWER_OF_TWO: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = outputs.dtype.element_ty
    channel, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    token = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    row = head * (NOPE + VALUE) + NOPE + channel
    total = tl.zeros([TOKENS, ROWS], tl.float32)
    for first in tl.static_range(0, RANK, COLUMNS):
        up = _weights(weight, scales, row, channel < VALUE, first, RANK, BLOCK_ROWS, COLUMNS)
        if TOKENS > 1:
            up = up.to(dtype).T
        if first == 0:
            wait_for_inputs(PDL)
        column = first + tl.arange(0, COLUMNS)
        mixed = merge(
            outputs, log_masses, spans, token, tokens, width, head, column, HEADS, RANK, AT_ONCE
        )
        if TOKENS > 1:
            total = tl.dot(mixed.to(dtype), up, total, input_precision="ieee")
        else:
            total += tl.sum(mixed * up, 1)[None, :]
    store_head(
        out, out_scales, scale_stride, total, first_token + token, token < tokens, head, channel,
        HEADS, VALUE, POWER_OF_TWO,
    )  # fmt: skip


@triton.jit
def _dequantise(
    weight, scales, out, ROWS: tl.constexpr, RANK: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, first = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1) * 128
    values = _weights(weight, scales, row, row < ROWS, first, RANK, BLOCK_ROWS, 128)
    wait_for_inputs(PDL)
    tl.store(out + row[:, None] * RANK + first + tl.arange(0, 128), values, row[:, None] < ROWS)
