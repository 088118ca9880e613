"""Carries out plans on one device, a step ahead of the results that it returns."""

import logging
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from rorqual.config.deployment import Deployment
from rorqual.models.model import Model
from rorqual.protocol.buckets import Bucket, Buckets
from rorqual.protocol.plan import (
    NO_TOKEN,
    Admission,
    Balance,
    Capacity,
    Copied,
    CopyCounts,
    GroupPlan,
    Plan,
    StepResult,
)
from rorqual.protocol.request import LogprobQuery
from rorqual.runner.balancer import Balancer
from rorqual.runner.device_state import DeviceState
from rorqual.runner.graphs import Graphs
from rorqual.runner.host_cache import HostCache
from rorqual.runner.inputs import InputBuffers, StepInputs
from rorqual.runner.piecewise import PiecewiseStep
from rorqual.runner.sampling.constraints import Constraints, Watch
from rorqual.runner.sampling.logprobs import Scores, score_outputs, score_prompts
from rorqual.runner.sampling.masks import MaskBuilder
from rorqual.runner.speculation.mtp_cache import MOST_TOKENS, DeferredEntries
from rorqual.runner.step import Step
from rorqual.runner.transfer import Mark, Readback

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class _PendingStep:
    """A step whose result has not been read. The dicts are keyed by segment."""

    plan: GroupPlan
    longest_run: int
    runs: Readback  # the trees', then the chunks'
    scores: tuple[Scores, Scores] | None
    watch: Watch | None
    errors: dict[int, str]
    graphed: bool
    began: Mark
    ended: Mark
    balance: Balance | None

    def read(self, constraints: Constraints) -> StepResult:
        trees, chunks, runs = len(self.plan.tree_rows), len(self.plan.chunks), self.runs.get()
        tokens = np.full((trees + chunks, self.longest_run), NO_TOKEN, np.int32)
        if trees:
            tokens[:trees] = runs[0][:trees]
        if chunks:
            tokens[trees:, :1] = runs[-1][:chunks]
        if self.watch:
            self.errors |= constraints.observe(self.watch, tokens)
        outputs, prompts = (scores.read() for scores in self.scores) if self.scores else ({}, {})
        seconds = self.ended.seconds_since(self.began)
        return StepResult(
            tokens, outputs, prompts, self.errors, seconds, self.graphed, self.balance
        )


