"""The steps that have been captured, by their tree shape and bucket."""

import torch
from torch import Tensor

from rorqual.config.tree_shape import TreeShape
from rorqual.models.model import Model
from rorqual.ops.batch import ForwardBatch
from rorqual.protocol.buckets import Bucket, Buckets
from rorqual.runner.capture import Recorder
from rorqual.runner.device_state import DeviceState
from rorqual.runner.inputs import StepInputs
from rorqual.runner.piecewise import PiecewiseGraph, PiecewiseStep
from rorqual.runner.step import Step


class CapturedStep(Step):
    """A step that only decodes, as a graph for each stage. Each replay fills its tensors again."""

    graphed = True

    def __init__(
        self,
        model: Model,
        state: DeviceState,
        inputs: StepInputs,
        hidden: Tensor,
        recorder: Recorder,
    ) -> None:
        super().__init__(model, state, inputs)
        self._hidden_buffer = hidden
        self._draft = recorder.record(super().draft) if inputs.drafts else None
        self._forward = recorder.record(super().forward)
        self._sample = recorder.record(super().sample)

    def draft(self) -> None:
        if self._draft:
            self._draft.replay()

    def forward(self) -> None:
        self._forward.replay()

    def sample(self) -> None:
        self._sample.replay()

    def _run_model(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        """All these steps share one buffer, or each would keep hidden states of its own."""
        return self._hidden_buffer[: len(tokens)].copy_(super()._run_model(tokens, batch))


class Graphs:
    def __init__(
        self,
        model: Model,
        state: DeviceState,
        buckets: Buckets,
        widest: TreeShape,
        recorder: Recorder | None = None,
    ) -> None:
        self._model, self._state = model, state
        self._recorder = recorder or Recorder()
        most = max(bucket.trees for bucket in buckets.all) * widest.nodes
        size = (most, model.hidden_width)
        self._hidden = torch.empty(size, dtype=model.dtype, device=model.device)
        self._decodes: dict[tuple[TreeShape, Bucket], CapturedStep] = {}
        self._piecewise: dict[int, PiecewiseGraph] = {}  # by tokens

    def capture(self, inputs: StepInputs, bucket: Bucket) -> None:
        """Does nothing if the graph exists. It changes no request's state."""
        if self.get(inputs, bucket):
            return
        model, state, recorder = self._model, self._state, self._recorder
        model.comm.settle()
        if bucket.tokens:
            graph = PiecewiseGraph(model, state, bucket.tokens, inputs.target, recorder)
            self._piecewise[bucket.tokens] = graph
        else:
            step = CapturedStep(model, state, inputs, self._hidden, recorder)
            self._decodes[inputs.shape, bucket] = step

    def get(self, inputs: StepInputs, bucket: Bucket) -> Step | None:
        decode = self._decodes.get((inputs.shape, bucket._replace(tokens=0)))
        if not bucket.tokens:
            return decode
        if graph := self._piecewise.get(bucket.tokens):
            return PiecewiseStep(self._model, self._state, inputs, decode, graph)
        return None
