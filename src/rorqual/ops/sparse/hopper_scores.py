"""Index scores on Hopper, in Gluon: `scores._score_index` for FP8 keys in pages of whole tiles.

One warp only copies keys, and three groups of four score them. A group's matmul has 128 columns,
in four units of 32 heads. The columns are shuffled so that one thread holds a whole unit of a key's
products, and sums them alone. A token's sum is then the same wherever it stands, in any step.

If one group has room for all of a tree's tokens, the groups take the tiles in turn. Otherwise each
takes every tile, for tokens of its own.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rorqual.ops.attention.split_kv import find_run
from rorqual.ops.batch import ForwardBatch
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.runtime.async_copies import copy_gathered, copy_tile
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.sparse.encode import Queries
from rorqual.ops.sparse.scores import PER_STEP, Readers, bounded, tokens_of

TILE, DIM, COLUMNS, UNIT = gl.constexpr(64), gl.constexpr(128), gl.constexpr(128), gl.constexpr(32)
GROUPS = gl.constexpr(3)
STAGES = gl.constexpr(18)  # a multiple of GROUPS, so that a stage always goes to the same group
_LAYOUT = gl.NVMMASharedLayout(128, 8)


def chunk_width(queries: Queries) -> int:
    return GROUPS.value * COLUMNS.value // queries.values.shape[1]


def score(
    queries: Queries,
    cache: LayerCache,
    batch: ForwardBatch,
    readers: Readers,
    topk: int,
    first: int,
    out: Tensor,
) -> None:
    values, keys = (x.view(torch.float8_e4m3fn) for x in (queries.values, cache["index_key"]))
    heads, blocks = values.shape[1], cdiv(readers.width, chunk_width(queries))
    tiles = TensorDescriptor.from_tensor(keys, [TILE.value, DIM.value], _LAYOUT)
    launch(
        _score_hopper, (blocks, platform().processors // blocks),
        values, queries.weights, tiles, cache["index_scale"],
        batch.page_table, batch.page_table.stride(0), *readers, len(readers.rows), first,
        out, out.stride(0), HEADS=heads, TOPK=topk, PAGE=batch.page_size,
        TURNS=GROUPS.value if readers.width * heads <= COLUMNS.value else 1,
        num_warps=4, maxnreg=112,  # leaves room to start beside the encoding kernel
    )  # fmt: skip


@gluon.jit(do_not_specialize=PER_STEP)
def _score_hopper(
    queries, weights, keys, scales, page_table, table_stride,
    rows, contexts, window, width, firsts, groups, first_token, out, out_stride,
    HEADS: gl.constexpr, TOPK: gl.constexpr, PAGE: gl.constexpr, TURNS: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    start_next(PDL)
    each = gl.arange(0, 256, gl.BlockedLayout([2], [32], [4], [0]))
    group, start, run = find_run(contexts, groups, window, each, TILE)
    tiles = gl.allocate_shared_memory(keys.dtype, [STAGES, TILE, DIM], keys.layout)
    factors = gl.allocate_shared_memory(
        gl.float32, [STAGES, TILE], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    held = gl.allocate_shared_memory(keys.dtype, [GROUPS, COLUMNS, DIM], keys.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 33)  # each copying thread, and the keys' bytes
        mbarrier.init(freed.index(stage), GROUPS // TURNS)
    ring, work = (tiles, factors, loaded, freed), (group, start, run, groups, contexts, window)
    tokens = (queries, weights, held, width, firsts, first_token, out, out_stride)
    sources = (keys, scales, page_table, table_stride, rows)
    gl.warp_specialize(
        [
            (_compute, (ring, work, tokens, 0, HEADS, TOPK, TURNS, PDL)),
            (_compute, (ring, work, tokens, 1, HEADS, TOPK, TURNS, PDL)),
            (_compute, (ring, work, tokens, 2, HEADS, TOPK, TURNS, PDL)),
            (_load, (ring, work, sources, firsts, TOPK, PAGE, PDL)),
        ],
        [4, 4, 1],
        [136, 136, 40],
    )


@gluon.jit
def _share(context, window, start, run, TOPK: gl.constexpr):
    """Which of a group's tiles this program scores, and where the next group starts."""
    begin, length = gl.program_id(1) * run - start, context + window
    first = gl.maximum(begin, 0)
    last = gl.where(length > TOPK, gl.minimum(begin + run, gl.cdiv(length, TILE)), 0)
    return first, gl.maximum(first, last), start + gl.cdiv(context, TILE) + gl.cdiv(window, TILE)


@gluon.jit
def _advance(stage, lap, STEP: gl.constexpr):
    wraps = stage >= STAGES - STEP
    return gl.where(wraps, stage + (STEP - STAGES), stage + STEP), lap ^ wraps.to(gl.int32)


