"""Absorbed MLA for trees on Hopper, in Gluon: `decode._attend` at DeepSeek's sizes.

Four warps only copy, since even an asynchronous copy holds up the warp that asks for it. A tensor
core wants 64 rows on its left. With 64 rows of queries they go there, and two groups of warps
split the value's channels. With 16, the keys go there, and one group does everything.

`hopper_mla_packed` has the parts that read an FP8 cache.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda.libdevice import fast_log2f

from rorqual.config.cache import CacheFormat
from rorqual.ops.attention.decode import PER_STEP, Heads
from rorqual.ops.attention.hopper_mla_packed import (
    FP8_LAYOUT,
    add_values,
    copy_packed,
    fetch_packed,
    latent_scores,
    split_queries,
    store_widened,
)
from rorqual.ops.attention.split_kv import (
    LOG2_E,
    LOWEST,
    KvSplits,
    count_programs,
    first_split,
    first_token_of,
    record_span,
    split_bounds,
    split_index,
    tile_keys,
    visible_keys,
)
from rorqual.ops.batch import Bundles, ForwardBatch, Trees
from rorqual.ops.bundles import past_prefixes
from rorqual.ops.runtime.async_copies import copy_gathered
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs

TILE, RANK, ROTARY = gl.constexpr(64), gl.constexpr(512), gl.constexpr(64)
SLOT = RANK + ROTARY
PACKED_SLOT = gl.constexpr(CacheFormat(fp8=True).latent(RANK.value, ROTARY.value).width)
_ALONE, _PREFIXES, _RESTS = map(gl.constexpr, range(3))  # a launch's ROLE
# The time of a rest's block over a key, where a prefix's is 1: with a plain cache, and with FP8.
_NARROW_COSTS, _WIDE_COSTS = (0.85, 0.55), (0.85, 0.85)


class _Sharing(NamedTuple):
    """What two launches side by side divide the processors by."""

    balance: Tensor | None = None  # see `Bundles`
    rest_cost: float = 0.0  # of a key, where a prefix's is 1
    prefix_blocks: int = 0


def attend_trees(
    q: Tensor, heads: Heads, cache: Tensor, batch: ForwardBatch, trees: Trees
) -> KvSplits:
    """`q` is contiguous."""
    return _launch(q, heads, cache, batch, trees, _Sharing(), _ALONE)


def attend_bundles(
    q: Tensor, heads: Heads, cache: Tensor, batch: ForwardBatch, bundles: Bundles
) -> tuple[KvSplits, KvSplits]:
    """The splits of the rests, and those of the prefixes.

    Memory bounds the first and arithmetic the second, so they run at once on different processors.
    """
    (prefixes, rests, balance), past = bundles, past_prefixes(batch, bundles)
    blocks, _ = _blocks(heads, batch, prefixes)
    rest_blocks, rest_rows = _blocks(heads, past, rests)
    costs = _NARROW_COSTS if rest_rows == 16 else _WIDE_COSTS
    sharing = _Sharing(balance, costs[cache.element_size() == 1] * rest_blocks / blocks, blocks)
    shared = _launch(q, heads, cache, batch, prefixes, sharing, _PREFIXES)
    return _launch(q, heads, cache, past, rests, sharing, _RESTS), shared


def _blocks(heads: Heads, batch: ForwardBatch, trees: Trees) -> tuple[int, int]:
    """How many blocks a tree's queries take, and the rows in each."""
    count, width = trees.masks.shape
    rows = width * heads.queries
    # With few trees, small blocks reach more processors.
    few = trees is batch.trees and next_power_of_2(count) * rows <= 64
    fixed = platform().invariant  # the two blocks sum differently
    block = 16 if (few or rows <= 16) and not fixed else 64
    return cdiv(rows, block), block


