"""Choosing each token's experts, and gathering each expert's tokens.

A pick is one of a token's experts, routed or shared. Picks are numbered token by token, and the
experts' intermediate results have a row for each.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.matmul.tiles import SMALLEST_BLOCK, block_for, bucket, has_one_tile
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.weights import Moe

# Ranks are compared as integers, which order NaNs too. These two lie below every expert's.
TAKEN = tl.constexpr(-(2**31) + 1)
DROPPED = tl.constexpr(-(2**31) + 2)

PICKS_AT_ONCE = 256


class Routes(NamedTuple):
    """Picks in blocks that share an expert. A few tokens need no sorting, and have no `order`."""

    experts: Tensor  # [tokens, picks]: an index into this rank's stack, or -1
    weights: Tensor  # float32 [tokens, picks]
    block: int  # the most picks in one
    expected_blocks: int
    shared: int  # how many experts, at the end of the stack, every token picks
    order: Tensor | None = None  # [blocks, block]: picks
    blocks: Tensor | None = None  # [blocks, 2]: the expert, and how many picks; the empty come last
    # [2]: how many blocks are not empty, and how many of the first are the last shared expert's
    filled: Tensor | None = None


def route(
    logits: Tensor,
    layer: Moe,
    live: Tensor,
    token_ids: Tensor | None = None,
    in_place: bool = False,
) -> Routes:
    """`logits` is float32 [splits, tokens, routed experts], still to be summed."""
    stack, (_, tokens, routed) = len(layer.held) + layer.shared, logits.shape
    counts = _new_counts(logits, stack, tokens) if is_sorted(tokens) else None
    each = bucket(tokens) * layer.router.top_k / routed
    picks = choose(logits, layer, live, counts, token_ids)
    return in_blocks(*picks, counts, each, len(layer.held), layer.shared, in_place)


def _new_counts(like: Tensor, stack: int, tokens: int) -> Tensor:
    """With many tokens each count has a cache line, since the atomics on one line take turns."""
    apart = 32 if tokens > 1024 else 1
    return like.new_empty((bucket(stack), apart), dtype=torch.int32)[:, 0]


def is_sorted(tokens: int) -> bool:
    return tokens > SMALLEST_BLOCK or has_one_tile(platform())


def choose(
    logits: Tensor,
    layer: Moe,
    live: Tensor,
    counts: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`Routes.experts` and `Routes.weights`. It clears `counts` on the way."""
    router, stack = layer.router, len(layer.held) + layer.shared
    splits, tokens, routed = logits.shape
    picks = router.top_k + layer.shared
    experts = logits.new_empty((tokens, picks), dtype=torch.int32)
    weights = logits.new_empty((tokens, picks))
    groups = router.groups if router.top_groups < router.groups else 1
    # Ranks take turns at the shared experts, unless a token's place in the batch must not matter.
    parts = 1 if platform().invariant else layer.shared_tokens.count
    launch(
        _choose, (tokens,), logits, router.bias, live, experts, weights, counts,
        router.by_token, None if router.by_token is None else token_ids,
        router.scale, layer.held.start, len(layer.held),
        layer.shared_tokens.index, parts,
        splits, groups, routed // groups, router.top_groups, router.top_k, layer.shared,
        router.sigmoid, router.root_softplus, router.normalise, bucket(stack),
        0 if counts is None else counts.stride(0), num_warps=1,
    )  # fmt: skip
    return experts, weights


def in_blocks(
    experts: Tensor,
    weights: Tensor,
    counts: Tensor | None,
    each: float,
    held: int,
    shared: int = 0,
    in_place: bool = False,
) -> Routes:
    """Even routing would give `each` tokens to an expert. `counts` is zeros, where `is_sorted`."""
    block = block_for(each, platform(), in_place)
    expected = int(held * max(min(each, 1), each / block)) + shared
    routes = Routes(experts, weights, block, max(expected, 1), shared)
    if counts is None:
        return routes._replace(block=SMALLEST_BLOCK)
    return _sort(routes, counts, held + shared)


