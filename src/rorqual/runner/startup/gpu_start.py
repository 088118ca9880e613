"""Turns a model on a GPU into a warm runner, whose KV pool takes the memory that is left.

A graph holds the pool's address, so the pool must exist before the graphs, and yet it should be
sized after them. So a trial runner with no pool goes first: it runs every warm-up step, which
loads the kernels and makes NCCL's largest collectives, and captures a sample of the graphs. What
the driver then has free sizes the real pool. The real runner watches free memory as it captures,
and starts over with a smaller pool if that runs low.

Every rank does all this in step, and decides from readings that all have agreed on.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from statistics import median_low

import msgspec
import torch

from rorqual.config.deployment import Deployment
from rorqual.config.history import History
from rorqual.models.model import Model
from rorqual.protocol.plan import Capacity, Plan
from rorqual.runner.capture import Recorder
from rorqual.runner.graphs import Graphs
from rorqual.runner.runner import Runner
from rorqual.runner.sampling.masks import MaskBuilder
from rorqual.runner.startup import memory
from rorqual.runner.startup.devices import GpuMemory
from rorqual.runner.startup.warmup import LARGEST, WarmupPlans, pad_steps, run_alone
from rorqual.runner.startup.workspace import MARGIN, POOL_SLACK, Workspace

Progress = Callable[[str], None]

_SAMPLED_GRAPHS = 12
_GRAPHS_BETWEEN_READINGS = 16
_LEAST_FREE = MARGIN // 2
_ATTEMPTS = 5
_STEPS_DO_NOT_FIT = (
    "the weights fit, but the largest step does not: "
    "lower --chunked-prefill-size or --max-running-requests, or raise --tp"
)

log = logging.getLogger(__name__)


class _PresizedRecorder(Recorder):
    """Its pool starts as one block, which every graph divides as it likes.

    Left to grow, the pool would keep each block that any graph has asked for, since torch neither
    joins nor frees them. A graph that wants one larger block than those before it adds to the pile.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__()

        def take_the_block() -> None:
            torch.empty(size, dtype=torch.uint8, device=device)[:1].zero_()

        self._holder = self.record(take_the_block)  # a pool lives only while it has a graph


