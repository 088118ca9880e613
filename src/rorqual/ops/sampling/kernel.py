"""Gumbel-max sampling, in two launches: one sums up each tile of the vocabulary, one combines them.

Nothing is sorted. If the filters reject the noisy best token, they reject all that score no
more, so the draw is repeated among the rest with the same noise. That is exact.

To find those that score more, a tile is cut into lanes, each of every 256th token. Only the lanes
with a higher peak are read again, and there are usually few.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from rorqual.ops import state
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs, with_registers
from rorqual.ops.sampling import twin
from rorqual.ops.state import SamplingTable, TokenMasks, Tree
from rorqual.protocol import plan

FAULT, NO_TOKEN = tl.constexpr(plan.FAULT), tl.constexpr(plan.NO_TOKEN)
LOWEST_DRAFT_SCORE = tl.constexpr(twin.LOWEST_DRAFT_SCORE)
INF, LOG2_E = tl.constexpr(math.inf), tl.constexpr(math.log2(math.e))
HUGE = tl.constexpr(1e38)  # scores stay within this, so that their differences are finite

TEMPERATURE, TOP_P, MIN_P, REPETITION, FREQUENCY, PRESENCE = map(
    tl.constexpr,
    (
        state.TEMPERATURE,
        state.TOP_P,
        state.MIN_P,
        state.REPETITION,
        state.FREQUENCY,
        state.PRESENCE,
    ),
)
SEED, TOP_K, PENALISED, BIASES = map(
    tl.constexpr, (state.SEED, state.TOP_K, state.PENALISED, state.BIASES)
)
THINK_UNTIL, THINK_END, THINK_EXIT, HAS_GRAMMAR = map(
    tl.constexpr, (state.THINK_UNTIL, state.THINK_END, state.THINK_EXIT, state.HAS_GRAMMAR)
)
FLOATS, INTS = tl.constexpr(6), tl.constexpr(state.INT_COLUMNS)
WHILE_REASONING = tl.constexpr(state.WHILE_REASONING)

# A tile's summary: its best score (INF after a bad logit), then, relative to that, its noisy best
# and its tempered mass, and the winning token's bits.
BEST, NOISY, MASS, WINNER, SUMMARY = map(tl.constexpr, range(5))
LANES = tl.constexpr(256)  # in a tile: one to a thread, so that a peak costs next to nothing
BISECTIONS = tl.constexpr(6)


def sample(
    logits: Tensor,
    rows: Tensor,
    context: Tensor,
    tree: Tree,
    table: SamplingTable,
    masks: TokenMasks,
) -> Tensor:
    nodes, vocab = logits.shape
    tile, tiles = _tiling(vocab)
    summaries = logits.new_empty((nodes, tiles, SUMMARY.value))
    # These are written only for rows with a filter, and scores only if they are not the logits.
    scores, peaks = logits.new_empty((nodes, vocab)), logits.new_empty((nodes, tiles * LANES.value))
    tokens = rows.new_empty(tree.tokens.shape)
    shared = (
        logits, logits.stride(0), scores, peaks, summaries, rows, context, tree.depths,
        tokens.shape[1], table.floats, table.ints, masks.active,
    )  # fmt: skip
    # Penalties would take more registers than the rest, and leave room for fewer programs.
    registers = {"maxnreg": 80} if platform().name == "sm90" else with_registers(128)
    launch(
        _summarise, (nodes, tiles),
        *shared, tree.tokens, tree.masks, table.counts,
        table.bias_ids, table.bias_values, table.bias_until, table.bias_ids.stride(0), masks.words,
        VOCAB=vocab, TILE=tile, num_warps=8, **registers,
    )  # fmt: skip
    launch(
        _draw, (nodes,), *shared, torch.empty_like(peaks, dtype=torch.int32), tokens,
        VOCAB=vocab, TILE=tile, TILES=next_power_of_2(tiles), num_warps=8, **with_registers(255),
    )  # fmt: skip
    return tokens


def propose(
    logits: Tensor, rows: Tensor, context: Tensor, depth: int, topk: int, table: SamplingTable
) -> tuple[Tensor, Tensor]:
    nodes, vocab = logits.shape
    tile, tiles = _tiling(vocab)
    parents = nodes // len(rows)
    best_scores, masses = logits.new_empty((nodes, tiles, topk)), logits.new_empty((nodes, tiles))
    best_tokens = torch.empty_like(best_scores, dtype=torch.int32)
    tokens = rows.new_empty((len(rows), parents, topk))
    logprobs = logits.new_empty(tokens.shape)
    launch(
        _shortlist, (nodes, tiles),
        best_scores, best_tokens, masses, logits, logits.stride(0), rows, context, depth, parents,
        table.floats, table.ints,
        VOCAB=vocab, TILE=tile, TOPK=topk, num_warps=8,
    )  # fmt: skip
    launch(
        _merge_shortlists, (nodes,), best_scores, best_tokens, masses, tokens, logprobs,
        TILES=tiles, TOPK=topk, BLOCK=next_power_of_2(tiles * topk), num_warps=1,
    )  # fmt: skip
    return tokens, logprobs


def _tiling(vocab: int) -> tuple[int, int]:
    tile = min(4096, max(next_power_of_2(vocab), LANES.value))
    return tile, cdiv(vocab, tile)


@triton.jit
def uniforms(seed, position, tokens):
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    first = _mix(_mix(low ^ 0x9E3779B9) + position.to(tl.uint32))
    second = _mix(_mix(high ^ first) + low)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _mix(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _exponential(seed, position, tokens):
    u = uniforms(seed, position, tokens)
    # -log1p(-u): the second term undoes the rounding of 1 - u, which is exact from a half on.
    rest = 1 - u
    return (u - (1 - rest)) * (1 + u) - tl.log(rest)


@triton.jit
def _gumbel(seed, position, tokens):
    return -tl.log(_exponential(seed, position, tokens))


@triton.jit
def _weight(score, best, temperature):
    return tl.exp2((score - best) * (LOG2_E / temperature))


@triton.jit
def _race(weights, seed, position, tokens):
    """The noisy best's exponential, which takes one logarithm fewer, and its token."""
    odds = weights / _exponential(seed, position, tokens)
    best = tl.max(odds)  # two plain reductions cost less than one with indices
    return best, tl.min(tl.where(odds == best, tokens, 2**31 - 1))


