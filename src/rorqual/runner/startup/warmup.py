"""Made-up steps that reach every kernel, for warming up, measuring memory and compiling ahead.

Their rows have no pages, so all that they write lands in the null page.
"""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np

from rorqual.config.attention import attention_shape
from rorqual.config.deployment import Deployment
from rorqual.config.tree_shape import PLAIN, TreeShape
from rorqual.models.build import META, build_model
from rorqual.ops.interface import Ops
from rorqual.ops.runtime.platform import Platform
from rorqual.parallel.comm import Comm
from rorqual.protocol.buckets import Buckets, uses_graphs
from rorqual.protocol.plan import Admission, Bundle, Capacity, Chunk, GroupPlan, Plan
from rorqual.protocol.request import LogprobQuery, Request, Sampling
from rorqual.runner.runner import Runner
from rorqual.runner.startup.memory import capacity_for

LARGEST = 2  # see WarmupPlans.padded
_ON_LONGEST_PREFIX = 256  # tokens

_EVERY_OPTION = Request(
    id=0,
    prompt=array("i", [0]),
    max_tokens=1,
    sampling=Sampling(
        temperature=1, top_p=0.9, top_k=5, min_p=0.1, presence_penalty=1, logit_bias={0: 1}
    ),
    logprobs=LogprobQuery(top=2, token_ids=(0,), prompt_from=1),
)


