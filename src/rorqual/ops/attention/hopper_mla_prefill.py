"""Flash attention for chunks on Hopper, in Gluon: `prefill._flash` at DeepSeek's and GLM's sizes.

One program stays on each processor. One warp only loads, and two groups of four take 64 queries
each. They take turns at the tensor cores, so that one's softmax runs under the other's matmuls.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rorqual.ops.attention.mla_absorb import destination
from rorqual.ops.attention.passes import JOB_FIELDS, TILE, Pass, plan_jobs
from rorqual.ops.attention.prefill import Gathered, Pieces
from rorqual.ops.attention.split_kv import LOG2_E, LOWEST
from rorqual.ops.attention.visible import load_words, word_and_bit
from rorqual.ops.batch import Activation
from rorqual.ops.matmul.quantise import quantise_groups
from rorqual.ops.runtime.async_copies import copy_tile
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.runtime.work_queue import claim, claims, tell, told

SLAB = gl.constexpr(64)  # queries and keys are cut into these; a key's last is its rotated part
_CACHED_BYTES = 8 << 20  # of keys and values, that stay in L2 while their heads attend
_LAYOUT = gl.NVMMASharedLayout(128, 16)
# The buffers, each with a barrier for full and one for free. Keys and values have two stages.
KEYS, VALUES, QUERIES = gl.constexpr(0), gl.constexpr(2), gl.constexpr(4)


def attend_chunks(
    q: Tensor,
    seen: Gathered,
    work: Pass,
    heads: range,
    softmax_scale: float,
    out: Activation,
    power_of_two: bool,
) -> None:
    """Each head's values follow its keys in memory."""
    assert seen.shared is not None

    def tiles(x: Tensor, columns: int, *shape: int) -> TensorDescriptor:
        return TensorDescriptor(x, [len(x), columns], [x.stride(0), 1], list(shape), _LAYOUT)

    jobs = plan_jobs(work, len(heads), platform().processors)
    pieces = Pieces.empty(jobs, heads, seen.values)
    width, count = q.shape[1] * q.shape[2], jobs.table.shape[0]
    nope, value, slab = seen.keys.shape[2], seen.values.shape[2], SLAB.value
    keys, expanded = 128 * 128 // value, seen.keys.stride(0)  # registers bound a tile of keys
    fitting = max(_CACHED_BYTES // (work.keys * (nope + value) * q.element_size()), 1)
    together = max(n for n in range(1, min(fitting, len(heads)) + 1) if len(heads) % n == 0)
    launch(
        _flash_hopper, (min(platform().processors, count * len(heads)),),
        tiles(q, width, TILE.value, slab), tiles(seen.keys, expanded, keys, slab),
        tiles(seen.shared, slab, keys, slab), tiles(seen.keys, expanded, keys, value),
        *seen.bits, jobs.table, count, heads.start, len(heads), together, claims(q.device),
        softmax_scale * LOG2_E, *pieces, *destination(out),
        HEADS=q.shape[1], SLABS=q.shape[2] // slab, POWER_OF_TWO=power_of_two,
        num_warps=4, maxnreg=168,
    )  # fmt: skip
    pieces.merge(jobs, heads, out, power_of_two)


@gluon.jit(do_not_specialize=["tiles", "first_head", "heads", "together"])
def _flash_hopper(
    q, own, shared, v, bits, bits_stride, query_tiles, tiles, first_head, heads, together, claims,
    scale, outputs, log_masses, out, out_scales, scale_stride,
    HEADS: gl.constexpr, SLABS: gl.constexpr, POWER_OF_TWO: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    ROWS: gl.constexpr = v.block_type.shape[0]
    DIM: gl.constexpr = v.block_type.shape[1]
    queries = gl.allocate_shared_memory(q.dtype, [SLABS, TILE, SLAB], q.layout)
    keys = gl.allocate_shared_memory(q.dtype, [2 * SLABS, ROWS, SLAB], q.layout)
    values = gl.allocate_shared_memory(q.dtype, [2, ROWS, DIM], q.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [5, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [5, 1], mbarrier.MBarrierLayout())
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    note = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for buffer in gl.static_range(5):
        mbarrier.init(loaded.index(buffer), 1)
        mbarrier.init(freed.index(buffer), 2)
    for group in gl.static_range(2):
        mbarrier.init(turns.index(group), 1)
    wait_for_inputs(PDL)
    buffers = (queries, keys, values, loaded, freed)
    work = (query_tiles, tiles, first_head, heads, together)
    common = (buffers, note, turns, work, scale, outputs, log_masses, bits_stride)
    gl.warp_specialize(
        [
            (_compute, (common, bits, out, out_scales, scale_stride, 0, HEADS, POWER_OF_TWO)),
            (_compute, (common, bits, out, out_scales, scale_stride, 1, HEADS, POWER_OF_TWO)),
            (_load, (buffers, note, work, claims, q, own, shared, v)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip


@gluon.jit
def _job(work, job):
    """Its head and its fields. A few heads go `together`, from their longest job down."""
    query_tiles, tiles, _, _, together = work
    head = job // together // tiles * together + job % together
    return head, query_tiles + JOB_FIELDS * (job // together % tiles)


@gluon.jit
def _load(buffers, note, work, claims, q, own, shared, v):
    queries, keys, values, loaded, freed = buffers
    SLABS: gl.constexpr = queries.shape[0]
    NOPE: gl.constexpr = (SLABS - 1) * SLAB
    ROWS: gl.constexpr = values.shape[1]
    DIM: gl.constexpr = values.shape[2]
    job, jobs, nth, step = gl.program_id(0), work[1] * work[3], 0, 0
    while job < jobs:
        head, fields = _job(work, job)
        token, first_key, count = gl.load(fields), gl.load(fields + 3), gl.load(fields + 4)
        query = (work[2] + head) * (NOPE + SLAB)
        for key in range(first_key, first_key + count, ROWS):
            stage, column = step % 2, head * (NOPE + DIM)
            ready = _take(loaded, freed, KEYS + stage, step // 2, SLABS * own.block_type.nbytes)
            for slab in gl.static_range(SLABS - 1):
                copy_tile(own, [key, column + slab * SLAB], ready, keys.index(stage * SLABS + slab))
            copy_tile(shared, [key, 0], ready, keys.index(stage * SLABS + SLABS - 1))
            if key == first_key:  # after the keys, whose buffer is free sooner
                _announce(freed, note, nth, job)
                ready = _take(loaded, freed, QUERIES, nth, SLABS * q.block_type.nbytes)
                for slab in gl.static_range(SLABS):
                    copy_tile(q, [token, query + slab * SLAB], ready, queries.index(slab))
            ready = _take(loaded, freed, VALUES + stage, step // 2, v.block_type.nbytes)
            copy_tile(v, [key, column + NOPE], ready, values.index(stage))
            step += 1
        job, nth = claim(claims, jobs), nth + 1
    _announce(freed, note, nth, job)
    mbarrier.arrive(loaded.index(QUERIES))


@gluon.jit
def _announce(freed, note, nth, job):
    """A job's note travels with its queries."""
    mbarrier.wait(freed.index(QUERIES), (nth & 1) ^ 1)
    tell(note, job)


@gluon.jit
def _announced(loaded, note, nth):
    mbarrier.wait(loaded.index(QUERIES), nth & 1)
    return told(note)


@gluon.jit
def _take(loaded, freed, buffer, uses, BYTES: gl.constexpr):
    """Waits until a buffer is free, and gives the barrier that a copy into it signals."""
    mbarrier.wait(freed.index(buffer), (uses & 1) ^ 1)
    mbarrier.expect(loaded.index(buffer), BYTES)
    return loaded.index(buffer)


@gluon.jit
def _compute(
    common, bits, out, out_scales, scale_stride,
    GROUP: gl.constexpr, HEADS: gl.constexpr, POWER_OF_TWO: gl.constexpr,
):  # fmt: skip
    buffers, note, turns, work, scale, outputs, log_masses, bits_stride = common
    _, _, values, loaded, freed = buffers
    ROWS: gl.constexpr = values.shape[1]
    DIM: gl.constexpr = values.shape[2]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, TOTAL, 2)
    row = 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    nth, step = 0, 0
    job = _announced(loaded, note, nth)
    if GROUP == 1:
        job, nth, step = _sit_out(buffers, note, turns, work, job, nth, step)
    while job < work[1] * work[3]:
        head, fields = _job(work, job)
        token, count, first = gl.load(fields), gl.load(fields + 1), gl.load(fields + 2)
        tiles, piece = gl.cdiv(gl.load(fields + 4), ROWS), gl.load(fields + 5)
        position = gl.load(fields + 6)
        diagonal = gl.maximum(gl.minimum((first + 1) // ROWS, tiles), 1)
        top = gl.full([64], LOWEST, gl.float32, gl.SliceLayout(1, MMA))
        total = gl.zeros([64, DIM], gl.float32, TOTAL)
        words = load_words(bits, bits_stride, token + row, row < count, position, ROWS)
        score = _start_scores(buffers, turns, step, GROUP, MMA)
        mbarrier.arrive(turns.index(1 - GROUP))
        score = warpgroup_mma_wait(0, (score,))
        mbarrier.arrive(freed.index(KEYS + step % 2))
        weight, top, decay = _softmax(score, scale, top, first + row, words)
        mass, weights = gl.sum(weight, 1), gl.convert_layout(weight.to(values.dtype), LEFT)

        # A tile's scores are under way together with the values of the tile before.
        for masked in gl.static_range(2):
            for tile in range(diagonal if masked else 1, tiles if masked else diagonal):
                key = position + tile * ROWS
                words = load_words(bits, bits_stride, token + row, row < count, key, ROWS)
                score = _start_scores(buffers, turns, step + 1, GROUP, MMA)
                pending = _start_values(buffers, step, weights, _times(total, decay))
                mbarrier.arrive(turns.index(1 - GROUP))
                score = warpgroup_mma_wait(1, (score,))
                mbarrier.arrive(freed.index(KEYS + (step + 1) % 2))
                last_seen = first + row - tile * ROWS if masked else None
                weight, top, decay = _softmax(score, scale, top, last_seen, words)
                mass = mass * decay + gl.sum(weight, 1)
                total, weights = warpgroup_mma_wait(0, (pending, weights))
                mbarrier.arrive(freed.index(VALUES + step % 2))
                weights = gl.convert_layout(weight.to(values.dtype), LEFT)
                step += 1
        mbarrier.arrive(freed.index(QUERIES))
        pending = _start_values(buffers, step, weights, _times(total, decay))
        total, weights = warpgroup_mma_wait(0, (pending, weights))
        mbarrier.arrive(freed.index(VALUES + step % 2))
        step += 1

        total = _times(total, 1 / gl.where(mass == 0, 1.0, mass))
        if piece >= 0:
            at = (piece * work[3] + head) * TILE
            gl.store(log_masses + at + row, top + gl.log2(mass))
            _store_rows(outputs + at * DIM, DIM, total, count, GROUP)
        else:
            head += work[2]
            target = out + (token.to(gl.int64) * HEADS + head) * DIM
            if out_scales is not None:
                small, group_scale = quantise_groups(total, out.dtype.element_ty, POWER_OF_TWO)
                gl.store(out_scales + head * scale_stride + token + row, group_scale, row < count)
                _store_rows(target, HEADS * DIM, small, count, GROUP)
            else:
                _store_rows(target, HEADS * DIM, total, count, GROUP)
        nth += 1
        job = _announced(loaded, note, nth)
        if GROUP == 1:
            job, nth, step = _sit_out(buffers, note, turns, work, job, nth, step)


@gluon.jit
def _sit_out(buffers, note, turns, work, job, nth, step):
    """The second group only passes on its turns and buffers, until a job has queries for it."""
    _, _, values, loaded, freed = buffers
    fields = _job(work, job)[1]
    while gl.load(fields + 1, job < work[1] * work[3], TILE) <= 64:
        tl.debug_barrier()  # all its warps have read the note
        mbarrier.arrive(freed.index(QUERIES))
        for _tile in range(gl.cdiv(gl.load(fields + 4), values.shape[1])):
            mbarrier.wait(turns.index(1), step & 1)
            tl.debug_barrier()  # or a late warp could miss the turn
            mbarrier.arrive(turns.index(0))
            mbarrier.arrive(freed.index(KEYS + step % 2))
            mbarrier.wait(loaded.index(VALUES + step % 2), step // 2 & 1)
            tl.debug_barrier()
            mbarrier.arrive(freed.index(VALUES + step % 2))
            step += 1
        nth += 1
        job = _announced(loaded, note, nth)
        fields = _job(work, job)[1]
    return job, nth, step


@gluon.jit
def _store_rows(target, STRIDE: gl.constexpr, values, count, GROUP: gl.constexpr):
    WIDE: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    row = 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, WIDE))[:, None]
    channel = gl.arange(0, values.shape[1], gl.SliceLayout(0, WIDE))[None, :]
    values = gl.convert_layout(values.to(target.dtype.element_ty), WIDE)
    gl.store(target + row * STRIDE + channel, values, row < count)


@gluon.jit
def _start_scores(buffers, turns, step, GROUP: gl.constexpr, MMA: gl.constexpr):
    queries, keys, _, loaded, _ = buffers
    mbarrier.wait(loaded.index(KEYS + step % 2), step // 2 & 1)
    mbarrier.wait(turns.index(GROUP), (step + 1 - GROUP) & 1)
    SLABS: gl.constexpr = queries.shape[0]
    ROWS: gl.constexpr = keys.shape[1]
    score = gl.zeros([64, ROWS], gl.float32, MMA)
    for slab in gl.static_range(SLABS):
        query = queries.index(slab).slice(64 * GROUP, 64)
        key = keys.index(step % 2 * SLABS + slab).permute((1, 0))
        score = warpgroup_mma(query, key, score, use_acc=slab > 0, is_async=True)
    return score


@gluon.jit
def _start_values(buffers, step, weights, total):
    _, _, values, loaded, _ = buffers
    mbarrier.wait(loaded.index(VALUES + step % 2), step // 2 & 1)
    return warpgroup_mma(weights, values.index(step % 2), total, is_async=True)


@gluon.jit
def _times(total, factor):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    return total * gl.convert_layout(factor, BY_ROW, assert_trivial=True)[:, None]


@gluon.jit
def _softmax(score, scale, top, last_seen, words):
    """The weights, the new maxima, and what the older weights shrink by."""
    key = gl.arange(0, score.shape[1], gl.SliceLayout(0, score.type.layout))
    if len(words) > 0:  # given a plain `where`, LLVM packs the conditions into words and back
        word, bit = word_and_bit(words, key)
        score = gl.inline_asm_elementwise(
            """{ .reg .pred seen; .reg .b32 both; and.b32 both, $2, $3; setp.ne.u32 seen, both, 0;
            selp.f32 $0, $1, 0fFF800000, seen; }""",
            "=f,f,r,r", [score, word, bit], gl.float32, True, 1,
        )  # fmt: skip
    if last_seen is not None:
        score = gl.where(key[None, :] <= last_seen[:, None], score, -float("inf"))
    new_top = gl.maximum(top, gl.max(score, 1) * scale)
    return gl.exp2(score * scale - new_top[:, None]), new_top, gl.exp2(top - new_top)
