"""An all-reduce, the residual add and the norm after it, in one kernel.

A program takes one token. It writes its row into other ranks' mailboxes, counts itself in there,
and waits for the count in its own. With few tokens every rank gets every row. With more, the ranks
take turns to sum a token and send the sum round. Both ways add in the ranks' order, in float32.

Each token's calls use the two halves of a mailbox in turn. A rank can be a call ahead of another,
but not two, so it never writes over what is yet to be read.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul.quantise import with_room_to_quantise
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.norm.kernel import store_normed
from rorqual.ops.norm.mailboxes import HEADER_BYTES, MOST_TOKENS, ONE_SHOT_TOKENS, ROW_BYTES
from rorqual.ops.runtime.launch import launch, start_next, wait_for_inputs
from rorqual.ops.weights import Linear, Norm

_HEADER, _TOKENS, _ROW = map(tl.constexpr, (HEADER_BYTES, MOST_TOKENS, ROW_BYTES))
_ONE_SHOT_TOKENS = tl.constexpr(ONE_SHOT_TOKENS)


class Peers(NamedTuple):
    mailboxes: Tensor  # int64 [ranks]: the address of each, as this rank sees it
    rank: int


def all_reduce_add_norm(
    x: Tensor, residual: Tensor, norm: Norm, feeds: Linear | None, peers: Peers
) -> tuple[Activation, Tensor]:
    """`add_norm` of the ranks' sum of `x`. All of them must make the same calls in turn."""
    tokens, width = x.shape
    out, total = with_room_to_quantise(x.new_empty(x.shape), feeds), x.new_empty(x.shape)
    groups = bucket(-(-width // 128))
    launch(
        _all_reduce_add_norm, (tokens,), x, residual, norm.gain, total,
        out.values, out.quantised, out.scale, norm.eps, x.stride(0), residual.stride(0),
        0 if out.scale is None else out.scale.stride(0), *peers, len(peers.mailboxes),
        width, groups, feeds is not None and feeds.power_of_two_scales,
        num_warps=min(max(groups // 2, 1), 16),
    )  # fmt: skip
    return out, total


@triton.jit(do_not_specialize=["rank"])
def _all_reduce_add_norm(
    x, residual, gain, total, values, quantised, scales, eps, x_stride, residual_stride,
    scale_stride, mailboxes, rank, RANKS: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token, ranks = tl.program_id(0), tl.arange(0, RANKS)
    channel = tl.arange(0, GROUPS)[:, None] * 128 + tl.arange(0, 128)[None, :]
    inside = channel < WIDTH
    gains, ours = tl.load(gain + channel, inside, 0.0), tl.load(mailboxes + rank)
    wait_for_inputs(PDL)
    row = tl.load(x + token * x_stride + channel, inside, 0.0)
    other = tl.load(residual + token * residual_stride + channel, inside, 0.0)
    half = tl.load(_word(ours, 2, token), volatile=True)
    place = (half, token, channel, inside)

    summer = token % RANKS
    if tl.num_programs(0) <= _ONE_SHOT_TOKENS:
        _send(row, mailboxes, rank, ranks >= 0, place, RANKS)
        row = _receive(row, ours, 0, RANKS, place, RANKS)
    else:
        _send(row, mailboxes, rank, ranks == summer, place, RANKS)
        if rank == summer:
            row = _receive(row, ours, 0, RANKS, place, RANKS)
            _send(row, mailboxes, rank, ranks != rank, place, RANKS)
        else:
            row = _receive(row, ours, summer, 1, place, RANKS)
    tl.store(_word(ours, 2, token), 1 - half)

    row = (row.to(tl.float32) + other.to(tl.float32)).to(row.dtype)
    tl.store(total + token * WIDTH + channel, row, inside)
    store_normed(
        row, row, gains, eps, values, quantised, scales, scale_stride, token, tl.arange(0, GROUPS),
        WIDTH, POWER_OF_TWO,
    )  # fmt: skip


@triton.jit
def _send(row, mailboxes, rank, to, place, RANKS: tl.constexpr):
    half, token, _, inside = place
    ranks = tl.arange(0, RANKS)
    for peer in tl.static_range(RANKS):
        if tl.max((to & (ranks == peer)).to(tl.int32), 0):
            tl.store(_row(tl.load(mailboxes + peer), rank, place, row.dtype, RANKS), row, inside)
    tl.debug_barrier()  # so that the release covers every thread's stores
    counts = _word(tl.load(mailboxes + ranks), half, token)
    tl.atomic_add(counts, 1, to, sem="release", scope="sys")


@triton.jit
def _receive(like, mailbox, first, SENDERS: tl.constexpr, place, RANKS: tl.constexpr):
    """The sum of the rows that ranks `first` onwards have sent."""
    half, token, _, inside = place
    count = _word(mailbox, half, token)
    while tl.atomic_add(count, 0, sem="acquire", scope="sys") < SENDERS:
        pass
    tl.debug_barrier()
    tl.store(count, 0)
    total = tl.zeros(like.shape, tl.float32)
    for sender in tl.static_range(SENDERS):
        source = _row(mailbox, first + sender, place, like.dtype, RANKS)
        total += tl.load(source, inside, 0.0, volatile=True).to(tl.float32)
    return total.to(like.dtype)


@triton.jit
def _word(mailbox, column, token):
    """In the header: a token's count in half 0 and in half 1, and then the half to use next."""
    return mailbox.to(tl.pointer_type(tl.int32)) + column * _TOKENS + token


@triton.jit
def _row(mailbox, sender, place, dtype: tl.constexpr, RANKS: tl.constexpr):
    half, token, channel, _ = place
    start = mailbox + _HEADER + ((half * RANKS + sender) * _TOKENS + token) * _ROW
    return tl.multiple_of(start.to(tl.pointer_type(dtype)), 16) + channel
