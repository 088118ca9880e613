"""The one scheduler of a replica. It runs a step ahead of the results that it has seen."""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import count, zip_longest
from typing import NamedTuple

import msgspec
import numpy as np

from rorqual.config.deployment import Deployment
from rorqual.config.tree_shape import PLAIN, TreeShape
from rorqual.kv_cache.host_index import HostIndex
from rorqual.kv_cache.page_pool import PagePool
from rorqual.protocol.buckets import Buckets, uses_graphs
from rorqual.protocol.kv_events import KvEvent
from rorqual.protocol.plan import (
    Balance,
    Capacity,
    Chunk,
    Copied,
    GroupPlan,
    Ints,
    Plan,
    Stats,
    StepResult,
)
from rorqual.protocol.request import Finish, Output, Request
from rorqual.scheduler.admission import AdmissionQueue
from rorqual.scheduler.attention_group import AttentionGroup
from rorqual.scheduler.draft_policy import DraftPolicy
from rorqual.scheduler.exports import Exports
from rorqual.scheduler.host_tier import HostTier, Tiers
from rorqual.scheduler.prefetch import Prefetcher
from rorqual.scheduler.prefill_budget import LONGEST_GAP, PrefillBudget, step_limit
from rorqual.scheduler.rows import Rows
from rorqual.scheduler.sequence import ABORT, Sequence
from rorqual.scheduler.step_cost import Load, StepCost

# A plan is made this long before the device needs it: the greater of these seconds, and this share
# of the step before.
_LEAST_LEAD, _LEAD_SHARE = 0.0025, 0.2
_ROOM_FOR_A_LAUNCH = 0.5  # of the longest gap, which a step without graphs may take to launch


class _PlannedStep(NamedTuple):
    shape: TreeShape
    loads: list[Load]
    planned_at: float
    has_graph: bool


