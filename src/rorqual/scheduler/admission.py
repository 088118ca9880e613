"""Who runs next: one queue for all attention groups, with admission and preemption."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from rorqual.protocol.plan import Chunk
from rorqual.scheduler.growth import ReplyLengths
from rorqual.scheduler.placement import Place, cheapest
from rorqual.scheduler.prefill_budget import Backlog, PrefillBudget
from rorqual.scheduler.rows import Rows
from rorqual.scheduler.sequence import Sequence
from rorqual.scheduler.step_cost import StepCost
from rorqual.scheduler.waiting import WaitingLine

_OVERTAKING_WINDOW = 256  # how far back in the queue a short prompt may pass from
_PREFILL_PATIENCE = 3  # steps in which the oldest prefill lets others go first
_ADMISSION_PATIENCE = 8  # admissions of a higher priority that the oldest request lets pass
_PROTECTED_SHARE = 8  # such requests may be one in this many of those running


@dataclass
class _Round:
    """The sharing out of one step's prefill."""

    budget: PrefillBudget
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    # The pages being computed now, which are worth waiting a step for, and how urgently.
    underway: dict[object, int] = field(default_factory=dict)
    # Groups that are saving up room for a request of this urgency.
    saving: dict[int, int] = field(default_factory=dict)
    admitting: bool = True