def _launch(
    q: Tensor,
    heads: Heads,
    cache: Tensor,
    batch: ForwardBatch,
    trees: Trees,
    sharing: _Sharing,
    role: gl.constexpr,
) -> KvSplits:
    (count, width), (blocks, rows) = trees.masks.shape, _blocks(heads, batch, trees)
    # A lone token leaves the next kernel a processor for each head, to load its weights meanwhile.
    spared = heads.queries if count == width == 1 and heads.queries <= 16 else 0
    programs = count_programs(trees, max(1, (platform().processors - spared) // blocks))
    splits = KvSplits.empty(trees, programs, heads.queries, heads.dim, q)
    launch(
        _attend_hopper, (blocks, programs),
        q, cache, batch.page_table, batch.page_table.stride(0),
        trees.rows, trees.context, trees.masks, trees.firsts, count, width, trees.window,
        q.shape[0], *splits, *sharing,
        heads.softmax_scale * LOG2_E,
        HEADS=heads.queries, PAGE=batch.page_size, ROWS=rows, FIXED=platform().invariant,
        ROLE=role.value, num_warps=4,
        maxnreg=176 if rows == 16 and cache.element_size() == 1 else 168,
    )  # fmt: skip
    return splits


@gluon.jit(do_not_specialize=[*PER_STEP, "prefix_blocks"])
def _attend_hopper(
    q, cache, page_table, table_stride, rows, contexts, masks, firsts, trees, width, window,
    tokens, outputs, log_masses, spans, balance, rest_cost, prefix_blocks, scale,
    HEADS: gl.constexpr, PAGE: gl.constexpr, ROWS: gl.constexpr, FIXED: gl.constexpr,
    ROLE: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """The prefixes' launch lets the rests' start only once their inputs are ready. So that one need
    not wait for the first until it ends."""
    FOLLOWS: gl.constexpr = ROLE == _RESTS
    if ROLE != _PREFIXES:
        start_next(PDL)
    each = gl.arange(0, 128, gl.BlockedLayout([4], [32], [4], [0]))
    if FIXED:  # its context may hold this step's tokens, and its trees may be new
        wait_for_inputs(PDL)
    programs = gl.num_programs(1)
    if ROLE != _ALONE:
        programs = _share_of_programs(balance, rest_cost, prefix_blocks, ROLE)
    tree, start, run = first_split(contexts, trees, window, each, TILE, FIXED, programs)
    if tree >= trees:
        if gl.program_id(1) == 0:  # none has work, but the next kernel counts on this one's wait
            wait_for_inputs(PDL)
        return
    if FIXED:
        context, seen = gl.load(contexts + tree), _seen(masks, tree, width)
        if split_bounds(context, seen, window, start, run, TILE, FIXED)[1] == 0:
            return
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    dtype: gl.constexpr = q.dtype.element_ty
    PACKED: gl.constexpr = cache.dtype.element_ty == gl.uint8
    STAYS_PACKED: gl.constexpr = PACKED and ROWS == 16
    STAGES: gl.constexpr = 3 if STAYS_PACKED else 2
    if STAYS_PACKED:
        latents = gl.allocate_shared_memory(gl.float16, [STAGES, TILE, RANK // 2], SHARED)
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scales = gl.allocate_shared_memory(gl.float32, [STAGES, TILE], PLAIN)
    else:
        latents = gl.allocate_shared_memory(dtype, [STAGES, TILE, RANK], SHARED)
    rotaries = gl.allocate_shared_memory(dtype, [STAGES, TILE, ROTARY], SHARED)
    plain = gl.allocate_shared_memory(dtype, [ROWS, RANK], SHARED)
    rotated = gl.allocate_shared_memory(dtype, [ROWS, ROTARY], SHARED)
    BY_KEY: gl.constexpr = gl.NVMMASharedLayout(2 * ROWS, 16)
    weights = gl.allocate_shared_memory(latents.dtype, [TILE, ROWS], BY_KEY)
    # The queries' barriers come after those of the keys' stages.
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES + 1, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES + 1, 1], mbarrier.MBarrierLayout())
    for buffer in gl.static_range(STAGES + 1):
        mbarrier.init(loaded.index(buffer), 1 if PACKED and ROWS > 16 and buffer < STAGES else 128)
        mbarrier.init(freed.index(buffer), 1 if ROWS == 16 else 2)
    buffers = (latents, rotaries, plain, rotated, loaded, freed)
    work = (tree, start, run, trees, width, window, contexts, masks)
    sources = (q, firsts, tokens, cache, page_table, table_stride, rows, spans)
    if STAYS_PACKED:
        terms = gl.allocate_shared_memory(gl.float8e4nv, [2 * ROWS, RANK], FP8_LAYOUT)
        buffers += (scales,)  # type: ignore[assignment]
        gl.warp_specialize(
            [
                (
                    _compute_packed,
                    (buffers, weights, terms, work, outputs, log_masses, scale, HEADS),
                ),
                (_load, (buffers, work, sources, HEADS, PAGE, FIXED, FOLLOWS, PDL)),
            ],
            [4],
            [88],
        )
    elif ROWS == 16:
        gl.warp_specialize(
            [
                (_compute_narrow, (buffers, weights, work, outputs, log_masses, scale, HEADS)),
                (_load, (buffers, work, sources, HEADS, PAGE, FIXED, FOLLOWS, PDL)),
            ],
            [4],
            [64],
        )
    else:
        decays = gl.allocate_shared_memory(
            gl.float32, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])
        )
        scored = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(scored, 1)
        softmax, results = (weights, decays, scored), (outputs, log_masses)
        gl.warp_specialize(
            [
                (_compute_wide, (buffers, softmax, work, results, scale, HEADS, 0, FIXED)),
                (_compute_wide, (buffers, softmax, work, results, scale, HEADS, 1, FIXED)),
                (_load, (buffers, work, sources, HEADS, PAGE, FIXED, FOLLOWS, PDL)),
            ],
            [4, 4],
            [160, 120] if PACKED else [192, 64],
        )


@gluon.jit
def _share_of_programs(balance, rest_cost, prefix_blocks, ROLE: gl.constexpr):
    """For each block of queries. The others leave at once, to make room for the other launch."""
    blocks, bundles = gl.num_programs(0), gl.load(balance + 1).to(gl.int32)
    processors = blocks * gl.num_programs(1)
    ours = (processors / (1 + gl.load(balance) * rest_cost) / prefix_blocks).to(gl.int32) + 1
    # With as many programs each, the bundles of one prefix read it together, from the L2 cache.
    if (bundles > 0) & (3 * bundles <= ours) & (2 * ours * prefix_blocks <= processors):
        ours = (ours + bundles // 2) // bundles * bundles
    if ROLE == _RESTS:
        ours = (processors - ours * prefix_blocks) // blocks
    return gl.minimum(gl.maximum(ours, 1), gl.num_programs(1))


@gluon.jit
def _load(
    buffers, work, sources,
    HEADS: gl.constexpr, PAGE: gl.constexpr, FIXED: gl.constexpr, FOLLOWS: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    """Only the window and the queries can still be in the making, so the rest is read early."""
    latents, rotaries, plain, rotated, loaded, freed = buffers[:6]
    STAGES: gl.constexpr = latents.shape[0]
    tree, start, run, trees, width, window, contexts, masks = work
    q, firsts, tokens, cache, page_table, table_stride, rows, spans = sources
    COPY: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    row = gl.program_id(0) * plain.shape[0] + gl.arange(0, plain.shape[0], COPY)[:, None]
    lanes = gl.arange(0, TILE, COPY)[:, None]
    begin, step, split = gl.program_id(1) * run, 0, 0
    while (tree < trees) & (start < begin + run):
        context = gl.load(contexts + tree)
        pages = page_table + gl.load(rows + tree).to(gl.int64) * table_stride
        seen = _seen(masks, tree, width)
        first, last, tiles = split_bounds(context, seen, window, start, run, TILE, FIXED)
        index, wanted = tile_keys(first, lanes, context, seen, TILE, FIXED)
        page = gl.load(pages + index // PAGE, wanted, 0)
        for tile in range(first, last):
            index, wanted = tile_keys(tile, lanes, context, seen, TILE, FIXED)
            slot, stage = (page * PAGE + index % PAGE).to(gl.int64), step % STAGES
            # A tile ahead: after the copy, this load would queue behind all of it.
            ahead, needed = tile_keys(tile + 1, lanes, context, seen, TILE, FIXED)
            page = gl.load(pages + ahead // PAGE, needed, 0)
            if tile == tiles - 1:
                wait_for_inputs(PDL and not FOLLOWS)
            latent, rotary = latents.index(stage), rotaries.index(stage)
            if latents.shape[2] < RANK:
                mbarrier.wait(freed.index(stage), (step // STAGES & 1) ^ 1)
                source, scale = cache + slot * PACKED_SLOT, buffers[6].index(stage)
                copy_packed(latent, rotary, scale, source, wanted, loaded.index(stage))
            elif cache.dtype.element_ty != gl.uint8:
                mbarrier.wait(freed.index(stage), (step // 2 & 1) ^ 1)
                _copy(latent, rotary, cache + slot * SLOT, wanted, loaded.index(stage))
            else:
                entries = fetch_packed(latent, rotary, cache + slot * PACKED_SLOT, wanted)
                mbarrier.wait(freed.index(stage), (step // 2 & 1) ^ 1)
                store_widened(latent, rotary, entries, loaded.index(stage))
            step += 1
            if tile == first:
                query = first_token_of(firsts, tree, width) * HEADS + row
                exists = (row < width * HEADS) & (query < tokens * HEADS)
                mbarrier.wait(freed.index(STAGES), (split & 1) ^ 1)
                wait_for_inputs(PDL and not FOLLOWS)
                _copy(plain, rotated, q + query * SLOT, exists, loaded.index(STAGES))
        record_span(spans, tree, context, seen, start, tiles, run, TILE, FIXED)
        tree, start, split = tree + 1, start + tiles, split + 1
    wait_for_inputs(PDL and FOLLOWS)


@gluon.jit
def _copy(latent, rotary, source, wanted, loaded):
    """Starts copying rows of 512 + 64 channels. Those not wanted become zeros."""
    CHANNELS: gl.constexpr = gl.SliceLayout(0, source.type.layout)
    channel, turn = gl.arange(0, RANK, CHANNELS), RANK + gl.arange(0, ROTARY, CHANNELS)
    copy_gathered(latent, source + channel[None, :], wanted)
    copy_gathered(rotary, source + turn[None, :], wanted)
    async_copy.mbarrier_arrive(loaded, increment_count=False)


@gluon.jit
def _seen(masks, tree, width):
    node = gl.arange(0, 64, gl.BlockedLayout([2], [32], [4], [0]))
    return gl.reduce_or(gl.load(masks + tree * width + node, node < width, 0), 0)


@gluon.jit
def _compute_narrow(buffers, weights, work, outputs, log_masses, scale, HEADS: gl.constexpr):
    latents, rotaries, plain, rotated, loaded, freed = buffers
    tree, start, run, trees, width, window, contexts, masks = work
    ROWS: gl.constexpr = plain.shape[0]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    row = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, MMA))
    lanes = gl.arange(0, TILE, gl.SliceLayout(1, MMA))[:, None]
    begin, step, split = gl.program_id(1) * run, 0, 0
    while (tree < trees) & (start < begin + run):
        context = gl.load(contexts + tree)
        mask = gl.load(masks + tree * width + row // HEADS, row < width * HEADS, 0)
        first, last, tiles = split_bounds(context, 0, window, start, run, TILE, False)
        top = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, MMA))
        masses = gl.zeros([TILE, ROWS], gl.float32, MMA)
        total = gl.zeros([RANK, ROWS], gl.float32, MMA)
        mbarrier.wait(loaded.index(latents.shape[0]), split & 1)
        for tile in range(first, last):
            latent, rotary = latents.index(step % 2), rotaries.index(step % 2)
            mbarrier.wait(loaded.index(step % 2), step // 2 & 1)
            score = _scores(latent, plain, rotary, rotated, MMA) * scale
            if tile >= context // TILE:
                visible = visible_keys(tile, lanes, context, mask[None, :], TILE, False)
                score = gl.where(visible, score, -float("inf"))
            new_top = gl.maximum(top, gl.max(score, 0))
            weight, decay = gl.exp2(score - new_top[None, :]), gl.exp2(top - new_top)
            top, masses = new_top, masses * decay[None, :] + weight
            weights.store(weight.to(plain.dtype))
            total *= decay[None, :]
            fence_async_shared()
            tl.debug_barrier()
            total = warpgroup_mma(latent.permute((1, 0)), weights, total)
            mbarrier.arrive(freed.index(step % 2))
            step += 1

        mass = gl.sum(masses, 0)
        total *= (1 / gl.where(mass == 0, 1.0, mass))[None, :]
        plain.permute((1, 0)).store(total.to(plain.dtype))
        offset = split_index(tree, False) * width * HEADS
        _write(plain, freed, outputs + offset * RANK, width * HEADS)
        gl.store(log_masses + offset + row, top + fast_log2f(mass), row < width * HEADS)
        tree, start, split = tree + 1, start + tiles, split + 1


@gluon.jit
def _compute_packed(buffers, weights, terms, work, outputs, log_masses, scale, HEADS: gl.constexpr):
    """A key's scale joins its weight. The running maximum covers both, so float16 holds them."""
    latents, rotaries, plain, rotated, loaded, freed, scales = buffers
    tree, start, run, trees, width, window, contexts, masks = work
    ROWS: gl.constexpr = plain.shape[0]
    STAGES: gl.constexpr = latents.shape[0]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    row = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, MMA))
    lanes = gl.arange(0, TILE, gl.SliceLayout(1, MMA))[:, None]
    begin, step, split = gl.program_id(1) * run, 0, 0
    while (tree < trees) & (start < begin + run):
        context = gl.load(contexts + tree)
        mask = gl.load(masks + tree * width + row // HEADS, row < width * HEADS, 0)
        first, last, tiles = split_bounds(context, 0, window, start, run, TILE, False)
        top = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, MMA))
        masses = gl.zeros([TILE, ROWS], gl.float32, MMA)
        evens = gl.zeros([RANK // 2, ROWS], gl.float32, MMA)
        odds = gl.zeros([RANK // 2, ROWS], gl.float32, MMA)
        mbarrier.wait(loaded.index(STAGES), split & 1)
        by_row = gl.convert_layout(split_queries(plain, terms), gl.SliceLayout(0, MMA))
        fence_async_shared()
        tl.debug_barrier()
        for tile in range(first, last):
            stage, zeros = step % STAGES, gl.zeros([TILE, ROWS], gl.float32, MMA)
            mbarrier.wait(loaded.index(stage), step // STAGES & 1)
            fence_async_shared()
            turned = warpgroup_mma(
                rotaries.index(stage), rotated.permute((1, 0)), zeros, use_acc=False, is_async=True
            )
            by_key = gl.maximum(scales.index(stage).load(gl.SliceLayout(1, MMA)), 1e-30)[:, None]
            score = latent_scores(latents.index(stage), terms, MMA)
            score = (score * by_key * by_row[None, :] + warpgroup_mma_wait(0, (turned,))) * scale
            if tile >= context // TILE:
                visible = visible_keys(tile, lanes, context, mask[None, :], TILE, False)
                score = gl.where(visible, score, -float("inf"))
            new_top = gl.maximum(top, gl.max(score + fast_log2f(by_key), 0))
            weight, decay = gl.exp2(score - new_top[None, :]), gl.exp2(top - new_top)[None, :]
            top, masses = new_top, masses * decay + weight
            weights.store((weight * by_key).to(gl.float16))
            evens, odds = evens * decay, odds * decay
            fence_async_shared()
            tl.debug_barrier()
            evens, odds = add_values(latents.index(stage), weights, evens, odds)
            mbarrier.arrive(freed.index(stage))
            step += 1

        mass = gl.sum(masses, 0)
        inverse = (1 / gl.where(mass == 0, 1.0, mass))[None, :]
        total = gl.join((evens * inverse).to(plain.dtype), (odds * inverse).to(plain.dtype))
        plain.store(total.permute(1, 0, 2).reshape(ROWS, RANK))
        offset = split_index(tree, False) * width * HEADS
        _write(plain, freed, outputs + offset * RANK, width * HEADS)
        gl.store(log_masses + offset + row, top + fast_log2f(mass), row < width * HEADS)
        tree, start, split = tree + 1, start + tiles, split + 1


@gluon.jit
def _compute_wide(
    buffers, softmax, work, results, scale,
    HEADS: gl.constexpr, GROUP: gl.constexpr, FIXED: gl.constexpr,
):  # fmt: skip
    """Group 0 does the softmax for both, and divides by the mass as part of the last tile's.

    With FIXED it divides afterwards, since which tile is last depends on a token's neighbours.
    """
    outputs, log_masses = results
    latents, rotaries, plain, rotated, loaded, freed = buffers
    weights, decays, scored = softmax
    tree, start, run, trees, width, window, contexts, masks = work
    ROWS: gl.constexpr = plain.shape[0]
    HALF: gl.constexpr = RANK // 2
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
    row = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    lanes = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))[None, :]
    begin, step, split = gl.program_id(1) * run, 0, 0
    while (tree < trees) & (start < begin + run):
        context = gl.load(contexts + tree)
        seen = _seen(masks, tree, width) if FIXED else 0
        first, last, tiles = split_bounds(context, seen, window, start, run, TILE, FIXED)
        total = gl.zeros([ROWS, HALF], gl.float32, TOTAL)
        if GROUP == 0:
            mask = gl.load(masks + tree * width + row // HEADS, row < width * HEADS, 0)
            top = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
            mass = gl.zeros_like(top)
            mbarrier.wait(loaded.index(latents.shape[0]), split & 1)
        for tile in range(first, last):
            latent, rotary = latents.index(step % 2), rotaries.index(step % 2)
            mbarrier.wait(loaded.index(step % 2), step // 2 & 1)
            if GROUP == 0:
                score = _scores(plain, latent, rotated, rotary, SCORES) * scale
                if FIXED or tile >= context // TILE:
                    visible = visible_keys(tile, lanes, context, mask[:, None], TILE, FIXED)
                    score = gl.where(visible, score, -float("inf"))
                new_top = gl.maximum(top, gl.max(score, 1))
                weight, decay = gl.exp2(score - new_top[:, None]), gl.exp2(top - new_top)
                top, mass = new_top, mass * decay + gl.sum(weight, 1)
                if not FIXED and tile == last - 1:
                    inverse = 1 / gl.where(mass == 0, 1.0, mass)
                    weight, decay = weight * inverse[:, None], decay * inverse
                # Once the tile before is free, so are its weights.
                mbarrier.wait(freed.index((step + 1) % 2), ((step + 1) // 2 & 1) ^ 1)
                weights.store(weight.to(plain.dtype))
                decays.store(decay)
                fence_async_shared()
                tl.debug_barrier()
                mbarrier.arrive(scored)
            else:
                mbarrier.wait(scored, step & 1)
                fence_async_shared()
            total *= decays.load(gl.SliceLayout(1, TOTAL))[:, None]
            total = warpgroup_mma(weights, latent.slice(GROUP * HALF, HALF, 1), total)
            mbarrier.arrive(freed.index(step % 2))
            step += 1

        if FIXED:
            if GROUP == 0:
                mbarrier.wait(freed.index((step + 1) % 2), ((step + 1) // 2 & 1) ^ 1)
                decays.store(1 / gl.where(mass == 0, 1.0, mass))
                tl.debug_barrier()
                mbarrier.arrive(scored)
            else:
                mbarrier.wait(scored, step & 1)
            total *= decays.load(gl.SliceLayout(1, TOTAL))[:, None]
        half = plain.slice(GROUP * HALF, HALF, 1)
        half.store(total.to(plain.dtype))
        offset = split_index(tree, FIXED) * width * HEADS
        _write(half, freed, outputs + offset * RANK + GROUP * HALF, width * HEADS)
        if GROUP == 0:
            gl.store(log_masses + offset + row, top + fast_log2f(mass), row < width * HEADS)
        tree, start, split = tree + 1, start + tiles, split + 1


@gluon.jit
def _scores(left, right, left_rotary, right_rotary, MMA: gl.constexpr):
    COLUMNS: gl.constexpr = right.shape[0]
    fence_async_shared()
    score = gl.zeros([64, COLUMNS], gl.float32, MMA)
    score = warpgroup_mma(left, right.permute((1, 0)), score, use_acc=False, is_async=True)
    score = warpgroup_mma(left_rotary, right_rotary.permute((1, 0)), score, is_async=True)
    return warpgroup_mma_wait(0, (score,))


@gluon.jit
def _write(result, freed, target, rows):
    """`result` lies in the queries' buffer, from which each thread takes 16 adjacent bytes."""
    WIDE: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    output = result.load(WIDE)
    mbarrier.arrive(freed.index(freed.shape[0] - 1))
    row = gl.program_id(0) * result.shape[0] + gl.arange(
        0, result.shape[0], gl.SliceLayout(1, WIDE)
    )
    channel = gl.arange(0, result.shape[1], gl.SliceLayout(0, WIDE))
    gl.store(target + row[:, None] * RANK + channel[None, :], output, row[:, None] < rows)
