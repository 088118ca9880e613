"""`mla_absorb._project` on Hopper, in Gluon: a head's weights wait in registers for the splits.

Splits are copied straight to the tensor cores, each into a lane of the matmul, and merged after.
A program takes DIM of a head's outputs.
"""

import triton.language as tl
from triton import cdiv, next_power_of_2
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
)

from rorqual.ops.attention.mla_absorb import destination, load_up, store_head
from rorqual.ops.attention.split_kv import LOWEST, PER_MERGE, Attended, find_splits
from rorqual.ops.batch import Activation
from rorqual.ops.runtime.async_copies import copy_gathered
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.weights import LatentAttention, Linear

RANK, DIM, LANES = gl.constexpr(512), gl.constexpr(128), gl.constexpr(32)


def project_values(
    attended: Attended,
    layer: LatentAttention,
    out: Activation,
    feeds: Linear,
    part: slice,
    bound: int,
) -> None:
    tokens, up = part.stop - part.start, layer.kv_up
    parts = layer.heads * layer.value_dim // DIM.value
    # A program fills a processor. With few tokens, the next matmul needs most for its weights.
    processors = platform().processors // (4 if bound <= LANES.value else 1)
    programs = max(1, processors // parts)  # for each part
    block = min(LANES.value, next_power_of_2(cdiv(bound, programs)))
    launch(
        _project_hopper, (parts, min(programs, cdiv(tokens, block))),
        *attended, tokens, up.weight, up.scale, *destination(out), part.start,
        HEADS=layer.heads, NOPE=layer.nope_dim, VALUE=layer.value_dim, BLOCK_ROWS=up.block_rows,
        POWER_OF_TWO=feeds.power_of_two_scales, TOKENS=block, num_warps=8,
    )  # fmt: skip


@gluon.jit(do_not_specialize=[*PER_MERGE, "tokens", "offset"])
def _project_hopper(
    outputs, log_masses, spans, places, width,
    shared_outputs, shared_masses, shared_spans, shared_places, shared_width,
    tokens, weight, scales, out, out_scales, scale_stride, offset,
    HEADS: gl.constexpr, NOPE: gl.constexpr, VALUE: gl.constexpr, BLOCK_ROWS: gl.constexpr,
    POWER_OF_TWO: gl.constexpr, TOKENS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, LANES, 16])
    BY_LANE: gl.constexpr = gl.SliceLayout(0, MMA)
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    WIDE: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [8, 1], [1, 0])
    EACH: gl.constexpr = LANES // TOKENS
    dtype: gl.constexpr = outputs.dtype.element_ty
    own = (outputs, log_masses, spans, places, width)
    shared = (shared_outputs, shared_masses, shared_spans, shared_places, shared_width)
    start_next(PDL)
    part = gl.program_id(0)
    head = part // (VALUE // DIM)
    row = (head + 1) * NOPE + part * DIM + gl.arange(0, DIM, gl.SliceLayout(1, WIDE))
    column = gl.arange(0, RANK, gl.SliceLayout(0, WIDE))
    up = load_up(weight, scales, row, row >= 0, 0, column, RANK, BLOCK_ROWS).to(dtype)
    up = gl.allocate_shared_memory(dtype, [DIM, RANK], gl.NVMMASharedLayout(128, 16), up)
    up = up.load(gl.DotOperandLayout(0, MMA, 2))
    stages = gl.allocate_shared_memory(dtype, [2, LANES, RANK], gl.NVMMASharedLayout(128, 16))
    lane = gl.arange(0, LANES, gl.SliceLayout(1, COPY))

    for first_token in range(gl.program_id(1) * TOKENS, tokens, gl.num_programs(1) * TOKENS):
        token = first_token + lane // EACH
        tl.debug_barrier()  # the stages are free
        wait_for_inputs(PDL)
        found = find_splits(own, token, token < tokens, head, HEADS)
        sources, count = ((outputs, log_masses, found),), found[2]
        if shared_outputs is not None:
            found = find_splits(shared, token, token < tokens, head, HEADS)
            sources += ((shared_outputs, shared_masses, found),)  # type: ignore[assignment]
            count += found[2]
        coming = _fetch(stages.index(0), sources, lane % EACH)
        top = gl.full([LANES], LOWEST, gl.float32, BY_LANE)
        mass, total = gl.zeros_like(top), gl.zeros([DIM, LANES], gl.float32, MMA)
        rounds = gl.cdiv(gl.max(count, 0), EACH)
        for done in range(rounds):
            log_mass = gl.convert_layout(coming, BY_LANE)
            if done + 1 < rounds:
                coming = _fetch(stages.index(~done & 1), sources, (done + 1) * EACH + lane % EACH)
                async_copy.wait_group(1)
            else:
                async_copy.wait_group(0)
            fence_async_shared()
            tl.debug_barrier()
            splits = stages.index(done & 1).permute((1, 0))
            output = warpgroup_mma(up, splits, gl.zeros_like(total), use_acc=False)
            new_top = gl.maximum(top, log_mass)
            share, decay = gl.exp2(log_mass - new_top), gl.exp2(top - new_top)
            total = total * decay[None, :] + output * share[None, :]
            top, mass = new_top, mass * decay + share

        total *= gl.convert_layout(_lane_weights(top, mass, TOKENS), BY_LANE)[None, :]
        merged = gl.sum(total.reshape(DIM, TOKENS, EACH), 2).permute(1, 0)
        stored = first_token + gl.arange(0, TOKENS, gl.SliceLayout(1, merged.type.layout))
        channel = gl.arange(0, DIM, gl.SliceLayout(0, merged.type.layout))
        store_head(
            out, out_scales, scale_stride, merged, offset + stored, stored < tokens, part, channel,
            HEADS * VALUE // DIM, DIM, POWER_OF_TWO,
        )  # fmt: skip


@gluon.jit
def _fetch(stage, sources, split):
    """Starts copying a split for each lane, and gives their masses. A bundle's come last."""
    output, log_mass, beyond = _locate(sources[0], split)
    if len(sources) > 1:
        later_output, later_mass, further = _locate(sources[1], beyond)
        # Triton 3.9 loses the alignment in choosing between two tensors.
        output = gl.multiple_of(gl.where(beyond < 0, output, later_output), [16])
        log_mass, beyond = gl.where(beyond < 0, log_mass, later_mass), further
    entry, exists = output[:, None], beyond < 0
    channel = gl.arange(0, RANK, gl.SliceLayout(0, entry.type.layout))
    copy_gathered(stage, entry + channel[None, :], exists[:, None])
    async_copy.commit_group()
    return gl.load(log_mass, exists, -float("inf"))


@gluon.jit
def _locate(source, split):
    """Also gives how far `split` is past the last, which is negative if it exists."""
    outputs, log_masses, found = source
    first_row, stride, count = found
    row = first_row + split * stride
    return outputs + row.to(gl.int64) * RANK, log_masses + row, split - count


@gluon.jit
def _lane_weights(top, mass, TOKENS: gl.constexpr):
    """What makes the sums in each token's lanes add up to its mean."""
    top, mass = top.reshape(TOKENS, LANES // TOKENS), mass.reshape(TOKENS, LANES // TOKENS)
    weight = gl.exp2(top - gl.max(top, 1)[:, None])
    return (weight / gl.sum(weight * mass, 1)[:, None]).reshape(LANES)
