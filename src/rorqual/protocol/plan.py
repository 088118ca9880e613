"""One step: what the scheduler tells every rank to do, and what comes back."""

from array import array
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rorqual.config.tree_shape import TreeShape
from rorqual.protocol.offer import Offer
from rorqual.protocol.request import (
    Constraint,
    LogprobQuery,
    Request,
    Sampling,
    TokenLogprob,
    Tokens,
)

Ints = NDArray[np.int32]

# Padding points at these. No request is ever given one.
NULL_ROW = 0
NULL_PAGE = 0

# In place of a sampled token:
FAULT = -1  # the logits were not finite
NO_TOKEN = -2  # nothing was emitted: the run was shorter, or a grammar was not ready

_BLOCK_QUERIES = 64  # attention's kernels take this many at a time
_LEAST_BUNDLE = 4  # trees; with more queries than the above, they still read at the same time


class Window(msgspec.Struct, frozen=True):
    """A page space that keeps only each request's latest `tokens`."""

    tokens: int
    pages: int  # numbered from 1


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    """What each attention group's devices have room for."""

    rows: int  # numbered from 1
    pages: int  # of the space that keeps every token; numbered from 1
    page_size: int
    step_tokens: int  # prefill tokens in one step
    max_length: int  # of a request, prompt and output together
    windows: tuple[Window, ...] = ()
    queries_per_key: int = 0  # a token's heads that read one cached head; 0 if none may bundle

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    def may_bundle(self, shape: TreeShape) -> bool:
        """Whether a full bundle would take fewer blocks of queries than its trees do apart."""
        queries = self.queries_per_key * shape.nodes
        return query_blocks(_LEAST_BUNDLE * queries) < _LEAST_BUNDLE * query_blocks(queries)


class Admission(msgspec.Struct, frozen=True, kw_only=True):
    """What the devices need of a request that takes a row. Its prompt comes later, in chunks."""

    row: int
    request_id: int
    prompt_length: int
    sampling: Sampling
    logprobs: LogprobQuery | None
    constraint: Constraint | None
    min_tokens: int
    # Each of these is empty unless an option reads it:
    stop_token_ids: frozenset[int]
    prompt_ids: Tokens  # each distinct token once
    output: list[int]

    @classmethod
    def of(cls, row: int, request: Request) -> "Admission":
        sampling = request.sampling
        repeatable = request.prompt if sampling.repetition_penalty != 1 else ()
        is_short = len(request.output) < request.min_tokens
        return cls(
            row=row,
            request_id=request.id,
            prompt_length=len(request.prompt),
            sampling=sampling,
            logprobs=request.logprobs,
            constraint=request.constraint,
            min_tokens=request.min_tokens,
            stop_token_ids=request.stop_token_ids if is_short else frozenset(),
            prompt_ids=array("i", np.unique(repeatable).tolist() if repeatable else ()),
            output=request.output if sampling.has_penalties or request.constraint else [],
        )


class Chunk(msgspec.Struct, frozen=True):
    """A run of known tokens to put in a row's cache."""

    row: int
    start: int
    tokens: list[int]
    next_token: int | None  # None ends the prefill: the next token is sampled
    score_from: int | None = None  # report the logprobs of known tokens from this position on


class Bundle(NamedTuple):
    """Adjacent trees whose rows begin with the same pages, which they read together."""

    first: int  # in `GroupPlan.tree_rows`
    trees: int  # at least two
    pages: int  # 0 only in a warm-up