class AdmissionQueue:
    """Online requests come before batch lines, and then higher priorities before lower.

    Among equals the shortest prompts go first, but no request is passed over for ever.
    """

    def __init__(
        self, groups: list[Rows], cost: StepCost, caution: float, clock: Callable[[], float]
    ) -> None:
        """`caution` scales the room that is kept for replies to grow."""
        self._groups, self._cost, self._caution, self._clock = groups, cost, caution, clock
        self.sequences: dict[int, Sequence] = {}  # by request id, waiting or running
        self.reply_lengths = ReplyLengths()
        self._waiting = {False: WaitingLine(), True: WaitingLine()}  # by `background`
        self._prefilling: list[Sequence] = []  # until their last chunk is back
        self._protected: set[Sequence] = set()
        self._changes = 0  # events that may have made room

    @property
    def has_waiting(self) -> bool:
        return any(self._waiting.values())

    @property
    def wants_prefill(self) -> bool:
        return self.has_waiting or any(s.unplanned for s in self._prefilling)

    def waiting_for(self, group: int) -> int:
        return sum(line.by_group[group] for line in self._waiting.values())

    def backlog(self, streams: int) -> Backlog:
        started = self._started(background=False)
        work = (self._cost.prefill_seconds(s.reused, len(s.tokens) - s.reused) for s in started)
        line = self._waiting[False]
        prefix = max((s.planned for s in (*started, *line.by_rank[:1])), default=0)
        return Backlog(streams, len(started) + len(line), max(work, default=0), prefix)

    def add(self, sequence: Sequence) -> None:
        # Until it is admitted, `planned` only tells how short its prefill is likely to be.
        for rows in map(self._groups.__getitem__, self._allowed_groups(sequence)):
            prefix = rows.match(sequence)
            pages = len(prefix) + len(rows.stored(sequence, prefix) or [])
            sequence.planned = max(sequence.planned, pages * rows.pool.page_size)
        self.sequences[sequence.request.id] = sequence
        self._waiting[sequence.request.background].add(sequence)

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[sequence.request.id]
        if not sequence.row:
            self._waiting[sequence.request.background].remove(sequence)
            return
        if not sequence.prefilled:
            self._prefilling.remove(sequence)
        self._protected.discard(sequence)
        self._groups[sequence.group].release(sequence)
        self._changes += 1

    def end_prefill(self, sequence: Sequence) -> None:
        sequence.prefilled = True
        self._prefilling.remove(sequence)
        self._changes += 1  # its pages can now be shared

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence.resumed())
        self._groups[sequence.group].stats.preemptions_total += 1

    def make_room_for_decodes(self) -> None:
        for rows in self._groups:
            for sequence in sorted(rows.short_of_pages(), key=attrgetter("rank")):
                while sequence.row and not rows.grow(sequence):
                    self.preempt(rows.weakest() or sequence)

    def chunks(self, budget: PrefillBudget) -> list[list[Chunk]]:
        """Each group's, shortest first, since attention has a cheaper path for leading ones."""
        step = _Round(budget)
        for sequence in self._prefilling:
            self._note_underway(sequence, step)
        self._share(step, background=False)
        if not self._waiting[False]:
            self._share(step, background=True)
        chunks: list[list[Chunk]] = [[] for _ in self._groups]
        for sequence, chunk in sorted(step.chunks.items(), key=lambda item: len(item[1].tokens)):
            if sequence.row:  # or it has been preempted since
                chunks[sequence.group].append(chunk)
        return chunks

    def _started(self, *, background: bool) -> list[Sequence]:
        ready = (s for s in self._prefilling if s.unplanned and not s.load_count)
        return [sequence for sequence in ready if sequence.request.background == background]

    def _share(self, step: _Round, *, background: bool) -> None:
        line, budget = self._waiting[background], step.budget
        if budget.spent:
            return
        if line:
            self._admit_next_in_line(line, step)
        started, waiting = self._started(background=background), []
        if line and any(self._is_open(g, line.by_rank[0], step) for g in range(len(self._groups))):
            waiting = line.by_rank[:_OVERTAKING_WINDOW]
        order = sorted(started + waiting, key=lambda s: (-s.urgency, s.unplanned, s.arrival))
        if oldest := min(started, key=attrgetter("arrival"), default=None):
            if oldest.passed_over == _PREFILL_PATIENCE:
                order.sort(key=lambda sequence: sequence is not oldest)
            oldest.passed_over = 0 if order[0] is oldest else oldest.passed_over + 1

        wanting = min(len({s.group for s in started}) + len(waiting), len(self._groups))
        for sequence in order:
            if budget.spent:
                break
            if self.sequences[sequence.request.id] is not sequence:
                continue  # preempted a moment ago
            if not sequence.row and not (step.admitting and self._admit(sequence, step)):
                if sequence.refused_at == self._changes and sequence.request.group is None:
                    step.admitting = False  # every group is saving room for it
                continue
            if sequence.load_count:
                continue
            if sequence.group not in budget.full and (
                size := budget.take(sequence.group, sequence.planned, sequence.unplanned, wanting)
            ):
                step.chunks[sequence] = sequence.next_chunk(size)

    def _admit_next_in_line(self, line: WaitingLine, step: _Round) -> None:
        """Its row does not wait for the budget, or shorter prompts could pass it for ever."""
        oldest, running = line.by_arrival[0], sum(len(rows.holders) for rows in self._groups)
        may_protect = len(self._protected) <= running // _PROTECTED_SHARE
        overdue = oldest.passed_over >= _ADMISSION_PATIENCE and may_protect
        first = oldest if overdue else line.by_rank[0]
        started = self._started(background=first.request.background)
        if not overdue and any(other.rank < first.rank for other in started):
            return
        self._admit(first, step, protect=overdue)

    def _admit(self, sequence: Sequence, step: _Round, *, protect: bool = False) -> bool:
        if sequence.refused_at == self._changes:
            self._refuse(sequence, step)
            return False
        if not (place := self._place(sequence, step)):
            return False
        rows, line = self._groups[place.group], self._waiting[sequence.request.background]
        while not rows.has_room_for(sequence, place.prefix):
            if not (weaker := rows.weakest(below=sequence.urgency)):  # they shared their pages
                self._refuse(sequence, step)
                return False
            self.preempt(weaker)
            # Saving the victim's pages may have taken some of the slots.
            place = place._replace(slots=rows.stored(sequence, place.prefix) or [])

        if (oldest := line.by_arrival[0]).urgency < sequence.urgency:
            oldest.passed_over += 1
        line.remove(sequence)
        sequence.group, sequence.protected, sequence.passed_over = place.group, protect, 0
        rows.admit(sequence, place.prefix, place.slots)
        self._prefilling.append(sequence)
        if protect:
            self._protected.add(sequence)
        self._note_underway(sequence, step)
        if sequence.queue_seconds is None:
            sequence.queue_seconds = self._clock() - sequence.arrived_at
            rows.stats.queue_seconds_total += sequence.queue_seconds
            rows.stats.admitted_total += 1
        return True

    def _place(self, sequence: Sequence, step: _Round) -> Place | None:
        """Where it should run, or None if it has to wait."""
        allowed, places = self._allowed_groups(sequence), []
        groups = [group for group in allowed if self._is_open(group, sequence, step)]
        for group in groups:
            rows = self._groups[group]
            prefix = rows.match(sequence)
            entry = rows.pool.next_entry(prefix, sequence.tokens, sequence.request.cache_salt)
            is_coming = entry in step.underway and step.underway[entry] >= sequence.urgency
            slots = rows.stored(sequence, prefix)
            if slots is None or (is_coming and sequence.score_from is None):
                return None
            if rows.can_sustain(sequence, prefix, self.reply_lengths, self._caution):
                places.append(Place(group, prefix, slots))
        if not places:
            if not any(group in step.saving for group in allowed):
                self._refuse(sequence, step)
            return None
        # Preemption is the last resort.
        roomy = [p for p in places if self._groups[p.group].has_room_for(sequence, p.prefix)]
        place = cheapest(roomy or places, sequence, self._groups, self._prefilling, self._cost)
        if place.group in step.budget.full:  # the next step will do, and so for those behind it
            step.admitting = False
            return None
        return place

    def _refuse(self, sequence: Sequence, step: _Round) -> None:
        """Smaller requests must not keep taking the room that it waits for."""
        sequence.refused_at = self._changes
        for group in self._allowed_groups(sequence):
            step.saving[group] = max(sequence.urgency, step.saving.get(group, sequence.urgency))

    def _allowed_groups(self, sequence: Sequence) -> range:
        chosen = sequence.request.group
        return range(len(self._groups)) if chosen is None else range(chosen, chosen + 1)

    def _is_open(self, group: int, sequence: Sequence, step: _Round) -> bool:
        """Where room is being saved, a more urgent request may still come and make its own."""
        rows = self._groups[group]
        if group in step.saving:
            return sequence.urgency > step.saving[group] and bool(rows.weakest(sequence.urgency))
        return bool(rows.free or rows.weakest(sequence.urgency))

    def _note_underway(self, sequence: Sequence, step: _Round) -> None:
        pool, lease = self._groups[sequence.group].pool, sequence.lease
        if entry := pool.next_entry(lease.nodes, sequence.tokens, lease.salt):
            step.underway[entry] = max(sequence.urgency, step.underway.get(entry, sequence.urgency))
