"""Turns a plan into the tensors that a step starts from."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rorqual.config.tree_shape import TreeShape
from rorqual.ops.batch import Chunks, Span, upload_together
from rorqual.ops.bundles import PackedBundles, pack_bundles
from rorqual.protocol.buckets import Bucket
from rorqual.protocol.plan import NO_TOKEN, NULL_ROW, Capacity, Chunk, Plan, bundle_size
from rorqual.runner.transfer import Input

Counts = NDArray[np.int64]  # one for each attention group


class TokenCounts(NamedTuple):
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


class DraftInputs(NamedTuple):
    rows: Tensor  # the step's, perhaps with more padding
    root: TokenCounts
    frontier: TokenCounts | None  # of the passes after the first


class StepInputs(NamedTuple):
    shape: TreeShape
    rows: Tensor | None  # of the trees, padded with NULL_ROW
    prefill: ChunkInputs | None
    target: TokenCounts
    drafts: DraftInputs | None
    bundles: PackedBundles | None

    @property
    def is_plain(self) -> bool:
        return not (self.shape.steps or self.prefill)


class InputBuffers:
    """What a graph reads lies at the same addresses in every step."""

    def __init__(
        self, capacity: Capacity, widest: TreeShape, group: int, groups: int, device: torch.device
    ) -> None:
        self._capacity, self._group = capacity, group
        self._device = device
        self._rows = Input(capacity.rows, torch.int32, device)
        self._bundles = Input(capacity.rows * (widest.nodes + 4), torch.int32, device)
        most = capacity.rows * max(widest.nodes, widest.topk) + capacity.step_tokens
        padded = groups * (most + 16)  # the largest bucket is rounded up
        self._target, self._root, self._frontier = (
            Input(padded, torch.bool, device) for _ in range(3)
        )

    def stage(self, plan: Plan, bucket: Bucket | None) -> StepInputs:
        shape, ours = plan.shape, plan.groups[self._group]
        trees = np.array([len(group.tree_rows) for group in plan.groups])
        prefill = np.array([group.prefill_tokens for group in plan.groups])

        # Every group takes part in every pass, so one with nothing to do runs a tree of padding.
        drafted, verified = trees.clip(min=1), trees.clip(min=prefill == 0)
        if bucket:
            drafted = np.full_like(trees, bucket.trees)
            verified = verified if bucket.tokens else drafted
        tokens = verified * shape.nodes + prefill
        if bucket and bucket.tokens:
            tokens[:] = bucket.tokens

        own_trees = verified[self._group]
        padded_rows = np.full(max(drafted[self._group], own_trees), NULL_ROW, np.int32)
        padded_rows[: len(ours.tree_rows)] = ours.tree_rows
        rows = self._rows.put(padded_rows)
        drafts = None
        if shape.steps:
            frontier = None
            if shape.steps > 1:
                frontier = _counts(self._frontier, trees * shape.topk, drafted * shape.topk)
            drafts = DraftInputs(rows, _counts(self._root, trees, drafted), frontier)
        bundles = None
        if ours.bundles or (bucket and bucket.bundled):
            size = bundle_size(self._capacity.queries_per_key * shape.nodes)
            packed = pack_bundles(ours.bundles, size, padded_rows[:own_trees], shape.nodes)
            bundles = PackedBundles(self._bundles.put(packed), size)
        return StepInputs(
            shape=shape,
            rows=rows[:own_trees] if own_trees else None,
            prefill=self._stage_chunks(ours.chunks) if ours.chunks else None,
            target=_counts(self._target, trees * shape.nodes + prefill, tokens),
            drafts=drafts,
            bundles=bundles,
        )

    def _stage_chunks(self, chunks: list[Chunk]) -> ChunkInputs:
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        by_token = np.empty((4, ends[-1]), np.int32)
        for chunk, end in zip(chunks, ends):
            tokens, next_tokens, positions, rows = by_token[:, end - len(chunk.tokens) : end]
            tokens[:] = chunk.tokens
            next_tokens[:-1] = tokens[1:]
            next_tokens[-1] = NO_TOKEN if chunk.next_token is None else chunk.next_token
            positions[:] = np.arange(chunk.start, chunk.start + len(tokens))
            rows[:] = chunk.row
        sampling_rows = [chunk.row if chunk.next_token is None else NULL_ROW for chunk in chunks]
        vectors = (*by_token, np.array(ends) - 1, sampling_rows)
        spans = tuple(Span(chunk.row, chunk.start, len(chunk.tokens)) for chunk in chunks)
        return ChunkInputs(Chunks(spans, self._device), *upload_together(vectors, self._device))


def _counts(live: Input, real: Counts, padded: Counts) -> TokenCounts:
    """In each group the real tokens come first, and then the padding."""
    runs = np.stack([real, padded - real], 1).ravel()
    flags = np.repeat(np.tile([True, False], len(real)), runs)
    return TokenCounts(tuple(padded.tolist()), live.put(flags))
