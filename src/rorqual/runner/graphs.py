"""Steps that only decode, captured as CUDA graphs (HIP graphs on AMD)."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from rorqual.core.plan import Plan
from rorqual.core.tree import TreeShape
from rorqual.models.transformer import Model
from rorqual.runner.inputs import StepInputs
from rorqual.runner.state import DeviceState
from rorqual.runner.step import Step

_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512)
_LARGE_STRIDE = 128


def buckets_up_to(largest: int) -> list[int]:
    """The tree counts to capture. A step pads up to the next."""
    sizes = (*_BUCKETS, *range(_BUCKETS[-1] + _LARGE_STRIDE, largest, _LARGE_STRIDE))
    return [size for size in sizes if size < largest] + [largest]


class CapturedStep(Step):
    """Its tensors are filled again by each replay."""

    def __init__(
        self,
        model: Model,
        state: DeviceState,
        inputs: StepInputs,
        hidden: Tensor,
        pool: "torch.cuda._POOL_HANDLE",
    ) -> None:
        super().__init__(model, state, inputs, hidden)
        self._pool = pool
        self._draft = self._capture(super().draft) if inputs.shape.steps else None
        self._forward = self._capture(super().forward)
        self._sample = self._capture(super().sample)

    def draft(self) -> None:
        if self._draft:
            self._draft.replay()

    def forward(self) -> None:
        self._forward.replay()

    def sample(self) -> None:
        self._sample.replay()

    def _capture(self, stage: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which empties the allocator's cache for each of our hundreds.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events meanwhile, which the global mode would forbid.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            stage()
        finally:
            graph.capture_end()
        return graph


class Graphs:
    """They share one memory pool, which is safe because steps never interleave."""

    def __init__(self, model: Model, state: DeviceState, largest: int, widest: TreeShape) -> None:
        self._model, self._state = model, state
        self._buckets = buckets_up_to(largest)
        self._pool = torch.cuda.graph_pool_handle()
        size = (largest * widest.nodes, model.config.hidden_size)
        self._hidden = torch.empty(size, dtype=model.dtype, device=model.device)
        self._steps: dict[tuple[TreeShape, int], CapturedStep] = {}

    def bucket_for(self, plan: Plan) -> int | None:
        """This follows from the plan alone, so every rank replays, or none does."""
        trees = max(len(group.tree_rows) for group in plan.groups)
        if trees > self._buckets[-1] or any(group.chunks for group in plan.groups):
            return None
        return self._buckets[bisect_left(self._buckets, trees)]

    def capture(self, inputs: StepInputs, bucket: int) -> None:
        step = CapturedStep(self._model, self._state, inputs, self._hidden, self._pool)
        self._steps[inputs.shape, bucket] = step

    def get(self, shape: TreeShape, bucket: int | None) -> Step | None:
        return self._steps.get((shape, bucket)) if bucket else None
