"""Dividing chunks' attention into passes over a workspace, and each pass into jobs.

A pass gathers the cache entries of as many chunks as the workspace holds. A chunk with too long a
prefix for that has a pass to itself, and MLA then expands a few of its heads at a time.

A job is a tile of one head's queries, with the keys that it sees. A few queries on a long prefix
make too few jobs to fill the GPU, so their keys are then cut into pieces, whose results are merged.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.attention.entries import Entry
from rorqual.ops.attention.entry_access import load_group, load_tail
from rorqual.ops.attention.paging import slots_of
from rorqual.ops.batch import ForwardBatch, Span, upload
from rorqual.ops.runtime.launch import launch, wait_for_inputs
from rorqual.ops.runtime.shapes import padded

WORKSPACE_BYTES = 384 << 20
TILE = tl.constexpr(128)  # of queries, and of keys
WHOLE = -1  # a job's `piece`, if it has all its keys
_SHORTEST_PIECE = 16  # tiles of keys
_JOB_OVERHEAD = 2  # starting and ending a job takes about as long as this many tiles
_MOST_WAVES = 8  # bounds the memory of the pieces' results


class Job(NamedTuple):
    token: int  # the first query's, in the batch
    count: int  # type: ignore[assignment]
    first: int  # how many of these keys come before the first query's own
    first_key: int  # in the workspace
    keys: int
    piece: int = WHOLE  # which of the pieces' results it writes
    position: int = 0  # of the first of these keys, in its row


JOB_FIELDS = tl.constexpr(len(Job._fields))


class Jobs(NamedTuple):
    table: Tensor  # a Job in each row, the longest first; each is done for every head
    merges: Tensor  # [n, 4]: token, count, first piece, and how many pieces
    pieces: int


@dataclass(frozen=True, eq=False)
class Pass:
    key_tiles: Tensor  # [n, 3]: row, first index, and the row's length; zeros fill the last tile
    query_tiles: list[Job]

    @property
    def keys(self) -> int:
        return self.key_tiles.shape[0] * TILE.value


@lru_cache(maxsize=4)  # every layer of a step asks for the same
def plan_passes(
    spans: tuple[Span, ...], first_token: int, most_keys: int, device: torch.device
) -> list[Pass]:
    tile = TILE.value
    groups: list[tuple[list[tuple[int, int, int]], list[Job]]] = []
    for row, start, length in spans:
        end = start + length
        if not groups or (len(groups[-1][0]) + _tiles(end)) * tile > most_keys:
            groups.append(([], []))
        keys, queries = groups[-1]
        for done in range(0, length, tile):
            count, first = min(tile, length - done), start + done
            queries.append(Job(first_token + done, count, first, len(keys) * tile, first + count))
        keys += [(row, index, end) for index in range(0, end, tile)]
        first_token += length
    return [Pass(upload(keys, device), queries) for keys, queries in groups]


@lru_cache(maxsize=256)
def plan_jobs(work: Pass, heads: int, processors: int) -> Jobs:
    size = TILE.value * _piece_tiles([_tiles(j.keys) for j in work.query_tiles], heads, processors)
    jobs, merges, pieces = [], [], 0
    for job in work.query_tiles:
        # Cuts lie before the first query's own key, so every query sees some key of each piece.
        starts = range(0, job.first + 1, size)
        if len(starts) == 1:
            jobs.append(job)
            continue
        merges.append((job.token, job.count, pieces, len(starts)))
        for start, end in zip(starts, [*starts[1:], job.keys]):
            first, first_key = job.first - start, job.first_key + start
            jobs.append(Job(job.token, job.count, first, first_key, end - start, pieces, start))
            pieces += 1
    jobs.sort(key=lambda job: (-job.keys, job.first_key))  # neighbours share their keys in L2
    device = work.key_tiles.device
    return Jobs(upload(np.array(jobs), device), upload(merges, device), pieces)


def gather(
    cache: Tensor, entry: Entry, batch: ForwardBatch, work: Pass, workspace: Tensor
) -> Tensor:
    """The pass's cache entries in the compute type, at the start of the workspace."""
    entries = workspace[: work.keys * entry.channels].view(-1, entry.channels)
    launch(
        _gather, (work.keys // _GATHERED.value, entry.groups),
        cache, batch.page_table, batch.page_table.stride(0), work.key_tiles, entries,
        PAGE=batch.page_size, GROUPS=entry.groups, DIM=entry.dim, TAIL=entry.tail,
    )  # fmt: skip
    return entries


def _tiles(keys: int) -> int:
    return -(-keys // TILE.value)


def _piece_tiles(lengths: list[int], heads: int, processors: int) -> int:
    """The size of piece with which jobs of these lengths end soonest. All are in tiles."""
    longest = max(lengths)
    # Short jobs fill the gaps between long ones, but those of one length leave a wave part empty.
    enough_waves = 2 if 2 * min(lengths) <= longest else _MOST_WAVES // 2
    if enough_waves * longest * processors <= sum(lengths) * heads:
        return longest

    def waves(size: int) -> int:
        return -(-heads * sum(-(-length // size) for length in lengths) // processors)

    sizes = (-(-longest // n) for n in range(2, min(longest // _SHORTEST_PIECE, 64) + 1))
    allowed = [longest, *(size for size in sizes if waves(size) <= _MOST_WAVES)]
    return min(allowed, key=lambda size: waves(size) * (size + _JOB_OVERHEAD))


_GATHERED = tl.constexpr(16)  # keys for each program


@triton.jit(do_not_specialize=["table_stride"])
def _gather(
    cache, page_table, table_stride, key_tiles, entries,
    PAGE: tl.constexpr, GROUPS: tl.constexpr, DIM: tl.constexpr, TAIL: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = entries.dtype.element_ty
    wait_for_inputs(PDL)
    first, group = tl.program_id(0).to(tl.int64) * _GATHERED, tl.program_id(1)
    tile, key = key_tiles + first // TILE * 3, first + tl.arange(0, _GATHERED)[:, None]
    pages = page_table + tl.load(tile).to(tl.int64) * table_stride
    index = tl.load(tile + 1) + (key % TILE).to(tl.int32)
    exists = index < tl.load(tile + 2)
    slots, target = slots_of(pages, index, exists, PAGE), entries + key * (GROUPS * DIM + TAIL)
    channel = tl.arange(0, padded(DIM))[None, :]
    values = load_group(cache, slots, exists, group, GROUPS, DIM, TAIL, dtype)
    tl.store(target + group * DIM + channel, values, channel < DIM)
    if TAIL:
        channel = tl.arange(0, padded(TAIL))[None, :]
        values = load_tail(cache, slots, exists, GROUPS, DIM, TAIL, dtype)
        tl.store(target + GROUPS * DIM + channel, values, channel < TAIL)