@gluon.jit
def _load(ring, work, sources, firsts, TOPK: gl.constexpr, PAGE: gl.constexpr, PDL: gl.constexpr):
    """Of a tree's keys only the window's can still be in the making, so the rest are read early."""
    tiles, factors, loaded, freed = ring
    group, start, run, groups, contexts, window = work
    keys, scales, page_table, table_stride, rows = sources
    lanes = gl.arange(0, TILE, gl.BlockedLayout([2], [32], [1], [0]))
    if firsts is not None:
        wait_for_inputs(PDL)
    stage, lap = 0, 0
    while (group < groups) & (start < (gl.program_id(1) + 1) * run):
        context = gl.load(contexts + group)
        pages = page_table + gl.load(rows + group).to(gl.int64) * table_stride
        first, last, start = _share(context, window, start, run, TOPK)
        for tile in range(first, last):
            slot = gl.load(pages + tile // (PAGE // TILE)) * PAGE + tile % (PAGE // TILE) * TILE
            if tile >= context // TILE:
                wait_for_inputs(PDL)
            mbarrier.wait(freed.index(stage), lap ^ 1)
            ready = loaded.index(stage)
            mbarrier.expect(ready, keys.block_type.nbytes)
            copy_tile(keys, [slot, 0], ready, tiles.index(stage))
            copy_gathered(factors.index(stage), scales + slot + lanes)
            async_copy.mbarrier_arrive(ready, increment_count=False)
            stage, lap = _advance(stage, lap, 1)
        group += 1


@gluon.jit
def _compute(
    ring, work, tokens, GROUP: gl.constexpr,
    HEADS: gl.constexpr, TOPK: gl.constexpr, TURNS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    tiles, factors, loaded, freed = ring
    group, start, run, groups, contexts, window = work
    queries, weights, held, width, firsts, first_token, out, out_stride = tokens
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 32])
    TOKENS: gl.constexpr = COLUMNS // HEADS
    own = held.index(GROUP)
    stage, lap, skipped = gl.to_tensor(GROUP % TURNS), 0, gl.to_tensor(GROUP % TURNS)
    wait_for_inputs(PDL)
    while (group < groups) & (start < (gl.program_id(1) + 1) * run):
        first, last, start = _share(gl.load(contexts + group), window, start, run, TOPK)
        token, stop = tokens_of(group, width, firsts, first_token)
        token += (gl.program_id(0) * GROUPS + GROUP // TURNS) * TOKENS
        if first + skipped < last:
            row = token.to(gl.int64) * HEADS
            weight = _hold(own, queries + row * DIM, weights + row, (stop - token) * HEADS, MMA)
            target = out + (token - first_token).to(gl.int64) * out_stride
            for tile in range(first + skipped, last, TURNS):
                mbarrier.wait(loaded.index(stage), lap)
                if TURNS > 1 or token < stop:
                    products = warpgroup_mma(
                        tiles.index(stage), own.permute((1, 0)),
                        gl.zeros([TILE, COLUMNS], gl.float32, MMA), use_acc=False, is_async=True,
                    )  # fmt: skip
                    scale = factors.index(stage).load(gl.SliceLayout(1, MMA))
                    products = warpgroup_mma_wait(0, (products,))
                    _free(freed, stage)
                    total = _by_token(gl.maximum(products, 0.0) * weight[None, :], TOKENS)
                    _store(target + tile * TILE, out_stride, total, scale, stop - token)
                else:
                    _free(freed, stage)
                stage, lap = _advance(stage, lap, TURNS)
        skipped = (skipped + (last - first) * (TURNS - 1)) % TURNS  # tiles until its next turn
        group += 1


@gluon.jit
def _free(freed, stage):
    tl.debug_barrier()  # one thread arrives for the group
    mbarrier.arrive(freed.index(stage))


@gluon.jit
def _row_of(column):
    """A tensor core gives each of four threads two columns in every eight."""
    return column % 8 // 2 * UNIT + column // 8 * 2 + column % 2


@gluon.jit
def _hold(own, queries, weights, rows, MMA: gl.constexpr):
    """Puts the first `rows` heads' queries in `own`, and gives their weights."""
    COPY: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    row = _row_of(gl.arange(0, COLUMNS, gl.SliceLayout(1, COPY)))[:, None]
    channel = gl.arange(0, DIM, gl.SliceLayout(0, COPY))[None, :]
    copy_gathered(own, queries + row * DIM + channel, row < rows)
    async_copy.commit_group()
    row = _row_of(gl.arange(0, COLUMNS, gl.SliceLayout(0, MMA)))
    weight = gl.load(weights + row, row < rows, 0.0)
    async_copy.wait_group(0)
    fence_async_shared()
    tl.debug_barrier()
    return weight


@gluon.jit
def _by_token(products, TOKENS: gl.constexpr):
    units = products.reshape(TILE, UNIT // 2, 4, 2).permute(0, 2, 1, 3).reshape(TILE, 4, UNIT)
    return gl.sum(gl.sum(units, 2).reshape(TILE, TOKENS, 4 // TOKENS), 2)


@gluon.jit
def _store(target, stride, total, scale, tokens):
    LAYOUT: gl.constexpr = total.type.layout
    key = gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))[:, None]
    token = gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    total *= gl.convert_layout(scale, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    gl.store(target + (token * stride + key), bounded(total), token < tokens)
