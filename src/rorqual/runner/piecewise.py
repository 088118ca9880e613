"""Steps with chunks: graphs between the attention calls, and attention launched from Python.

Only attention cares which requests a step's tokens belong to, and the host picks its kernels by
the chunks' lengths. All the rest depends on the token count alone, so one set of graphs serves
every mix of trees and chunks that pads to that count.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.models.model import Model
from rorqual.ops.batch import NO_SLOT, Activation, Attention, ForwardBatch, Trees
from rorqual.ops.state import Tree
from rorqual.protocol.plan import NULL_ROW
from rorqual.runner.capture import Graph, Recorder, borrow
from rorqual.runner.device_state import DeviceState
from rorqual.runner.inputs import StepInputs, TokenCounts
from rorqual.runner.step import Step


class _Piece(NamedTuple):
    """A graph, and the attention call that follows it."""

    graph: Graph
    attention: Attention
    inputs: tuple[Tensor, ...]
    output: Activation  # where the next graph reads the result


class PiecewiseGraph:
    """The model's forward pass over one padded token count."""

    def __init__(
        self, model: Model, state: DeviceState, size: int, counts: TokenCounts, recorder: Recorder
    ) -> None:
        self._tokens = torch.zeros(size, dtype=torch.int32, device=model.device)
        self._pieces: list[_Piece] = []
        padding = _one_token_of_padding(state, counts)

        def graph_break(attention: Attention, inputs: tuple[Tensor, ...]) -> Activation:
            graph = recorder.end()
            # A real call, which touches no request, shows what form the result takes.
            example = attention(padding, *(x[:1].zero_() for x in inputs))
            recorder.begin()
            output = _with_room_for(size, example)
            lent = Activation._make(x if x is None else borrow(x) for x in output)
            self._pieces.append(_Piece(graph, attention, tuple(map(borrow, inputs)), lent))
            return output

        def forward() -> None:
            batch = replace(padding, graph_break=graph_break)
            self._hidden = borrow(model(self._tokens, state.cache, batch))

        self._last = recorder.record(forward)
        layers = model.config.num_hidden_layers
        assert len(self._pieces) >= layers, "a layer bypasses ForwardBatch.attend"

    def replay(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        count, batch = len(tokens), replace(batch, tapes={})
        self._tokens[:count] = tokens
        for graph, attention, inputs, output in self._pieces:
            graph.replay()
            batch.room.append(output._replace(values=output.values[:count]))
            result = attention(batch, *(x[:count] for x in inputs))
            if batch.room:  # it wrote elsewhere
                batch.room.clear()
                _fill(output, result)
        self._last.replay()
        return self._hidden[:count]


class PiecewiseStep(Step):
    """It drafts with a decode step's graph, and launches its own sampling.

    Without either graph it runs the same padded work from Python, which loads its kernels.
    """

    def __init__(
        self,
        model: Model,
        state: DeviceState,
        inputs: StepInputs,
        drafter: Step | None = None,
        graph: PiecewiseGraph | None = None,
    ) -> None:
        super().__init__(model, state, inputs)
        self._drafter, self._graph = drafter, graph
        self.graphed = graph is not None

    def draft(self) -> None:
        if self._drafter:
            self._drafter.draft()
            # Copied out of the graphs' pool, which the forward pass is about to reuse.
            self.tree = self._verified(Tree._make(part.clone() for part in self._drafter.tree))
        else:
            super().draft()

    def _run_model(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        if self._graph:
            return self._graph.replay(tokens, batch)
        count, size = len(tokens), batch.group_tokens[self._model.comm.rank.group.index]

        def without_padding(attention: Attention, inputs: tuple[Tensor, ...]) -> Activation:
            result = attention(batch, *(x[:count] for x in inputs))
            _fill(output := _with_room_for(size, result), result)
            return output

        padded = F.pad(tokens, (0, size - count)), replace(batch, graph_break=without_padding)
        return super()._run_model(*padded)[:count]


def _one_token_of_padding(state: DeviceState, counts: TokenCounts) -> ForwardBatch:
    table = state.rows
    zero = table.lengths.new_zeros(1)
    itself = zero.new_ones((1, 1), dtype=torch.int64)
    return ForwardBatch(
        positions=zero,
        slots=zero + NO_SLOT,
        page_table=table.page_table,
        page_size=table.page_size,
        trees=Trees(zero + NULL_ROW, zero, itself, window=1),
        chunks=None,
        group_tokens=counts.group_tokens,
        live=counts.live,
        window_tables=table.window_tables,
    )


def _with_room_for(tokens: int, like: Activation) -> Activation:
    """`tokens` is a multiple of 16, so the FP8 form needs no spare rows."""
    values = like.values.new_empty(tokens, like.values.shape[1])
    if like.quantised is None or like.scale is None:
        return Activation(values)
    quantised = like.quantised.new_empty(values.shape)
    return Activation(values, quantised, like.scale.new_empty(len(like.scale), tokens))


def _fill(padded: Activation, real: Activation) -> None:
    """The padding keeps whatever it held, NaN perhaps: no other token's result depends on it."""
    padded.values[: len(real.values)] = real.values
    if padded.quantised is not None and padded.scale is not None:
        assert real.quantised is not None and real.scale is not None
        padded.quantised[: len(real.quantised)] = real.quantised
        padded.scale[:, : real.scale.shape[1]] = real.scale