class Scheduler:
    def __init__(
        self,
        deployment: Deployment,
        capacity: Capacity,
        clock: Callable[[], float] = time.monotonic,
        tiers: Tiers | None = None,
    ) -> None:
        config = deployment.config
        self._capacity, self._clock = capacity, clock
        self._target_gap = config.target_gap_ms and config.target_gap_ms / 1000
        self._buckets = Buckets(deployment, capacity) if uses_graphs(deployment) else None
        self._cost = StepCost(deployment)
        self._policy = DraftPolicy(deployment.tree_shapes, self._cost)
        self._outputs: list[Output] = []
        lookahead, sharing = int(deployment.draft is not None), config.has_prefix_cache
        pools = [
            PagePool(capacity, lookahead=lookahead, sharing=sharing, events=bool(config.kv_events))
            for _ in range(deployment.layout.attention_groups)
        ]
        self._group_ranks = deployment.layout.ranks // len(pools)
        storage = config.hicache_storage_backend is not None
        tables, window_slots, exporters = tiers or Tiers([], [], [])
        self._hosts = [
            HostTier(pool, HostIndex(table), self._group_ranks, window_slots, storage=storage)
            for pool, table in zip(pools, tables)
        ]
        headroom = deployment.tree.headroom
        rows = [Rows(capacity, p, headroom, host) for p, host in zip_longest(pools, self._hosts)]
        self.queue = AdmissionQueue(rows, self._cost, config.schedule_conservativeness, clock)
        self._exports = list(map(Exports, self._hosts, exporters))
        self.groups = [
            AttentionGroup(ours, self.queue, self._outputs, exports)
            for ours, exports in zip_longest(rows, self._exports)
        ]
        least_tokens = config.hicache_storage_min_tokens if storage else None
        self.prefetcher = Prefetcher(rows, self._hosts, self.queue.add, least_tokens)
        self._arrivals = count()
        self._in_flight: deque[_PlannedStep] = deque()
        self._device_free_at = -math.inf  # the end of the latest retired step, or a little before
        self._steps = self._graphed_steps = self._draft_steps = 0
        self._step_seconds, self._balance = 0.0, Balance()

    @property
    def idle(self) -> bool:
        copying = any(host.busy for host in self._hosts)
        return not (self._in_flight or self._outputs or self._has_requests or copying)

    @property
    def _has_requests(self) -> bool:
        return bool(self.queue.sequences or self.prefetcher.sequences)

    @property
    def slack(self) -> float:
        """The seconds that the next plan can wait without the device running out of work.

        A request that arrives meanwhile starts a whole step sooner.
        """
        if not self._in_flight or self.queue.has_waiting:
            return 0
        step = self._in_flight[0]
        seconds = self._cost.seconds(step.shape, step.loads)
        ends_at = max(step.planned_at, self._device_free_at) + seconds
        return max(ends_at - max(_LEAST_LEAD, _LEAD_SHARE * seconds) - self._clock(), 0)

    def submit(self, request: Request) -> None:
        sequence = Sequence.of(request, next(self._arrivals), self._clock())
        if problem := self._problem_with(sequence):
            self._outputs.append(Output(request.id, [], finish=Finish("error", problem)))
        else:
            self.prefetcher.add(sequence)

    def abort(self, request_id: int) -> None:
        if self.prefetcher.forget(request_id):
            self._outputs.append(Output(request_id, [], finish=ABORT))
        elif sequence := self.queue.sequences.get(request_id):
            self._outputs.append(output := Output(request_id, []))
            self.groups[sequence.group].finish(sequence, output, ABORT)

    def flush_cache(self) -> bool:
        if self._has_requests:
            return False
        for group in self.groups:
            group.pool.flush()
        for host in self._hosts:
            host.index.flush()
        for events in filter(None, (group.pool.events for group in self.groups)):
            events.cleared()
        return True

    def plan(self) -> Plan | None:
        if self._in_flight and self._must_report_first(self._in_flight[0]):
            return None
        self.queue.make_room_for_decodes()
        due = [group.rows.due() for group in self.groups]
        decodes = [group.rows.decode_load(rows) for group, rows in zip(self.groups, due)]
        shape = PLAIN
        if any(map(len, due)):
            shape = self._policy.choose(decodes)
            self._draft_steps = shape.steps

        chunks: list[list[Chunk]] = [[] for _ in self.groups]
        if self.queue.wants_prefill:
            backlog = self.queue.backlog(self._streams(due))
            seconds = step_limit(self._target_gap, backlog, self._cost, shape, decodes)
            budget = PrefillBudget(self._cost, shape, decodes, self._capacity.step_tokens, seconds)
            chunks = self.queue.chunks(budget)
            due = [group.rows.due() for group in self.groups]  # some may have been preempted
        if not any(map(len, due)):
            if not any(chunks) and not any(host.has_unsent for host in self._hosts):
                return None
            shape = PLAIN

        parts = zip(self.groups, due, chunks)
        plan = Plan(shape, [g.rows.plan(rows, shape.nodes, ours) for g, rows, ours in parts])
        for part in plan.groups:
            for admission in part.admitted:
                self.prefetcher.forget(admission.request_id)
        if plan.has_step:
            for group, part in zip(self.groups, plan.groups):
                group.launch(part)
            loads = [_load_of(group.rows, part) for group, part in zip(self.groups, plan.groups)]
            has_graph = bool(self._buckets and self._buckets.of(plan))
            self._in_flight.append(_PlannedStep(shape, loads, self._clock(), has_graph))
        return plan

    def note_copied(self, copied: Copied) -> None:
        group, rank = divmod(copied.rank, self._group_ranks)
        for sequence in self._hosts[group].note_copied(rank, copied.counts):
            self.groups[group].rows.end_load(sequence)
        for read in self._hosts[group].store.note_ended(copied.jobs):
            self.prefetcher.end_read(group, read)

    def retire(self, results: list[StepResult]) -> None:
        """Takes each group's result of the oldest step in flight."""
        step, seconds = self._in_flight.popleft(), results[0].seconds  # the groups keep in step
        began = max(step.planned_at, self._device_free_at)
        self._device_free_at = min(began + seconds, self._clock())
        self._steps += 1
        self._graphed_steps += results[0].graphed
        self._step_seconds += seconds
        self._balance = results[0].balance or self._balance
        self._cost.observe(step.shape, step.loads, seconds)
        runs = [group.retire(result) for group, result in zip(self.groups, results, strict=True)]
        if any(load.trees for load in step.loads):
            self._policy.observe_runs(step.shape, np.concatenate(runs))

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs.copy()
        self._outputs.clear()
        for exports in self._exports:
            outputs += exports.take_outputs()
        return outputs

    def take_kv_events(self) -> dict[int, list[KvEvent]]:
        """By attention group."""
        logs = enumerate(group.pool.events for group in self.groups)
        return {index: events for index, log in logs if log and (events := log.take())}

    def stats(self) -> list[Stats]:
        return [
            msgspec.structs.replace(
                group.rows.stats,
                running=len(group.rows.holders),
                waiting=self.queue.waiting_for(index)
                + len(self.prefetcher.sequences) * (not index),
                used_tokens=(group.pool.total - group.pool.available) * group.pool.page_size,
                cached_tokens=group.pool.cached * group.pool.page_size,
                host_tokens=len(group.rows.host.index) * group.pool.page_size
                if group.rows.host
                else 0,
                draft_steps=self._draft_steps,
                steps_total=self._steps,
                graphed_steps_total=self._graphed_steps,
                step_seconds_total=self._step_seconds,
                expert_imbalance=self._balance.imbalance,
                expert_copies_total=self._balance.copies,
            )
            for index, group in enumerate(self.groups)
        ]

    def _must_report_first(self, step: _PlannedStep) -> bool:
        """A step's tokens go out once the next is launched, which without graphs takes long.

        Where streams have no time left for that, the device waits a moment instead.
        """
        if step.has_graph:
            return False
        longest = (1 - _ROOM_FOR_A_LAUNCH) * (self._target_gap or LONGEST_GAP)
        streams = self._streams([group.rows.due() for group in self.groups])
        return streams > 0 and self._cost.seconds(step.shape, step.loads) > longest

    def _streams(self, due: list[Ints]) -> int:
        return sum(int(g.rows.online[rows].sum()) for g, rows in zip(self.groups, due))

    def _problem_with(self, sequence: Sequence) -> str | None:
        """The engine checks these too; a request that slipped past would wait for ever."""
        if not 0 < len(sequence.tokens) <= sequence.limit <= self._capacity.max_length:
            return f"a request needs a prompt, and at most {self._capacity.max_length} tokens"
        if not 0 <= (sequence.request.group or 0) < len(self.groups):
            return f"there is no attention group {sequence.request.group}"
        return None


def _load_of(rows: Rows, plan: GroupPlan) -> Load:
    load = rows.decode_load(plan.tree_rows)
    for chunk in plan.chunks:
        load = load.with_chunk(chunk.start, len(chunk.tokens))
    return load