class WarmupPlans:
    def __init__(
        self, deployment: Deployment, capacity: Capacity, only_for: int | None = None
    ) -> None:
        """With `only_for`, an attention group, leaves out steps that would teach it nothing."""
        self._deployment, self._capacity, self._only_for = deployment, capacity, only_for
        self._longest = min(capacity.step_tokens, capacity.max_length - 1)

    def eager(self) -> Iterator[Plan]:
        """Steps to run without padding."""
        yield from self.worst_case()
        yield from self._prefills()
        for trees in _powers_of_two(self._capacity.rows):
            for shape in self._deployment.tree_shapes:
                yield self._plan(shape, trees, [])
                if self._capacity.may_bundle(shape) and trees > 1:
                    yield self._plan(shape, trees, [], bundled=True)

    def padded(self, buckets: Buckets) -> list[Plan]:
        """A step for each graph, the largest first. The first LARGEST are the step with the most
        rows of logits and that with the most tokens; no other needs more memory than both."""
        every = range(self._deployment.layout.attention_groups)
        plans = [
            self._plan(shape, trees, self._chunks(tokens, prefix=0), groups=every, bundled=bundled)
            for trees, tokens, bundled in buckets.all
            for shape in (self._deployment.tree_shapes if trees else [PLAIN])
            if self._capacity.may_bundle(shape) or not bundled
        ]
        plans.sort(key=lambda plan: sum(step_tokens(plan)), reverse=True)
        most_logits = max(range(len(plans)), key=lambda index: step_tokens(plans[index])[0])
        return [plans.pop(most_logits), *plans]

    def worst_case(self) -> Iterator[Plan]:
        """The fullest step, and the longest prefix. Both at once would take many seconds and no
        more memory, since attention works through a prefix in a fixed workspace."""
        chunks = self._chunks(self._capacity.step_tokens, prefix=self._longest)
        trees = self._capacity.rows - len(chunks)
        yield from self._in_turns(self._deployment.tree, trees, chunks)
        shapes = [*filter(self._capacity.may_bundle, self._deployment.tree_shapes)]
        if shapes and trees > 1:
            yield self._plan(shapes[-1], trees, chunks, bundled=True)
        for tokens in (1, min(_ON_LONGEST_PREFIX, self._longest)):
            yield from self._in_turns(PLAIN, 0, self._chunks(tokens, self._capacity.max_length))
        if top_k := attention_shape(self._deployment.model).top_k:
            # If any step attends under a mask, then long chunks that end just past the top-k do.
            end = top_k + 1
            size = min(end, self._longest)
            chunks = self._chunks(size, end - size) * (self._capacity.step_tokens // size)
            yield from self._in_turns(PLAIN, 0, chunks[: self._capacity.rows])
        yield from self.every_option()

    def every_option(self) -> Iterator[Plan]:
        prompt = Chunk(1, 0, [0] * min(self._longest, 300), None, score_from=1)
        yield self._plan(PLAIN, 0, [prompt], admitted=[Admission.of(1, _EVERY_OPTION)])
        if self._deployment.layout.attention_groups > 1:
            yield from self._in_turns(PLAIN, 0, [prompt])
        for shape in self._deployment.tree_shapes:
            yield self._plan(shape, 1, [])
        yield self._plan(PLAIN, 0, [Chunk(1, 0, [0], None)], released=[1])

    def _prefills(self) -> Iterator[Plan]:
        for tokens in _powers_of_two(self._capacity.step_tokens):
            yield from self._in_turns(PLAIN, 0, self._chunks(tokens, prefix=0))
            yield from self._in_turns(self._deployment.tree, 1, self._chunks(tokens, prefix=tokens))
        # A sparse model attends densely only where no tree and no long prefix is in the step.
        yield from self._in_turns(PLAIN, 0, self._chunks(min(4, self._longest), prefix=32))
        for rows in _powers_of_two(min(self._capacity.rows, self._capacity.step_tokens))[1:]:
            chunks = [Chunk(row + 1, 0, [0], None) for row in range(rows)]
            yield from self._in_turns(PLAIN, 0, chunks)

    def _chunks(self, tokens: int, prefix: int) -> list[Chunk]:
        """Unfinished prefills, which leave their row as it was."""
        sizes = [min(self._longest, tokens - done) for done in range(0, tokens, self._longest)]
        vocab, longest = self._deployment.model.vocab_size, self._capacity.max_length - 1
        return [
            Chunk(1, min(prefix, longest - size), [i % vocab for i in range(size)], 0)
            for size in sizes[: self._capacity.rows]
        ]

    def _in_turns(self, shape: TreeShape, trees: int, chunks: list[Chunk]) -> Iterator[Plan]:
        """Steps that give the chunks to every group: to the first alone, then to as many at once
        as a step's tokens allow."""
        yield self._plan(shape, trees, chunks)
        others = range(1, self._deployment.layout.attention_groups)
        at_once = self._capacity.step_tokens // sum(len(chunk.tokens) for chunk in chunks)
        for turn, first in enumerate(range(0, len(others), at_once)):
            groups = others[first : first + at_once]
            if not turn or self._only_for in (None, *groups):
                yield self._plan(shape, trees, chunks, groups=groups)

    def _plan(
        self,
        shape: TreeShape,
        trees: int,
        chunks: list[Chunk],
        admitted: list[Admission] | None = None,
        released: list[int] | None = None,
        groups: range = range(1),
        bundled: bool = False,
    ) -> Plan:
        """Every group gets the trees, and `groups` get the chunks too."""
        rows = np.arange(1, trees + 1, dtype=np.int32)
        no_pages, bundles = np.zeros((0, 3), np.int32), [Bundle(0, 2, 0)] * bundled
        without = GroupPlan(admitted or [], released or [], no_pages, rows, [], bundles=bundles)
        with_chunks = msgspec.structs.replace(without, chunks=chunks)
        every = range(self._deployment.layout.attention_groups)
        return Plan(shape, [with_chunks if index in groups else without for index in every])


def pad_steps(deployment: Deployment, runner: Runner) -> list[Plan]:
    """Has the runner pad its steps, and returns one step for each graph that it may capture."""
    if not uses_graphs(deployment):
        return []
    runner.buckets = Buckets(deployment, runner.capacity)
    return WarmupPlans(deployment, runner.capacity).padded(runner.buckets)


def run_alone(runner: Runner, plan: Plan) -> None:
    runner.step(plan)
    runner.step(None)
    runner.state.rows.lengths.zero_()  # or the made-up rows would outgrow the context


def trace_warmup(deployment: Deployment, comm: Comm, ops: Ops, platform: Platform) -> Runner:
    """Runs the warm-up on the meta device, with one layer of each kind."""
    deployment = replace(deployment, model=deployment.model.one_layer_of_each_kind())
    tokens = deployment.config.max_total_tokens or 2 * deployment.context_length + 1024
    capacity = capacity_for(deployment, tokens)
    runner = Runner(deployment, build_model(deployment, comm, ops, platform, META), capacity)
    warmup = WarmupPlans(deployment, capacity, only_for=comm.rank.group.index)
    for plan in warmup.eager():
        runner.step(plan)
    for plan in pad_steps(deployment, runner):
        runner.step(plan)
    return runner


def step_tokens(plan: Plan) -> tuple[int, int]:
    """The first group's tree nodes, each of which has a row of logits, and its prefill tokens."""
    group = plan.groups[0]
    return len(group.tree_rows) * plan.shape.nodes, sum(len(chunk.tokens) for chunk in group.chunks)


def _powers_of_two(largest: int) -> list[int]:
    """Kernels are chosen by the power of two that a count rounds up to."""
    return [min(1 << power, largest) for power in range((largest - 1).bit_length() + 1)]