class Runner:
    def __init__(
        self,
        deployment: Deployment,
        model: Model,
        capacity: Capacity,
        mask_builder: MaskBuilder | None = None,
    ) -> None:
        """Without `mask_builder`, it can only run made-up steps: it ignores constraints."""
        self.model, self.capacity = model, capacity
        self.state = DeviceState(model, capacity, deployment.tree)
        self.buckets: Buckets | None = None  # start-up sets these two, on a GPU
        self.graphs: Graphs | None = None
        self.host_cache: HostCache | None = None  # the worker attaches it
        self.balancer: Balancer | None = None  # it starts after the warm-up
        self._copied = CopyCounts()
        self._deferred = DeferredEntries(model, self.state, min(MOST_TOKENS, capacity.step_tokens))
        group = model.comm.rank.group
        self._group = group.index
        self._buffers = InputBuffers(
            capacity, deployment.tree, group.index, group.count, model.device
        )
        self._constraints = Constraints(self.state, mask_builder, model.comm.heads)
        self._launched: _PendingStep | None = None
        # By row, for the few requests that need them:
        self._queries: dict[int, LogprobQuery] = {}
        self._errors: dict[int, str] = {}

    @property
    def busy(self) -> bool:
        """Whether the device is still working on a step."""
        return self._launched is not None and not self._launched.ended.reached

    def newly_copied(self) -> Copied | None:
        """This rank's finished copies, if there are more than at the last call."""
        if not self.host_cache:
            return None
        counts, jobs = self.host_cache.copied, self.host_cache.ended_jobs()
        if counts == self._copied and not jobs:
            return None
        self._copied = counts
        return Copied(self.model.comm.rank.world.index, counts, jobs)

    @torch.inference_mode()
    def step(self, plan: Plan | None) -> StepResult | None:
        """Launches `plan`, and returns the result of the plan before it.

        That result is read while the device runs the forward pass, in time for the grammars to
        catch up before the sampler needs their masks.
        """
        earlier, self._launched = self._launched, None
        if plan:
            self._update_rows(ours := plan.groups[self._group])
            if ours.released or ours.transfers or ours.page_copies:
                self._deferred.write()  # before their pages are copied, or change hands
            if self.host_cache and ours.transfers:
                self.host_cache.start(ours.transfers)
            for source, target in ours.page_copies:
                self.state.cache.copy_page(source, target)
        if plan is None or not plan.has_step:
            return earlier.read(self._constraints) if earlier else None
        # Timed from the end of the step before, so that any wait for the host counts as its cost.
        began = earlier.ended if earlier else Mark(self.model.device)
        bucket = self.buckets.of(plan) if self.buckets else None
        inputs = self._buffers.stage(plan, bucket)
        self._deferred.write_if_due(ours, is_plain=inputs.is_plain)
        step = self._step_for(inputs, bucket)

        step.draft()
        drafts = self._constraints.read_drafts(step)
        step.forward()
        result = earlier.read(self._constraints) if earlier else None
        watch = self._constraints.prepare(ours, step, drafts)
        step.sample()

        runs = Readback(*(runs.tokens for runs in (step.tree_runs, step.chunk_runs) if runs))
        if step.unwritten:
            self._deferred.add(step.unwritten, ours)
        scores = None
        if queries := _by_segment(self._queries, ours):
            arguments = (self.model, step, ours, queries)
            scores = (score_outputs(*arguments), score_prompts(*arguments))
        self._launched = _PendingStep(
            plan=ours,
            longest_run=plan.shape.longest_run,
            runs=runs,
            scores=scores,
            watch=watch,
            errors=_by_segment(self._errors, ours),
            graphed=step.graphed,
            began=began,
            ended=Mark(self.model.device),
            balance=self.balancer.balance if self.balancer else None,
        )
        if self.graphs and bucket and not step.graphed:  # it has just loaded its kernels
            self.graphs.capture(inputs, bucket)
        if self.balancer:
            self.balancer.after_step()
        return result

    def _step_for(self, inputs: StepInputs, bucket: Bucket | None) -> Step:
        if self.graphs and bucket and (captured := self.graphs.get(inputs, bucket)):
            return captured
        kind = PiecewiseStep if bucket and bucket.tokens else Step
        return kind(self.model, self.state, inputs)

    def _update_rows(self, plan: GroupPlan) -> None:
        for row in plan.released:
            self._constraints.release(row)
            for by_row in (self._queries, self._errors):
                by_row.pop(row, None)
        self.state.write_pages(plan)
        if plan.admitted:
            self._admit(plan.admitted)

    def _admit(self, admissions: list[Admission]) -> None:
        try:
            self.state.admit(admissions, self._constraints.eos_ids)
        except (ValueError, OverflowError, IndexError) as error:
            if len(admissions) > 1:  # find which it was, so that it fails alone
                for admission in admissions:
                    self._admit([admission])
                return
            log.exception("request %d could not be admitted", admissions[0].request_id)
            self._errors[admissions[0].row] = f"the request could not be started: {error}"
            return
        for admission in admissions:
            if admission.logprobs:
                self._queries[admission.row] = admission.logprobs
            self._constraints.open(admission)


def _by_segment(by_row: dict[int, T], plan: GroupPlan) -> dict[int, T]:
    if not by_row:
        return {}
    rows = plan.tree_rows.tolist() + [chunk.row for chunk in plan.chunks]
    return {segment: by_row[row] for segment, row in enumerate(rows) if row in by_row}
