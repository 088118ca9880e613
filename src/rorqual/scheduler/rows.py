"""Who holds each device row and its pages: the host's mirror of one attention group."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from rorqual.kv_cache.page_pool import PagePool
from rorqual.kv_cache.radix_node import RadixNode
from rorqual.protocol.plan import (
    FAULT,
    NULL_ROW,
    Admission,
    Capacity,
    Chunk,
    GroupPlan,
    Ints,
    Stats,
)
from rorqual.scheduler.growth import Forecast, ReplyLengths
from rorqual.scheduler.host_tier import HostTier
from rorqual.scheduler.sequence import Sequence
from rorqual.scheduler.shared_prefixes import SharedPrefixes
from rorqual.scheduler.step_cost import Load

_NOBODY = np.iinfo(np.int64).max  # the hold of a free row


class Rows:
    """A row and its pages are free for the next plan as soon as they are released, even while a
    step that uses them is in flight: the device runs steps in order."""

    def __init__(
        self, capacity: Capacity, pool: PagePool, headroom: int, host: HostTier | None
    ) -> None:
        self.pool, self.host = pool, host
        self.stats = Stats()
        self.holders: dict[int, Sequence] = {}
        self.free = list(range(capacity.rows, NULL_ROW, -1))
        self._headroom = headroom
        self._prefixes = SharedPrefixes(capacity)

        # By row, so that a step's decodes are planned and committed as arrays.
        self.decoding = np.zeros(capacity.rows + 1, bool)
        self.online = np.zeros_like(self.decoding)
        self.known = np.zeros(capacity.rows + 1, np.int64)  # len(tokens)
        self.in_flight = np.zeros_like(self.known)  # steps that will each add a token or more
        self.releases = np.zeros_like(self.known)  # a result is stale if this has changed since
        self.request_ids = np.zeros_like(self.known)
        self.tokens = np.zeros(capacity.rows + 1, object)
        self._limit = np.zeros_like(self.known)
        self._room = np.zeros_like(self.known)
        self._prompt = np.zeros_like(self.known)
        self._shared = np.zeros_like(self.known)
        self._hold = np.full_like(self.known, _NOBODY)
        self._stop_ids = Counter[int]()  # of all the holders

        # What the next plan has to tell the devices:
        self._admitted: dict[int, Admission] = {}
        self._released: list[int] = []
        # For each page space, by row: the first entry of its page table that has changed.
        self._changed: list[dict[int, int]] = [{} for _ in range(1 + len(capacity.windows))]
        self._forecasts: dict[int, Forecast] = {}  # by urgency, until that plan

    def match(self, sequence: Sequence) -> list[RadixNode]:
        return self.pool.match(sequence.tokens, sequence.reusable, sequence.request.cache_salt)

    def stored(self, sequence: Sequence, prefix: list[RadixNode]) -> list[int] | None:
        """The host tier's slots that go on from `prefix`. None if more are about to."""
        return self.host.find(sequence, len(prefix)) if self.host else []

    def has_room_for(self, sequence: Sequence, prefix: list[RadixNode]) -> bool:
        # A page to spare for each running request keeps a newcomer from being preempted at once.
        needed = self._cost(sequence, prefix) + len(self.holders)
        return bool(self.free) and needed <= self.pool.available

    def can_sustain(
        self, sequence: Sequence, prefix: list[RadixNode], lengths: ReplyLengths, caution: float
    ) -> bool:
        """Whether it fits, now and as replies grow, once all that it may preempt have gone."""
        urgency, size = sequence.urgency, self.pool.page_size
        yields = self._hold < urgency
        stays = np.flatnonzero(~yields & (self._hold != _NOBODY))
        if not len(stays):
            return True
        pages = self.pool.available - self._cost(sequence, prefix) - len(stays)
        pages += sum(len(self.holders[row].lease.pages) for row in np.flatnonzero(yields).tolist())
        if pages < 0 or not (self.free or yields.any()):
            return False
        known = self.known[stays]
        allowed = self._limit[stays] - known
        if caution * (allowed.sum() + sequence.limit - len(sequence.tokens)) <= pages * size:
            return True
        if urgency not in self._forecasts:
            generated = known - self._prompt[stays]
            forecast = self._forecasts[urgency] = lengths.forecast(generated)
            forecast.growth += forecast.growth_of(generated, allowed, known - self._shared[stays])
        forecast = self._forecasts[urgency]
        peak = forecast.peak(_growth_of(sequence, len(prefix) * size, forecast))
        return caution * peak <= pages * size

    def weakest(self, below: int = _NOBODY) -> Sequence | None:
        """Who is preempted first: the newest of the least urgent, if that is under `below`."""
        if (least := self._hold.min()) >= below:
            return None
        holders = (self.holders[row] for row in np.flatnonzero(self._hold == least).tolist())
        return max(holders, key=lambda sequence: sequence.arrival)

    def admit(self, sequence: Sequence, prefix: list[RadixNode], slots: list[int]) -> None:
        request = sequence.request
        row = sequence.row = self.free.pop()
        self.holders[row] = sequence
        sequence.lease = self.pool.lease(prefix, request.cache_salt)
        self._prefixes.note(row, sequence.lease)
        sequence.computed = len(prefix) * self.pool.page_size
        sequence.reused = sequence.planned = sequence.computed + len(slots) * self.pool.page_size
        self.known[row], self._limit[row] = len(sequence.tokens), sequence.limit
        self._prompt[row], self._shared[row] = len(request.prompt), sequence.computed
        self.request_ids[row], self.tokens[row] = request.id, sequence.tokens
        self._hold[row], self.online[row] = sequence.hold, not request.background
        self.in_flight[row] = 0
        self._stop_ids.update(request.stop_token_ids)
        for changed in self._changed:
            changed[row] = 0
        fits = self.grow(sequence)
        assert fits, "admitted without checking its cost"
        if self.host and slots:
            self.host.load(sequence, slots)
        else:
            sequence.planned += self.pool.borrow(sequence.lease, sequence.tokens, sequence.reusable)
        self._admitted[row] = Admission.of(row, request)
        for urgency, forecast in self._forecasts.items():
            if sequence.hold >= urgency:
                forecast.growth += _growth_of(sequence, sequence.computed, forecast)

    def end_load(self, sequence: Sequence) -> None:
        self.stats.host_hit_tokens_total += sequence.reused - sequence.computed
        sequence.computed, sequence.load_count = sequence.reused, 0
        self.publish(sequence)

    def release(self, sequence: Sequence) -> None:
        """The one way out, for a finish, an abort and a preemption alike."""
        self.pool.publish(sequence.lease, sequence.tokens, sequence.cached)
        if self.host:
            self.host.abandon_load(sequence)
            self.host.save(sequence)
        self.pool.release(sequence.lease)
        row, sequence.row = sequence.row, NULL_ROW
        del self.holders[row]
        self.decoding[row], self.tokens[row], self._hold[row] = False, None, _NOBODY
        self.releases[row] += 1
        self._stop_ids -= Counter(sequence.request.stop_token_ids)
        self.free.append(row)
        self._released.append(row)
        self._admitted.pop(row, None)
        for changed in self._changed:
            changed.pop(row, None)
        self._forecasts.clear()

    def grow(self, sequence: Sequence) -> bool:
        """Gives it pages for the two steps that may be in flight, or changes nothing."""
        held = len(sequence.lease.pages)
        if not self.pool.grow(sequence.lease, len(sequence.tokens) + self._headroom):
            return False
        self._changed[0].setdefault(sequence.row, held)
        self._room[sequence.row] = len(sequence.lease.pages) * self.pool.page_size
        if self.decoding[sequence.row]:
            self._move_windows(sequence, len(sequence.tokens))
        return True

    def publish(self, sequence: Sequence) -> None:
        if swapped := self.pool.publish(sequence.lease, sequence.tokens, sequence.cached):
            changed = self._changed[0]
            changed[sequence.row] = min(swapped[0], changed.get(sequence.row, swapped[0]))
        self._prefixes.note(sequence.row, sequence.lease)
        self._move_windows(sequence, sequence.planned)
        if self.host and sequence.prefilled:
            self.host.save(sequence)

    def due(self) -> Ints:
        """The rows to decode: not those that the steps in flight are sure to finish."""
        due = self.decoding & (self.known + self.in_flight < self._limit)
        return np.flatnonzero(due).astype(np.int32)

    def decode_load(self, rows: Ints) -> Load:
        return Load(len(rows), int(self.known[rows].sum()), self._prefixes.common_tokens(rows))

    def full_load(self) -> Load:
        """That of a step in which every holder decodes."""
        return Load(len(self.holders), int(self.known[self._hold != _NOBODY].sum()))

    def may_end(self, rows: Ints, runs: Ints) -> NDArray[np.bool_]:
        """False for the runs that surely end nothing. `known` must include them already."""
        has_stop = np.isin(runs, [FAULT, *self._stop_ids]).any(1)
        return has_stop | (self.known[rows] >= self._limit[rows])

    def short_of_pages(self) -> list[Sequence]:
        rows = self.due()
        short = rows[self.known[rows] + self._headroom > self._room[rows]]
        return [self.holders[row] for row in short.tolist()]

    def plan(self, tree_rows: Ints, nodes: int, chunks: list[Chunk]) -> GroupPlan:
        """Adds what has changed since the last plan, and counts the step as in flight."""
        for chunk in chunks:
            self._move_windows(self.holders[chunk.row], chunk.start + len(chunk.tokens))
        page_writes, *window_writes = map(self._take_writes, range(len(self._changed)))
        tree_rows, bundles = self._prefixes.bundle(tree_rows, nodes)
        plan = GroupPlan(
            admitted=list(self._admitted.values()),
            released=self._released,
            page_writes=page_writes,
            tree_rows=tree_rows,
            chunks=chunks,
            window_writes=window_writes,
            transfers=self.host.take_transfers() if self.host else None,
            bundles=bundles,
            page_copies=self._take_copies(),
        )
        self._admitted, self._released, self._forecasts = {}, [], {}
        ending = [chunk.row for chunk in chunks if chunk.next_token is None]
        self.decoding[ending] = True
        self.in_flight[ending] += 1
        self.in_flight[tree_rows] += 1
        return plan

    def check_idle(self) -> None:
        if len(self.free) != len(self.known) - 1 or not self.pool.is_unused:
            raise AssertionError("a row or a KV page has leaked")

    def _cost(self, sequence: Sequence, prefix: list[RadixNode]) -> int:
        return self.pool.cost(prefix, len(sequence.tokens) + self._headroom)

    def _move_windows(self, sequence: Sequence, reach: int) -> None:
        """Windows get their pages a step at a time, so that a long prompt never holds many."""
        spaces = zip(self.pool.windows, sequence.lease.windows, self._changed[1:])
        for window, lease, changed in spaces:
            changed.setdefault(sequence.row, lease.first + len(lease.pages))
            window.slide(lease, sequence.cached // self.pool.page_size)
            window.grow(lease, self.pool.pages_for(reach + self._headroom))

    def _take_copies(self) -> list[tuple[int, int]]:
        copies = []
        for lease in (self.holders[row].lease for row in self._admitted):
            if lease.lender:
                copies.append((lease.lender.page, lease.pages[len(lease.nodes)]))
                self.pool.release_lender(lease)
        return copies

    def _take_writes(self, space: int) -> Ints:
        changed, self._changed[space] = self._changed[space], {}
        rows, indexes, pages = list[int](), list[int](), list[int]()
        for row, start in changed.items():
            first, held = self.holders[row].lease.pages_in(space)
            new = held[max(start - first, 0) :]
            rows += [row] * len(new)
            indexes += range(first + len(held) - len(new), first + len(held))
            pages += new
        return np.array([rows, indexes, pages], np.int32).T


def _growth_of(sequence: Sequence, reused: int, forecast: Forecast) -> NDArray[np.float64]:
    known = np.array([len(sequence.tokens)])
    prompt = len(sequence.request.prompt)
    return forecast.growth_of(known - prompt, sequence.limit - known, known - reused)