def query_blocks(queries: int) -> int:
    return -(-queries // _BLOCK_QUERIES)


def bundle_size(queries: int) -> int:
    """The most trees in a bundle, if each has this many queries for a cached head."""
    return max(_LEAST_BUNDLE, _BLOCK_QUERIES // queries)


class Copy(msgspec.Struct, frozen=True):
    pages: Ints  # on the device
    slots: Ints  # in the host tier: one for each page, then several for each of the next
    window_pages: list[Ints] = []  # for each of Capacity.windows


class StoreJob(msgspec.Struct, frozen=True):
    """Pages to move between the host tier and a store. Such jobs end in any order."""

    id: int
    slots: Ints
    digests: list[bytes]  # one for each slot
    offer: Offer | None = None  # with this, a read is from another server


class Transfers(msgspec.Struct):
    """Copies that start before a plan's step. Each direction's are counted, from the first plan."""

    saves: list[Copy] = []  # to the host
    loads: list[Copy] = []
    # The step reuses pages of earlier copies, so it waits until this many have finished.
    saves_awaited: int = 0
    loads_awaited: int = 0
    reads: list[StoreJob] = []  # to the host
    writes: list[StoreJob] = []


class CopyCounts(NamedTuple):
    """How many copies have finished."""

    saves: int = 0
    loads: int = 0


class Copied(msgspec.Struct, frozen=True, tag=True):
    rank: int
    counts: CopyCounts
    jobs: dict[int, int] = {}  # the StoreJobs that have just ended, and how many pages each moved


class GroupPlan(msgspec.Struct, frozen=True):
    admitted: list[Admission]
    released: list[int]  # rows, applied before `admitted`
    page_writes: Ints  # [n, 3]: row, index in the row, page; no entry is written twice
    tree_rows: Ints  # these decode
    chunks: list[Chunk]  # the shortest first
    window_writes: list[Ints] = []  # like `page_writes`, for each of Capacity.windows
    transfers: Transfers | None = None
    bundles: list[Bundle] = []
    page_copies: list[tuple[int, int]] = []  # from and to, after `transfers` and before the step

    @property
    def prefill_tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


class Plan(msgspec.Struct, frozen=True, tag=True):
    shape: TreeShape
    groups: list[GroupPlan]

    @property
    def has_step(self) -> bool:
        """If not, it only starts copies, and has no result."""
        return any(len(group.tree_rows) or group.chunks for group in self.groups)


class Balance(msgspec.Struct, frozen=True):
    """Of the experts' load over the ranks."""

    imbalance: float = 0  # the busiest rank's over the mean, as last measured; 0 until then
    copies: int = 0  # of experts, made since the workers started


class StepResult(msgspec.Struct, frozen=True, tag=True):
    """One group's step. A segment is a tree or a chunk, numbered with the trees first."""

    tokens: Ints  # [segments, longest run], each run followed by NO_TOKEN
    logprobs: dict[int, list[TokenLogprob]] = {}  # these three are keyed by segment
    prompt_logprobs: dict[int, list[TokenLogprob]] = {}
    errors: dict[int, str] = {}
    seconds: float = 0  # on the device
    graphed: bool = False
    balance: Balance | None = None


class Stats(msgspec.Struct, kw_only=True):
    """One attention group's load now, and its totals since the workers started."""

    running: int = 0
    waiting: int = 0
    used_tokens: int = 0  # KV held by running requests
    cached_tokens: int = 0  # KV that only the prefix cache holds
    host_tokens: int = 0  # KV in the host tier
    draft_steps: int = 0  # of the latest decode
    steps_total: int = 0  # this and the next four are the replica's, the same in all its groups
    graphed_steps_total: int = 0
    step_seconds_total: float = 0  # as the device timed them
    expert_imbalance: float = 0
    expert_copies_total: int = 0
    queue_seconds_total: float = 0  # from arrival to first admission, over the next many requests
    admitted_total: int = 0
    prompt_tokens_total: int = 0
    cache_hit_tokens_total: int = 0
    host_hit_tokens_total: int = 0  # loaded from the host tier
    storage_hit_tokens_total: int = 0  # read from storage into the host tier
    received_tokens_total: int = 0  # read from prefill servers
    generated_tokens_total: int = 0
    verify_steps_total: int = 0  # one for each row in each decode step
    verified_tokens_total: int = 0  # what those emitted; the ratio is the accept length
    preemptions_total: int = 0
