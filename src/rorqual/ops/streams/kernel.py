"""The hyper-connections' kernels.

The mixer's projection is split along its inputs. The kernel that reads the streams sums the splits,
and has a few more programs that do nothing but make the mix.
"""

# mypy: disable-error-code="assignment, var-annotated"
# (Kernels grow tuples, since Triton has no lists.)

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from rorqual.config import v4
from rorqual.ops.matmul.tiles import bucket
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.runtime.shapes import padded
from rorqual.ops.streams import twin
from rorqual.ops.streams.twin import Mixer
from rorqual.ops.weights import Norm

STREAMS, MIX = tl.constexpr(v4.STREAMS), tl.constexpr(twin.MIX)
_COLUMNS = tl.constexpr(32)  # of a split's sums: the mix, zeros, and last the sum of squares


class _Tile(NamedTuple):
    """A program projects `split` channels of `tokens`, `step` at a time, or mixes `mixed`."""

    tokens: int
    split: int
    step: int
    mixed: int


_FEW, _MANY = _Tile(16, 256, 256, 1), _Tile(64, 2048, 64, 8)
_MOST_FEW = 128  # tokens
_WRITTEN_AT_ONCE = tl.constexpr(1024)  # channels


def read_streams(
    streams: Tensor, mixer: Mixer | None, given: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor | None]:
    tokens, _, hidden = streams.shape
    tile = _FEW if tokens <= _MOST_FEW and not platform().invariant else _MANY
    out, splits, mix = streams.new_empty(tokens, hidden), 1, None
    mixing: tuple[Tensor | float | None, ...] = (None, None, None, None, 0.0, 0, 0)
    if mixer:
        size, width = mixer.weight.shape
        splits = cdiv(width, tile.split)
        sums = streams.new_empty(tokens, splits, _COLUMNS.value, dtype=torch.float32)
        is_alone = tile == _FEW and tokens <= tile.tokens  # each program on its processor
        launch(
            _project_streams, (cdiv(tokens, tile.tokens), splits),
            streams, mixer.weight, sums, tokens, size, width, tile.tokens, tile.split, tile.step,
            num_warps=8 if is_alone and not platform().is_amd else 4,  # on AMD, 8 would spill
        )  # fmt: skip
        mix = sums.new_empty(tokens, size)
        mixing = (sums, mixer.base, mixer.scale, mix, mixer.eps, mixer.iterations, size)
    launch(
        _read_streams, ((cdiv(tokens, tile.mixed) if mixer else 0) + tokens,),
        streams, given, norm.gain, norm.eps, out, tokens, *mixing, splits, hidden, tile.mixed,
        num_warps=min(max(bucket(hidden) // 512, 1), 8),
    )  # fmt: skip
    return out, mix


def write_streams(output: Tensor, streams: Tensor, mix: Tensor) -> Tensor:
    (tokens, _, hidden), out = streams.shape, torch.empty_like(streams)
    grid = (tokens * cdiv(hidden, _WRITTEN_AT_ONCE.value),)
    launch(_write_streams, grid, output, streams, mix, out, hidden)
    return out


def add_outputs(one: Tensor, other: Tensor) -> Tensor:
    """PyTorch's kernel would keep those around it from overlapping."""
    (tokens, hidden), out = one.shape, torch.empty_like(one)
    launch(_add_outputs, (tokens, cdiv(hidden, _WRITTEN_AT_ONCE.value)), one, other, out, hidden)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _project_streams(
    streams, weight, sums, tokens, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, SPLIT: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    column, start = tl.arange(0, _COLUMNS)[None, :], tl.program_id(1) * SPLIT
    total, squares = tl.zeros((TOKENS, _COLUMNS), tl.float32), tl.zeros((TOKENS, STEP), tl.float32)
    if SPLIT > STEP:
        wait_for_inputs(PDL)
    for done in range(0, SPLIT, STEP):
        k = start + done + tl.arange(0, STEP)
        is_weight = (column < SIZE) & (k[:, None] < WIDTH)
        wide = tl.load(weight + column * WIDTH + k[:, None], is_weight, 0.0)
        if SPLIT == STEP:
            wait_for_inputs(PDL)
        x = tl.load(streams + token * WIDTH + k[None, :], (token < tokens) & (k < WIDTH), 0.0)
        # Tensor cores take no float32. Two bfloat16 numbers add up to its first 16 bits.
        high = wide.to(streams.dtype.element_ty)
        low = (wide - high.to(tl.float32)).to(high.dtype)
        total = tl.dot(x, high, total, input_precision="ieee")
        if x.dtype != tl.float32:
            total = tl.dot(x, low, total)
        squares += x.to(tl.float32) * x.to(tl.float32)
    total = tl.where(column == _COLUMNS - 1, tl.sum(squares, 1)[:, None], total)
    sums += (token * tl.num_programs(1) + tl.program_id(1)) * _COLUMNS
    tl.store(sums + column, total, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _read_streams(
    streams, given, gain, norm_eps, out, tokens, sums, base, scale, mix, eps,
    ITERATIONS: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, HIDDEN: tl.constexpr,
    MIXED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token = (tl.program_id(0) - (tl.num_programs(0) - tokens)).to(tl.int64)
    mixer = (sums, base, scale, norm_eps)
    if sums is not None:  # noqa: SIM102 (only this test is made when compiling)
        if token < 0:
            some = tl.program_id(0) * MIXED + tl.arange(0, MIXED).to(tl.int64)
            logits = _logits(mixer, tl.minimum(some, tokens - 1), SIZE, SPLITS, HIDDEN, PDL)
            _store_mix(logits, mix + some * SIZE, some < tokens, eps, SIZE, ITERATIONS)
            return

    channel = tl.arange(0, padded(HIDDEN))
    gains = tl.load(gain + channel, channel < HIDDEN)
    if given is None:
        logits = _logits(mixer, token + tl.arange(0, 1), SIZE, SPLITS, HIDDEN, PDL)
    else:
        wait_for_inputs(PDL)
    x = tl.zeros(channel.shape, tl.float32)
    for each in tl.static_range(STREAMS):
        if given is None:
            share = tl.sigmoid(tl.sum(tl.where(tl.arange(0, _COLUMNS) == each, logits, 0.0))) + eps
        else:
            share = tl.load(given + token * MIX + each)
        stream = streams + (token * STREAMS + each) * HIDDEN
        x += tl.load(stream + channel, channel < HIDDEN, 0.0).to(tl.float32) * share
    x = x.to(out.dtype.element_ty).to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / HIDDEN + norm_eps) * gains
    tl.store(out + token * HIDDEN + channel, x, channel < HIDDEN)


@triton.jit
def _logits(
    mixer, token, SIZE: tl.constexpr, SPLITS: tl.constexpr, HIDDEN: tl.constexpr, PDL: tl.constexpr
):
    """[tokens, _COLUMNS]. It waits for the sums once it has asked for the weights."""
    sums, base, scale, norm_eps = mixer
    column, split = tl.arange(0, _COLUMNS)[None, :], tl.arange(0, padded(SPLITS))[None, :, None]
    bases = tl.load(base + column, column < SIZE, 0.0)
    scales = tl.load(scale + tl.minimum(column // STREAMS, 2), column < SIZE, 0.0)
    wait_for_inputs(PDL)
    sums += (token[:, None, None] * SPLITS + split) * _COLUMNS + column[:, None, :]
    total = tl.sum(tl.load(sums, split < SPLITS, 0.0), 1)
    squares = tl.sum(tl.where(column == _COLUMNS - 1, total, 0.0), 1, keep_dims=True)
    return total * tl.rsqrt(squares / (STREAMS * HIDDEN) + norm_eps) * scales + bases


@triton.jit
def _store_mix(logits, mix, wanted, eps, SIZE: tl.constexpr, ITERATIONS: tl.constexpr):
    column, squashed = tl.arange(0, _COLUMNS)[None, :], tl.sigmoid(logits)
    weights = tl.where(column < STREAMS, squashed + eps, 2 * squashed)
    tl.store(mix[:, None] + column, weights, wanted[:, None] & (column < min(SIZE, 2 * STREAMS)))
    if SIZE == MIX:
        kept = _sinkhorn(_columns(logits)[2 * STREAMS : MIX], eps, ITERATIONS)
        for nth in tl.static_range(STREAMS * STREAMS):
            tl.store(mix + 2 * STREAMS + nth, kept[nth], wanted)


@triton.jit
def _columns(x):
    """A tuple of them. One thread then has all of a token's, and adds them without a shuffle."""
    if x.shape[1] == 1:
        columns = (x.reshape(x.shape[0]),)
    else:
        left, right = tl.split(x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1))
        columns = _columns(left) + _columns(right)
    return columns


@triton.jit
def _sinkhorn(logits, eps, ITERATIONS: tl.constexpr):
    """Matrices are tuples, by rows. Iterations change only each row's and column's divisor."""
    shares = ()
    for row in tl.static_range(STREAMS):
        a, b, c, d = logits[row * STREAMS : (row + 1) * STREAMS]
        top = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
        powers = (tl.exp(a - top), tl.exp(b - top), tl.exp(c - top), tl.exp(d - top))
        inverse = _inverse(powers[0] + powers[1] + powers[2] + powers[3])
        for column in tl.static_range(STREAMS):
            shares += (powers[column] * inverse + eps,)
    one = tl.zeros_like(top) + 1
    of_rows = (one, one, one, one)
    of_columns = _divisors(shares, of_rows, of_rows, eps, 1, STREAMS)
    for _ in range(ITERATIONS - 1):
        of_rows = _divisors(shares, of_rows, of_columns, eps, STREAMS, 1)
        of_columns = _divisors(shares, of_columns, of_rows, eps, 1, STREAMS)
    kept = ()
    for row in tl.static_range(STREAMS):
        for column in tl.static_range(STREAMS):
            factor = _inverse(of_rows[row]) * _inverse(of_columns[column])
            kept += (shares[row * STREAMS + column] * factor,)
    return kept


@triton.jit
def _divisors(shares, own, across, eps, BETWEEN: tl.constexpr, WITHIN: tl.constexpr):
    """Of the rows or columns with these strides, once each is divided by its sum plus `eps`."""
    factors, divisors = [_inverse(divisor) for divisor in across], ()
    for line in tl.static_range(STREAMS):
        divisor = own[line] * eps
        for nth in tl.static_range(STREAMS):
            divisor += shares[line * BETWEEN + nth * WITHIN] * factors[nth]
        divisors += (divisor,)
    return divisors


@triton.jit
def _inverse(x):
    """Of a positive number, in half the instructions that a division takes."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _write_streams(output, streams, mix, out, HIDDEN: tl.constexpr, PDL: tl.constexpr):
    start_next(PDL)
    PIECES: tl.constexpr = triton.cdiv(HIDDEN, _WRITTEN_AT_ONCE)
    token = (tl.program_id(0) // PIECES).to(tl.int64)
    channel = tl.program_id(0) % PIECES * _WRITTEN_AT_ONCE + tl.arange(0, _WRITTEN_AT_ONCE)
    inside, at, mix = channel < HIDDEN, token * STREAMS * HIDDEN + channel, mix + token * MIX
    # The streams and the mix are older than the sublayer's last matmul.
    olds, carried, written = (), (), ()
    for old in tl.static_range(STREAMS):
        olds += (tl.load(streams + at + old * HIDDEN, inside, 0.0, cache_modifier=".cg"),)
    for new in tl.static_range(STREAMS):
        total = tl.zeros(channel.shape, tl.float32)
        for old in tl.static_range(STREAMS):
            total += tl.load(mix + (2 + old) * STREAMS + new, cache_modifier=".cg") * olds[old]
        carried += (total,)
        written += (tl.load(mix + STREAMS + new, cache_modifier=".cg"),)
    wait_for_inputs(PDL)
    y = tl.load(output + token * HIDDEN + channel, inside, 0.0)
    for new in tl.static_range(STREAMS):
        tl.store(out + at + new * HIDDEN, carried[new] + written[new] * y, inside)


@triton.jit
def _add_outputs(one, other, out, HIDDEN: tl.constexpr, PDL: tl.constexpr):
    start_next(PDL)
    channel = tl.program_id(1) * _WRITTEN_AT_ONCE + tl.arange(0, _WRITTEN_AT_ONCE)
    inside, at = channel < HIDDEN, tl.program_id(0).to(tl.int64) * HIDDEN + channel
    wait_for_inputs(PDL)
    total = tl.load(one + at, inside).to(tl.float32) + tl.load(other + at, inside)
    tl.store(out + at, total, inside)