@triton.jit
def _is_filtered(floats, ints):
    by_mass = (tl.load(floats + TOP_P) < 1) | (tl.load(floats + MIN_P) > 0)
    return (tl.load(floats + TEMPERATURE) > 0) & (by_mass | (tl.load(ints + TOP_K) > 0))


@triton.jit
def _is_edited(ints, has_mask):
    """Whether the scores may differ from the logits."""
    edits = tl.load(ints + PENALISED) | tl.load(ints + BIASES) | tl.load(ints + THINK_UNTIL)
    return (edits != 0) | (has_mask != 0)


@triton.jit
def _penalised(score, token, count, path, floats):
    """A `path` is a tree's drafts, the mask of those above a node, and the tree's width."""
    drafts, above, width = path
    for draft in range(1, width):
        count += tl.where(((above >> draft & 1) == 1) & (token == tl.load(drafts + draft)), 2, 0)
    repetition, generated = tl.load(floats + REPETITION), count // 2
    repeated = tl.where(score > 0, score / repetition, score * repetition)
    score = tl.where(count > 0, repeated, score) - tl.load(floats + FREQUENCY) * generated
    return score - tl.load(floats + PRESENCE) * (generated > 0)


@triton.jit
def _has_ended(path, ints):
    """Whether a draft on the path ends the reasoning."""
    drafts, above, width = path
    end, exit_ = tl.load(ints + THINK_END), tl.load(ints + THINK_EXIT)
    endings = tl.zeros([], tl.int32)
    for draft in range(1, width):
        token = tl.load(drafts + draft)
        endings += (((above >> draft & 1) == 1) & ((token == end) | (token == exit_))).to(tl.int32)
    return endings > 0


