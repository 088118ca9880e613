"""Flash attention for chunks, over keys gathered into a workspace."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from rorqual.ops.attention.decode import accumulate
from rorqual.ops.attention.mla_absorb import destination, store_head
from rorqual.ops.attention.passes import JOB_FIELDS, TILE, Jobs, Pass, plan_jobs
from rorqual.ops.attention.split_kv import LOG2_E, LOWEST
from rorqual.ops.attention.visible import load_words, word_and_bit
from rorqual.ops.batch import Activation
from rorqual.ops.runtime.launch import launch, platform, wait_for_inputs
from rorqual.ops.runtime.shapes import padded

_MERGED = tl.constexpr(8)  # queries for each program
_HEADS_TOGETHER = 4


class Gathered(NamedTuple):
    """Views of the workspace. A query head is its key's channels, and then the shared ones."""

    keys: Tensor  # [keys, kv heads, channels]
    values: Tensor  # with the same strides
    shared: Tensor | None  # [keys, channels]
    visible: Tensor | None = None  # as `visible.py` says

    @property
    def bits(self) -> tuple[Tensor | None, int]:
        """The first arguments of `load_words`."""
        return self.visible, 0 if self.visible is None else self.visible.stride(0)


class Pieces(NamedTuple):
    """What the jobs with only some of their keys found."""

    outputs: Tensor  # [pieces, heads, TILE, channels], each normalised on its own
    log_masses: Tensor  # float32 [pieces, heads, TILE], in base 2

    @classmethod
    def empty(cls, jobs: Jobs, heads: range, values: Tensor) -> "Pieces":
        shape = (jobs.pieces, len(heads), TILE.value)
        outputs = values.new_empty((*shape, values.shape[2]))
        return cls(outputs, values.new_empty(shape, dtype=torch.float32))

    def merge(self, jobs: Jobs, heads: range, out: Activation, power_of_two: bool) -> None:
        channels = self.outputs.shape[3]
        launch(
            _merge_pieces, (TILE.value // _MERGED.value * jobs.merges.shape[0], len(heads)),
            *self, jobs.merges, heads.start, *destination(out),
            HEADS=out.values.shape[1] // channels, VALUE=channels, POWER_OF_TWO=power_of_two,
        )  # fmt: skip


def attend_chunks(
    q: Tensor,
    seen: Gathered,
    work: Pass,
    heads: range,
    softmax_scale: float,
    out: Activation,
    power_of_two: bool,
) -> None:
    """Attends with `heads` of `q` [tokens, all heads, channels], whose keys are in `seen`."""
    _, kv_heads, key_dim = seen.keys.shape
    block, tile, warps, stages = _tiles(q.shape[2], q.element_size())
    jobs = plan_jobs(work, len(heads), platform().processors)
    pieces = Pieces.empty(jobs, heads, seen.values)
    # A few heads go together, from their longest job down, so that no long one is left for last.
    together = math.gcd(len(heads), _HEADS_TOGETHER)
    launch(
        _flash, (together, TILE.value // block * jobs.table.shape[0], len(heads) // together),
        q, q.stride(0), seen.keys, seen.values, *seen.keys.stride()[:2],
        seen.shared, 0 if seen.shared is None else seen.shared.stride(0), *seen.bits,
        jobs.table, heads.start, softmax_scale * LOG2_E, *pieces, *destination(out),
        HEADS=q.shape[1], GROUP=len(heads) // kv_heads, KEY=key_dim, SHARED=q.shape[2] - key_dim,
        VALUE=seen.values.shape[2], POWER_OF_TWO=power_of_two,
        QUERIES=block, KEYS=tile, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    pieces.merge(jobs, heads, out, power_of_two)


def _tiles(dim: int, element_size: int) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages."""
    if element_size > 2 or next_power_of_2(dim) > 256:
        return 32, 16, 4, 1
    if dim > 192:  # GLM's heads
        if platform().name == "sm90":
            return 128, 32, 8, 3
        return 64, 32, 8 if platform().name == "sm100" else 4, 1
    if platform().is_amd:
        return 128, 32, 4, 1
    if platform().shared_memory < 227 * 1024:
        return 128, 64, 8, 1
    return 128, 128 if dim <= 128 and platform().name == "sm90" else 64, 8, 3


@triton.jit(do_not_specialize=["first_head"])
def _flash(
    q, q_stride, keys, values, key_stride, head_stride, shared, shared_stride, bits, bits_stride,
    jobs, first_head, scale, outputs, log_masses, out, out_scales, scale_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, SHARED: tl.constexpr,
    VALUE: tl.constexpr, POWER_OF_TWO: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    work = jobs + JOB_FIELDS * (tl.program_id(1) // (TILE // QUERIES))
    nth_head = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    done, head = tl.program_id(1) % (TILE // QUERIES) * QUERIES, first_head + nth_head
    count, first = min(tl.load(work + 1) - done, QUERIES), tl.load(work + 2) + done
    if count <= 0:
        return
    row, lanes = tl.arange(0, QUERIES), tl.arange(0, KEYS)
    token, first_key = tl.load(work) + done + row, tl.load(work + 3).to(tl.int64)
    channel, turn = tl.arange(0, padded(KEY))[None, :], tl.arange(0, padded(SHARED))[None, :]
    output = tl.arange(0, padded(VALUE))
    query = q + token.to(tl.int64)[:, None] * q_stride + head * (KEY + SHARED)
    plain = tl.load(query + channel, (row < count)[:, None] & (channel < KEY), 0)
    if SHARED:
        rotated = tl.load(query + KEY + turn, (row < count)[:, None] & (turn < SHARED), 0)

    top, mass = tl.full([QUERIES], LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, padded(VALUE)], tl.float32)
    end, position = min(first + count, tl.load(work + 4)), tl.load(work + 6)
    # One loop: with another for the diagonal, Hopper's assembler makes each product wait in turn.
    for index in range(0, end, KEYS):
        entry = (first_key + index) * key_stride + nth_head // GROUP * head_stride
        offset = lanes[:, None] * key_stride
        key = tl.load(keys + entry + (offset + channel), channel < KEY, 0)
        score = tl.dot(plain, key.T, input_precision="ieee")
        if SHARED:
            source = shared + (first_key + index) * shared_stride
            extra = tl.load(source + (lanes[:, None] * shared_stride + turn), turn < SHARED, 0)
            score = tl.dot(rotated, extra.T, score, input_precision="ieee")
        value = tl.load(values + entry + (offset + output), output[None, :] < VALUE, 0)
        if index + KEYS > first + 1:  # else every query comes after these keys
            score = tl.where(lanes[None, :] <= first - index + row[:, None], score, -float("inf"))
        visible = None
        if bits is not None:
            words = load_words(bits, bits_stride, token, row < count, position + index, KEYS)
            word, bit = word_and_bit(words, lanes)
            visible = word & bit != 0
        top, mass, total = accumulate(score * scale, visible, value, top, mass, total)
    total, piece = total / tl.where(mass == 0, 1.0, mass)[:, None], tl.load(work + 5)
    if piece < 0:
        store_head(
            out, out_scales, scale_stride, total, token, row < count, head, output,
            HEADS, VALUE, POWER_OF_TWO,
        )  # fmt: skip
    else:
        at = (piece * tl.num_programs(0) * tl.num_programs(2) + nth_head) * TILE + done + row
        tl.store(outputs + at[:, None] * VALUE + output[None, :], total, output[None, :] < VALUE)
        tl.store(log_masses + at, top + tl.log2(mass))


@triton.jit(do_not_specialize=["first_head"])
def _merge_pieces(
    outputs, log_masses, merges, first_head, out, out_scales, scale_stride,
    HEADS: tl.constexpr, VALUE: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    merge = merges + 4 * (tl.program_id(0) // (TILE // _MERGED))
    row = tl.program_id(0) % (TILE // _MERGED) * _MERGED + tl.arange(0, _MERGED)
    exists, first, channel = (
        row < tl.load(merge + 1),
        tl.load(merge + 2),
        tl.arange(0, padded(VALUE)),
    )
    top, mass = tl.full([_MERGED], LOWEST, tl.float32), tl.zeros([_MERGED], tl.float32)
    total = tl.zeros([_MERGED, padded(VALUE)], tl.float32)
    for piece in range(first, first + tl.load(merge + 3)):
        at = (piece * tl.num_programs(1) + tl.program_id(1)) * TILE + row
        inside = exists[:, None] & (channel[None, :] < VALUE)
        output = tl.load(outputs + at[:, None] * VALUE + channel[None, :], inside, 0)
        log_mass = tl.load(log_masses + at, exists, 0)
        new_top = tl.maximum(top, log_mass)
        weight, decay = tl.exp2(log_mass - new_top), tl.exp2(top - new_top)
        total = total * decay[:, None] + output.to(tl.float32) * weight[:, None]
        top, mass = new_top, mass * decay + weight
    store_head(
        out, out_scales, scale_stride, total / mass[:, None], tl.load(merge) + row, exists,
        first_head + tl.program_id(1), channel, HEADS, VALUE, POWER_OF_TWO,
    )  # fmt: skip
