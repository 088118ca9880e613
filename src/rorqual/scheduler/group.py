"""One attention group: plans its part of each step, and turns the results into outputs."""

from collections import deque
from typing import NamedTuple

import msgspec
import numpy as np

from rorqual.core.deployment import Deployment
from rorqual.core.plan import FAULT, NO_TOKEN, Capacity, Chunk, GroupPlan, Ints, Stats, StepResult
from rorqual.core.request import Finish, Output
from rorqual.scheduler.pages import PagePool
from rorqual.scheduler.queue import Queue
from rorqual.scheduler.rows import Rows
from rorqual.scheduler.sequence import NOT_FINITE, Sequence


class _InFlight(NamedTuple):
    plan: GroupPlan
    sequences: list[Sequence]  # by segment


class Group:
    def __init__(self, deployment: Deployment, capacity: Capacity, outputs: list[Output]) -> None:
        self.pool = PagePool(
            capacity.pages,
            capacity.page_size,
            lookahead=int(deployment.draft is not None),
            sharing=not deployment.config.disable_radix_cache,
        )
        self._stats = Stats()
        self.rows = Rows(capacity, self.pool, deployment.tree.headroom)
        self.queue = Queue(self.rows, self._stats)
        self._outputs = outputs
        self._in_flight: deque[_InFlight] = deque()

    def launch(self, chunks: list[Chunk]) -> GroupPlan:
        plan = self.rows.plan(self.rows.due(), chunks)
        rows = plan.tree_rows.tolist() + [chunk.row for chunk in chunks]
        self._in_flight.append(_InFlight(plan, list(map(self.rows.holders.__getitem__, rows))))
        return plan

    def retire(self, result: StepResult) -> Ints:
        """Returns the length of each tree's run."""
        plan, sequences = self._in_flight.popleft()
        trees = len(plan.tree_rows)
        counts = (result.tokens != NO_TOKEN).sum(1, dtype=np.int32)
        runs = self._retire_trees(plan.tree_rows, sequences[:trees], result, counts[:trees])
        for segment, chunk in enumerate(plan.chunks, trees):
            if sequences[segment].row:
                self._retire_chunk(sequences[segment], chunk, result, segment)
        return runs

    def finish(self, sequence: Sequence, output: Output, finish: Finish) -> None:
        output.finish, output.preemptions = finish, sequence.preemptions
        self.queue.remove(sequence)
        if not self.queue.sequences:
            self.rows.check_idle()

    def stats(self) -> Stats:
        pool, running = self.pool, len(self.rows.holders)
        return msgspec.structs.replace(
            self._stats,
            running=running,
            waiting=len(self.queue.sequences) - running,
            used_tokens=(pool.total - pool.available) * pool.page_size,
            cached_tokens=pool.cached * pool.page_size,
        )

    def _retire_trees(
        self, rows: Ints, sequences: list[Sequence], result: StepResult, counts: Ints
    ) -> Ints:
        current = np.array([sequence.row for sequence in sequences], np.int32) == rows
        self.rows.in_flight[rows[current]] -= 1
        self.rows.known[rows[current]] += counts[current]
        runs = counts[current & (counts > 0)]
        self._stats.verify_steps_total += len(runs)
        self._stats.verified_tokens_total += int(runs.sum())
        self._stats.generated_tokens_total += int(runs.sum())

        tokens = result.tokens[: len(rows)]
        unusual = ~current | (counts == 0) | (tokens == FAULT).any(1)
        unusual[[s for s in (*result.logprobs, *result.errors) if s < len(rows)]] = True
        emitted, ends = tokens[tokens != NO_TOKEN].tolist(), counts.cumsum().tolist()
        start, emit = 0, self._outputs.append
        for segment, (sequence, end, is_unusual) in enumerate(
            zip(sequences, ends, unusual.tolist())
        ):
            run, request, start = emitted[start:end], sequence.request, end
            may_end = len(sequence.tokens) + len(run) >= sequence.limit
            if not (is_unusual or may_end) and request.stop_token_ids.isdisjoint(run):
                sequence.tokens += run
                emit(Output(request.id, run, 1))
            elif sequence.row:
                output = self._report(sequence, run, result, segment)
                output.verify_steps = int(bool(run))
                self._stats.generated_tokens_total -= len(run) - len(output.tokens)
        return runs

    def _retire_chunk(
        self, sequence: Sequence, chunk: Chunk, result: StepResult, segment: int
    ) -> None:
        token = int(result.tokens[segment, 0])
        if token == FAULT:
            self._outputs.append(output := Output(sequence.request.id, []))
            self.finish(sequence, output, NOT_FINITE)
            return
        sequence.computed = chunk.start + len(chunk.tokens)
        ends = chunk.next_token is None
        run = [token] if ends and token != NO_TOKEN else []
        if ends:
            self.queue.end_prefill(sequence)
            self.rows.in_flight[sequence.row] -= 1
            self.rows.known[sequence.row] += len(run)

        output = self._report(sequence, run, result, segment)
        self._stats.generated_tokens_total += len(output.tokens)
        if sequence.row:
            self.rows.publish(sequence)
        if scores := result.prompt_logprobs.get(segment):
            output.prompt_logprobs = scores
            sequence.score_from = None if ends else sequence.computed + 1
            if sequence.score_from == len(sequence.request.prompt):
                sequence.score_from = None
        if sequence.owes_cache_report:
            sequence.owes_cache_report = False
            output.cached_tokens = min(sequence.reused, len(sequence.request.prompt))
            self._stats.prompt_tokens_total += len(sequence.request.prompt)
            self._stats.cache_hit_tokens_total += output.cached_tokens

    def _report(
        self, sequence: Sequence, run: list[int], result: StepResult, segment: int
    ) -> Output:
        if error := result.errors.get(segment):
            tokens, finish = list[int](), Finish("error", error)
        else:
            tokens, finish = sequence.commit(run)
        self._outputs.append(output := Output(sequence.request.id, tokens))
        if segment in result.logprobs:
            output.logprobs = result.logprobs[segment][: len(tokens)]
        if finish:
            self.finish(sequence, output, finish)
        return output
