"""Turns a plan into the tensors that a step starts from."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.core.plan import NO_TOKEN, NULL_ROW, Capacity, Chunk, Plan
from rorqual.core.tree import TreeShape
from rorqual.ops.batch import Chunks, Span, upload
from rorqual.runner.transfer import Input


class Census(NamedTuple):
    """The tokens of one pass over a model, in every attention group."""

    group_tokens: tuple[int, ...]
    live: Tensor


class ChunkInputs(NamedTuple):
    chunks: Chunks
    # For each token:
    tokens: Tensor
    next_tokens: Tensor  # NO_TOKEN where it is yet to be sampled
    positions: Tensor
    rows: Tensor
    # For each chunk:
    ends: Tensor  # its last token, among the chunks' tokens
    sampling_rows: Tensor  # NULL_ROW unless it ends a prefill


class StepInputs(NamedTuple):
    shape: TreeShape
    rows: Tensor | None  # of the trees, padded with NULL_ROW
    prefill: ChunkInputs | None
    target: Census
    draft_root: Census | None
    draft_frontier: Census | None


class Stager:
    """What a graph reads lies at the same addresses in every step."""

    def __init__(
        self, capacity: Capacity, widest: TreeShape, group: int, groups: int, device: torch.device
    ) -> None:
        self._group = group
        self._device = device
        self._rows = Input(capacity.rows, torch.int32, device)
        tokens = groups * capacity.rows * max(widest.nodes, widest.topk) + capacity.step_tokens
        self._target, self._root, self._frontier = (
            Input(tokens, torch.bool, device) for _ in range(3)
        )

    def stage(self, plan: Plan, bucket: int | None) -> StepInputs:
        """A graph's step has `bucket` trees in every group.

        Otherwise a group pads only so as to have something to run in each pass.
        """
        shape, ours = plan.shape, plan.groups[self._group]
        real = [len(group.tree_rows) for group in plan.groups]
        prefill = [sum(len(chunk.tokens) for chunk in group.chunks) for group in plan.groups]
        padded = [
            bucket or max(trees, int(shape.steps > 0 or not tokens))
            for trees, tokens in zip(real, prefill)
        ]

        def census(live: Input, width: int, chunk_tokens: list[int]) -> Census:
            runs = np.array(
                [(r * width, (p - r) * width, c) for r, p, c in zip(real, padded, chunk_tokens)]
            )
            flags = np.repeat([True, False, True] * len(runs), runs.ravel())
            return Census(tuple(runs.sum(1).tolist()), live.put(flags))

        rows = np.full(padded[self._group], NULL_ROW, np.int32)
        rows[: len(ours.tree_rows)] = ours.tree_rows
        none = [0] * len(real)
        return StepInputs(
            shape,
            self._rows.put(rows) if len(rows) else None,
            self._stage_chunks(ours.chunks) if ours.chunks else None,
            census(self._target, shape.nodes, prefill),
            census(self._root, 1, none) if shape.steps else None,
            census(self._frontier, shape.topk, none) if shape.steps > 1 else None,
        )

    def _stage_chunks(self, chunks: list[Chunk]) -> ChunkInputs:
        spans = Chunks(tuple(Span(c.row, c.start, len(c.tokens)) for c in chunks), self._device)
        by_token = np.empty((4, spans.offsets[-1]), np.int32)
        for chunk, start, stop in zip(chunks, spans.offsets, spans.offsets[1:]):
            tokens, next_tokens, positions, rows = by_token[:, start:stop]
            tokens[:] = chunk.tokens
            next_tokens[:-1] = tokens[1:]
            next_tokens[-1] = NO_TOKEN if chunk.next_token is None else chunk.next_token
            positions[:] = np.arange(chunk.start, chunk.start + len(tokens))
            rows[:] = chunk.row
        ends = [stop - 1 for stop in spans.offsets[1:]]
        sampling_rows = [chunk.row if chunk.next_token is None else NULL_ROW for chunk in chunks]
        # One upload each: a slice's alignment would vary, and with it the compiled kernel.
        return ChunkInputs(
            spans, *(upload(v, self._device) for v in (*by_token, ends, sampling_rows))
        )