_PER_STEP = ["logits", "rows", "contexts", "depths", "width", "active"]


@triton.jit(do_not_specialize=[*_PER_STEP, "scores", "counts", "drafts", "ancestors", "words"])
def _summarise(
    logits, logits_stride, scores, peaks, summaries, rows, contexts, depths, width, floats, ints,
    active, drafts, ancestors, counts, bias_ids, bias_values, bias_until, bias_stride, words,
    VOCAB: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    node, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    first, nth = tile * TILE, tl.arange(0, TILE)  # apart, so that addresses share a register
    token, inside = first + nth, nth < VOCAB - first
    score = tl.load(logits + node * logits_stride + first + nth, inside, 0)
    tree = tl.program_id(0) // width
    row = tl.load(rows + tree).to(tl.int64)
    position = tl.load(contexts + tree) + tl.load(depths + node) + 1
    floats, ints = floats + row * FLOATS, ints + row * INTS
    temperature, filtered = tl.load(floats + TEMPERATURE), _is_filtered(floats, ints)
    has_mask, seed = tl.load(active + node), tl.load(ints + SEED)
    is_edited = _is_edited(ints, has_mask)
    is_sound = tl.sum(score * 0) == 0  # else NaN

    if is_edited:
        path = (drafts + tree * width, tl.load(ancestors + node), width)
        if tl.load(ints + PENALISED) != 0:
            count = tl.load(counts + row * VOCAB + first + nth, inside, 0)
            score = _penalised(score, token, count, path, floats)
        think_until = tl.load(ints + THINK_UNTIL)
        for bias in range(row * bias_stride, row * bias_stride + tl.load(ints + BIASES)):
            until = tl.load(bias_until + bias)
            holds = (position < until) | ((until == WHILE_REASONING) & (think_until > 0))
            score += tl.where(
                holds & (token == tl.load(bias_ids + bias)), tl.load(bias_values + bias), 0
            )
        if has_mask != 0:
            word = tl.load(words + node * ((VOCAB + 31) // 32) + first // 32 + nth // 32, inside, 0)
            score = tl.where((word >> nth % 32 & 1) == 1, score, -INF)
        if think_until > 0:
            within_budget = (position < think_until) | (token == tl.load(ints + THINK_END))
            is_free = tl.load(ints + HAS_GRAMMAR) == 0
            score = tl.where(tl.where(_has_ended(path, ints), is_free, within_budget), score, -INF)
        if filtered:
            tl.store(scores + node * VOCAB + first + nth, score, inside)
    score = tl.where(inside, tl.minimum(score, HUGE), -INF)

    peak = tl.max(score.reshape(TILE // LANES, LANES), 0)
    best, entry = tl.max(peak), node * tl.num_programs(1) + tile
    summary = summaries + entry * SUMMARY
    if (temperature > 0) & (best > -INF):
        weight = _weight(score, best, temperature)
        odds, winner = _race(weight, seed, position, token)
        noisy = tl.log(odds)
        if filtered:
            tl.store(summary + MASS, tl.sum(weight))
    else:
        noisy, winner = 0.0, tl.min(tl.where(score == best, token, VOCAB))
    if filtered:
        tl.store(peaks + entry * LANES + tl.arange(0, LANES), peak)
    tl.store(summary + BEST, tl.where(is_sound, best, INF))
    tl.store(summary + NOISY, noisy)
    tl.store(summary + WINNER, winner.to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=_PER_STEP)
def _draw(
    logits, logits_stride, scores, peaks, summaries, rows, contexts, depths, width, floats, ints,
    active, lists, chosen,
    VOCAB: tl.constexpr, TILE: tl.constexpr, TILES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    node, tile = tl.program_id(0).to(tl.int64), tl.arange(0, TILES)
    tree = tl.program_id(0) // width
    wait_for_inputs(PDL)
    tiles: tl.constexpr = (VOCAB + TILE - 1) // TILE
    summary = summaries + (node * tiles + tile) * SUMMARY
    bests = tl.load(summary + BEST, tile < tiles, -INF)
    noisy = tl.load(summary + NOISY, tile < tiles, 0)
    winners = tl.load(summary + WINNER, tile < tiles).to(tl.int32, bitcast=True)
    row = tl.load(rows + tree)
    floats, ints = floats + row * FLOATS, ints + row * INTS
    temperature, filtered = tl.load(floats + TEMPERATURE), _is_filtered(floats, ints)

    best = tl.max(bests)
    token = tl.where(best == INF, FAULT, NO_TOKEN)
    if tl.abs(best) < INF:
        tempered = (bests - best) / tl.where(temperature > 0, temperature, 1.0)
        token = tl.sum(tl.where(tile == tl.argmax(tempered + noisy, 0), winners, 0))
        if filtered:
            mass = tl.sum(tl.load(summary + MASS, bests > -INF, 0) * tl.exp(tempered))
            position = tl.load(contexts + tree) + tl.load(depths + node) + 1
            # As integers, since AMD's compiler cannot choose between pointers.
            own = (logits + node * logits_stride).to(tl.int64)
            if _is_edited(ints, tl.load(active + node)):
                own = (scores + node * VOCAB).to(tl.int64)
            lane, first = tl.arange(0, TILES * LANES), node * tiles * LANES
            peak = tl.load(peaks + first + lane, lane < tiles * LANES, -INF)
            token = _filter(
                token, own.to(scores.dtype), peak, lists + first, best, mass, position,
                floats, ints, VOCAB, TILE,
            )  # fmt: skip
    tl.store(chosen + node, token)


@triton.jit
def _filter(
    token, scores, peaks, listed, best, mass, position, floats, ints,
    VOCAB: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The noisy best token that the filters keep. `listed` is room for a list of lanes."""
    temperature, seed = tl.load(floats + TEMPERATURE), tl.load(ints + SEED)
    limits = (tl.load(ints + TOP_K), tl.load(floats + TOP_P), mass, tl.load(floats + MIN_P))
    score = tl.load(scores + token)
    while score < best:
        is_rejected = _peaks_reject(score, peaks, best, temperature, limits)
        if is_rejected:  # so is much above it, which need not be read
            above = best
            for _ in range(BISECTIONS):
                middle = score / 2 + above / 2
                rises = _peaks_reject(middle, peaks, best, temperature, limits) & (middle < best)
                score, above = tl.where(rises, middle, score), tl.where(rises, above, middle)
        lanes = _list_lanes(peaks > score, listed, TILE)
        if not is_rejected:
            counts = tl.zeros([LANES, TILE // LANES], tl.int32)
            masses = tl.zeros([LANES, TILE // LANES], tl.float32)
            for start in range(0, lanes, LANES):
                _ids, others = _read_lanes(scores, listed + start, lanes - start, VOCAB, TILE)
                counts += (others > score).to(tl.int32)
                masses += tl.where(others > score, _weight(others, best, temperature), 0)
            is_rejected = _is_full(tl.sum(counts), tl.sum(masses), limits)
        if is_rejected:
            record = 0.0
            for start in range(0, lanes, LANES):
                ids, others = _read_lanes(scores, listed + start, lanes - start, VOCAB, TILE)
                weights = tl.where(others > score, _weight(others, best, temperature), 0)
                odds, winner = _race(weights, seed, position, ids)
                token, record = tl.where(odds > record, winner, token), tl.maximum(odds, record)
        score = tl.where(is_rejected, tl.load(scores + token), best)
    return token


@triton.jit
def _peaks_reject(score, peaks, best, temperature, limits):
    """Whether `score` fails min-p, or the peaks above it are by themselves enough to reject it."""
    mass = tl.sum(tl.where(peaks > score, _weight(peaks, best, temperature), 0))
    is_full = _is_full(tl.sum((peaks > score).to(tl.int32)), mass, limits)
    return is_full | ((score - best) / temperature < tl.log(limits[3]))


@triton.jit
def _is_full(count, mass, limits):
    """Whether top-k or top-p keeps nothing below some tokens, of this count and mass."""
    top_k, top_p, whole, _ = limits
    return ((top_k > 0) & (count >= top_k)) | ((top_p < 1) & (mass >= top_p * whole))


@triton.jit
def _list_lanes(wanted, listed, TILE: tl.constexpr):
    """Lists the first token of each wanted lane, and gives their count."""
    lane, wanted = tl.arange(0, wanted.shape[0]), wanted.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(wanted) - 1, lane // LANES * TILE + lane % LANES, wanted != 0)
    tl.debug_barrier()
    return tl.sum(wanted)


@triton.jit
def _read_lanes(scores, listed, count, VOCAB: tl.constexpr, TILE: tl.constexpr):
    """The tokens and scores of a tile's worth of the listed lanes."""
    first = tl.load(listed + tl.arange(0, LANES), tl.arange(0, LANES) < count, VOCAB)
    ids = first[:, None] + tl.arange(0, TILE // LANES)[None, :] * LANES
    return ids, tl.minimum(tl.load(scores + ids, ids < VOCAB, -INF), HUGE)


@triton.jit(do_not_specialize=["rows", "contexts", "depth", "parents"])
def _shortlist(
    best_scores, best_tokens, masses, logits, logits_stride, rows, contexts, depth, parents,
    floats, ints, VOCAB: tl.constexpr, TILE: tl.constexpr, TOPK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    node, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = tile * TILE + tl.arange(0, TILE)
    score = tl.load(logits + node * logits_stride + token, token < VOCAB, 0)
    tree = tl.program_id(0) // parents
    row = tl.load(rows + tree)
    temperature = tl.load(floats + row * FLOATS + TEMPERATURE)
    if temperature > 0:
        seed, position = tl.load(ints + row * INTS + SEED), tl.load(contexts + tree) + depth
        score = score / temperature + _gumbel(seed, position, token)
    score = tl.where(score > -HUGE, tl.minimum(score, HUGE), -HUGE)  # NaN counts as lowest
    score = tl.where(token < VOCAB, score, -INF)

    entry = node * tl.num_programs(1) + tile
    for rank in range(TOPK):
        best, winner = tl.max(score, 0, return_indices=True)
        if rank == 0:
            tl.store(masses + entry, tl.sum(tl.exp(score - best)))
        tl.store(best_scores + entry * TOPK + rank, best)
        tl.store(best_tokens + entry * TOPK + rank, tile * TILE + winner)
        score = tl.where(token == tile * TILE + winner, -INF, score)


@triton.jit
def _merge_shortlists(
    best_scores, best_tokens, masses, tokens, logprobs,
    TILES: tl.constexpr, TOPK: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    node, entry = tl.program_id(0), tl.arange(0, BLOCK)
    inside = entry < TILES * TOPK
    score = tl.load(best_scores + node * TILES * TOPK + entry, inside, -INF)
    token = tl.load(best_tokens + node * TILES * TOPK + entry, inside)
    mass = tl.load(masses + node * TILES + entry // TOPK, inside & (entry % TOPK == 0), 0)
    top = tl.max(score)
    log_mass = tl.log(tl.sum(mass * tl.exp(score - top)))
    for rank in range(TOPK):
        best, winner = tl.max(score, 0, return_indices=True)
        logprob = tl.minimum(tl.maximum(best - top - log_mass, LOWEST_DRAFT_SCORE), 0.0)
        tl.store(tokens + node * TOPK + rank, tl.sum(tl.where(entry == winner, token, 0)))
        tl.store(logprobs + node * TOPK + rank, logprob)
        score = tl.where(entry == winner, -INF, score)