def blocks_of(
    routes: Routes | None, rows: int, tokens: int
) -> tuple[int, int, tuple[Tensor | None, Tensor | None]]:
    """How many blocks of `tokens` a matmul has, the picks to search for each, and its tables."""
    if routes is None:
        return -(-rows // tokens), 0, (None, None)
    if routes.order is None:
        return rows, routes.experts.shape[1], (routes.experts, None)
    return routes.order.shape[0], 0, (routes.order, routes.blocks)


def _sort(routes: Routes, counts: Tensor, stack: int) -> Routes:
    """A block's order varies from run to run, but no pick's result depends on it."""
    experts, block, picks = routes.experts, routes.block, routes.experts.numel()
    most = min(picks, (picks + stack * (block - 1)) // block)
    places = torch.empty_like(experts)
    order, blocks = experts.new_empty((most, block)), experts.new_empty((most, 2))
    filled = experts.new_empty(2)
    grid = (-(-picks // PICKS_AT_ONCE),)
    launch(_count, grid, experts, counts, places, picks, counts.stride(0), PICKS_AT_ONCE)
    launch(
        _place, (grid[0] + -(-most // 16),), experts, counts, places, order, blocks, filled,
        picks, most, stack - 1 if routes.shared else -1,
        block, len(counts), counts.stride(0), PICKS_AT_ONCE,
    )  # fmt: skip
    return routes._replace(order=order, blocks=blocks, filled=filled)


@triton.jit
def _comparable(x):
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), DROPPED + 1)


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))  # adding 1 to a very small number would lose its digits
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def _in_best_groups(ranking, group, GROUPS: tl.constexpr, KEEP: tl.constexpr, TWO: tl.constexpr):
    score = tl.max(ranking, 1)
    if TWO:
        best = ranking == score[:, None]
        second = tl.max(tl.where(best, -float("inf"), ranking), 1)
        score += tl.where(tl.sum(best.to(tl.int32), 1) > 1, score, second)
    key = tl.where(group < GROUPS, _comparable(score), TAKEN)
    tied = (key[None, :] == key[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((key[None, :] > key[:, None]) | tied).to(tl.int32), 1) < KEEP


@triton.jit(do_not_specialize=["first_held", "held", "part", "parts"])
def _choose(
    logits, bias, live, experts, weights, counts, by_token, token_ids,
    scale, first_held, held, part, parts,
    SPLITS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
    SIGMOID: tl.constexpr, ROOT_SOFTPLUS: tl.constexpr, NORMALISE: tl.constexpr,
    COUNTS: tl.constexpr, APART: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    token, tokens = tl.program_id(0), tl.num_programs(0)
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    member = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))
    expert = group[:, None] * GROUP_SIZE + member[None, :]
    real = (group[:, None] < GROUPS) & (member[None, :] < GROUP_SIZE)
    ranking = tl.zeros(expert.shape, tl.float32)
    if bias is not None:
        ranking = tl.load(bias + expert, real)
    wait_for_inputs(PDL)
    is_live = tl.load(live + token)
    scores = tl.zeros(expert.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        scores += tl.load(logits + (split * tokens + token) * (GROUPS * GROUP_SIZE) + expert, real)
    if ROOT_SOFTPLUS:
        scores = tl.sqrt(_softplus(scores))
    elif SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.where(real, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranking = tl.where(real, ranking + scores, -float("inf"))
    key = _comparable(ranking)
    if GROUPS > 1:
        kept = _in_best_groups(ranking, group, GROUPS, TOP_GROUPS, bias is not None)
        key = tl.where(kept[:, None], key, DROPPED)
    key = tl.where(real, key, TAKEN)

    # Flat, so that each maximum is one instruction across the warp.
    key, scores, place = tl.ravel(key), tl.ravel(scores), tl.arange(0, key.numel)
    pick = tl.arange(0, triton.next_power_of_2(TOP_K + SHARED))
    chosen = tl.zeros(pick.shape, tl.int32)
    if by_token is not None:
        token_id = tl.maximum(tl.load(token_ids + token), 0)
        chosen = tl.load(by_token + token_id * TOP_K + pick, is_live & (pick < TOP_K), 0)
    else:
        for k in range(TOP_K):
            best = tl.min(tl.where(key == tl.max(key), place, place.numel))
            chosen = tl.where(pick == k, best, chosen)
            key = tl.where(place == best, TAKEN, key)
    is_routed = pick < TOP_K
    weight = tl.where(is_routed, tl.gather(scores, chosen, 0), 0)
    chosen = chosen // member.numel * GROUP_SIZE + chosen % member.numel - first_held
    if NORMALISE:
        weight /= tl.sum(weight) + 1e-20

    ours = tl.where(is_routed, (chosen >= 0) & (chosen < held), token % parts == part) & is_live
    chosen = tl.where(is_routed, chosen, held + pick - TOP_K)
    at = token * (TOP_K + SHARED) + pick
    tl.store(experts + at, tl.where(ours, chosen, -1), pick < TOP_K + SHARED)
    tl.store(weights + at, tl.where(is_routed, weight * scale, 1), pick < TOP_K + SHARED)
    if counts is not None:  # the first program clears them for `_count`
        index = tl.arange(0, COUNTS)
        tl.store(counts + index * APART, 0, token * COUNTS + index < COUNTS)


@triton.jit(do_not_specialize=["picks"])
def _count(
    experts, counts, places, picks, APART: tl.constexpr, PICKS: tl.constexpr, PDL: tl.constexpr
):
    start_next(PDL)
    wait_for_inputs(PDL)
    pick = tl.program_id(0) * PICKS + tl.arange(0, PICKS)
    expert = tl.load(experts + pick, pick < picks, -1)
    place = tl.atomic_add(counts + expert * APART, 1, expert >= 0, sem="relaxed")
    tl.store(places + pick, place, expert >= 0)


@triton.jit(do_not_specialize=["picks", "most", "last_shared"])
def _place(
    experts, counts, places, order, blocks, filled, picks, most, last_shared,
    BLOCK: tl.constexpr, COUNTS: tl.constexpr, APART: tl.constexpr, PICKS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The first programs fill `order`, and the rest `blocks`.

    The last expert goes first. Shared experts' blocks read the same weights over and over, and at
    the end of a matmul they would leave the memory idle.
    """
    start_next(PDL)
    wait_for_inputs(PDL)
    count = tl.load(counts + (COUNTS - 1 - tl.arange(0, COUNTS)) * APART)
    needed = tl.cdiv(count, BLOCK)
    end = tl.cumsum(needed)
    past_picks = tl.program_id(0) - tl.cdiv(picks, PICKS)
    if past_picks < 0:
        pick = tl.program_id(0) * PICKS + tl.arange(0, PICKS)
        expert = tl.load(experts + pick, pick < picks, -1)
        place = tl.load(places + pick, pick < picks)
        first = tl.gather(end - needed, COUNTS - 1 - tl.maximum(expert, 0), 0)
        tl.store(order + first * BLOCK + place, pick, expert >= 0)
    else:
        block = past_picks * 16 + tl.arange(0, 16)
        owner = tl.minimum(tl.sum((end[None, :] <= block[:, None]).to(tl.int32), 1), COUNTS - 1)
        left = tl.gather(count + (end - needed) * BLOCK, owner, 0) - block * BLOCK
        tl.store(blocks + 2 * block, COUNTS - 1 - owner, block < most)
        tl.store(blocks + 2 * block + 1, tl.minimum(tl.maximum(left, 0), BLOCK), block < most)
        tl.store(filled, tl.max(end), past_picks == 0)
        shared_picks = tl.load(counts + last_shared * APART, last_shared >= 0, 0)
        tl.store(filled + 1, tl.cdiv(shared_picks, BLOCK), past_picks == 0)