class GpuStart:
    def __init__(
        self,
        deployment: Deployment,
        model: Model,
        mask_builder: MaskBuilder,
        gpu: GpuMemory,
        progress: Progress,
    ) -> None:
        self._deployment, self._model, self._mask_builder = deployment, model, mask_builder
        self._gpu, self._progress = gpu, progress

    def run(self, history: History) -> tuple[Runner, Workspace | None]:
        """The workspace is None if the pool's size was known, and nothing was measured."""
        if history.kv_tokens:
            if runner := self._resume(history.kv_tokens):
                return runner, None
            log.warning("the KV pool no longer fits, so memory is measured again")
        workspace = self._measure()._replace(margin=MARGIN * (1 + history.out_of_memory))
        token_bytes = self._model.cache_spec.token_bytes
        capacity = self._fit(workspace.total)
        for attempt in range(_ATTEMPTS):
            if runner := self._warm_runner(capacity, workspace.step):
                return runner, workspace
            # Flags may have kept the pool smaller than the room, so cut from the pool itself.
            unused = self._gpu.total - self._model.weight_bytes - capacity.tokens * token_bytes
            more = max(unused - workspace.total, 0) + (_LEAST_FREE << attempt)
            workspace = workspace._replace(margin=workspace.margin + more)
            capacity = self._fit(workspace.total)
            log.warning("memory ran short, so the KV pool shrinks to %d tokens", capacity.tokens)
        raise memory.DoesNotFit("GPU memory keeps running short; is another process taking it?")

    def _fit(self, workspace: int) -> Capacity:
        fits = memory.fit(self._deployment, self._model, self._gpu.total, workspace)
        return memory.capacity_for(self._deployment, self._model.comm.world.least(fits.tokens))

    def _measure(self) -> Workspace:
        try:
            return self._trial(self._fit(workspace=0))
        except torch.OutOfMemoryError:
            raise memory.DoesNotFit(_STEPS_DO_NOT_FIT) from None

    def _trial(self, capacity: Capacity) -> Workspace:
        gpu, warmup = self._gpu, WarmupPlans(self._deployment, capacity)
        bare = gpu.read_released()
        runner = Runner(self._deployment, self._model, msgspec.structs.replace(capacity, pages=0))
        rows = gpu.read().reserved - bare.reserved
        for plan in self._counting("warming up", warmup.eager()):
            run_alone(runner, plan)

        self._progress("sizing the KV pool")
        idle = gpu.read_released()
        for plan in warmup.worst_case():
            run_alone(runner, plan)
        # The largest of any rank's, so that all of them later find memory short, or none does.
        step = -self._model.comm.world.least(idle.reserved - gpu.read().reserved)

        plans = self._enable_graphs(runner)
        largest, rest = plans[:LARGEST], plans[LARGEST:]
        for plan in largest:
            _capture(runner, plan)
        sample = rest[:: -(-len(rest) // _SAMPLED_GRAPHS) or 1]
        # The median of three, or what another process took meanwhile would count for every graph.
        each = median_low(self._code_of_each(runner, sample[third::3]) for third in range(3))
        after = gpu.read_released()
        graph_pool = after.reserved - idle.reserved
        known = self._model.weight_bytes + rows + graph_pool + each * (len(largest) + len(sample))
        return Workspace(
            runtime=gpu.total - after.free - known,
            rows=rows,
            step=step,
            graph_pool=graph_pool,
            graph_code=each * len(plans),
        )

    def _code_of_each(self, runner: Runner, plans: list[Plan]) -> int:
        """Captures these, and returns what a graph took that torch does not see."""
        before = self._gpu.read_released()
        for plan in plans:
            _capture(runner, plan)
        after = self._gpu.read_released()
        taken = (before.free + before.reserved) - (after.free + after.reserved)
        return max(taken, 0) // max(len(plans), 1)

    def _warm_runner(self, capacity: Capacity, step_bytes: int) -> Runner | None:
        """With every graph captured. None if memory ran short."""

        def is_short() -> bool:
            return self._gpu.read_released().free < step_bytes + _LEAST_FREE

        if not (runner := self._allocate(capacity)) or is_short():
            return None
        try:
            plans = self._counting("capturing graphs", self._enable_graphs(runner))
            for number, plan in enumerate(plans, 1):
                _capture(runner, plan)
                if number % _GRAPHS_BETWEEN_READINGS == 0 and is_short():
                    return None
            if is_short():
                return None
            for plan in WarmupPlans(self._deployment, capacity).worst_case():
                run_alone(runner, plan)  # takes the blocks that every later step reuses
        except torch.OutOfMemoryError:
            # Other ranks are waiting in this step's collectives, and only a restart frees them.
            if self._model.comm.world.is_connected:
                raise
            return None
        return runner

    def _resume(self, tokens: int) -> Runner | None:
        """An earlier start has shown that this pool leaves room, and has cached the kernels."""
        self._progress("allocating the KV pool")
        runner = self._allocate(memory.capacity_for(self._deployment, tokens))
        if runner:
            self._progress("making room for graphs")
            self._enable_graphs(runner)
        return runner

    def _enable_graphs(self, runner: Runner) -> list[Plan]:
        """Returns a step for each graph, the largest first."""
        plans = pad_steps(self._deployment, runner)
        if runner.buckets:
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            for plan in plans[:LARGEST]:
                run_alone(runner, plan)
            peak = torch.cuda.max_memory_allocated() - before
            self._model.comm.settle()
            recorder = _PresizedRecorder(int(peak * POOL_SLACK), self._model.device)
            tree = self._deployment.tree
            runner.graphs = Graphs(self._model, runner.state, runner.buckets, tree, recorder)
        return plans

    def _allocate(self, capacity: Capacity) -> Runner | None:
        """Either every rank gets a runner, or none does."""
        self._gpu.read_released()  # waits for ranks that share the GPU to release theirs too
        try:
            runner = Runner(self._deployment, self._model, capacity, self._mask_builder)
        except torch.OutOfMemoryError:
            runner = None
        return runner if self._model.comm.world.least(int(runner is not None)) else None

    def _counting(self, label: str, plans: Iterable[Plan]) -> Iterator[Plan]:
        plans = list(plans)
        for number, plan in enumerate(plans, 1):
            self._progress(f"{label} {number}/{len(plans)}")
            yield plan


def _capture(runner: Runner, plan: Plan) -> None:
    run_alone(runner, plan)  # the runner captures a step once it has run
    run_alone(runner, plan)  # a graph's first launch is slow, and uploads it
