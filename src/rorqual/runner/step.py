"""One step on the device: draft, forward, sample. Nothing in it waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.config.tree_shape import PLAIN
from rorqual.models.model import Model
from rorqual.ops.attention.twin import slots_of
from rorqual.ops.batch import ForwardBatch, Trees
from rorqual.ops.state import TokenMasks, Tree
from rorqual.protocol.plan import NO_TOKEN, NULL_ROW
from rorqual.runner.device_state import DeviceState
from rorqual.runner.inputs import ChunkInputs, StepInputs
from rorqual.runner.sampling.division import Division
from rorqual.runner.speculation.draft import draft, draft_block
from rorqual.runner.speculation.mtp_cache import Unwritten, write_entries


class Runs(NamedTuple):
    """What some trees emitted, each [trees, longest run]."""

    tokens: Tensor
    path: Tensor  # the node that emitted each token


class _Verdict(NamedTuple):
    runs: Runs
    sampled: Tensor  # at every node
    last: Tensor


class Step:
    """Each stage can be captured as a graph. Between them, the host may prepare grammar masks."""

    graphed = False
    tree: Tree  # after `draft`, or with no drafts after `forward`
    hidden: Tensor  # after `forward`
    tree_runs: Runs | None = None  # these three after `sample`
    chunk_runs: Runs | None = None
    unwritten: Unwritten | None = None

    def __init__(self, model: Model, state: DeviceState, inputs: StepInputs) -> None:
        self.inputs = inputs
        self._model, self._ops, self._state = model, model.ops, state

    def draft(self) -> None:
        shape, state = self.inputs.shape, self._state
        if drafts := self.inputs.drafts:
            grow = draft_block if self._model.block_drafter else draft
            candidates = grow(self._model, state, shape, drafts)
            self.tree = self._verified(self._ops.prune(state.rows, drafts.rows, candidates, shape))

    def forward(self) -> None:
        inputs, table = self.inputs, self._state.rows
        parts, trees, chunks = [], None, None
        if (rows := inputs.rows) is not None:
            if not inputs.shape.steps:
                self.tree = self._ops.prune(table, rows, None, PLAIN)
            context, positions, slots = self._ops.place(table, rows, self.tree.depths, 0)
            trees = Trees(rows, context, self.tree.masks, inputs.shape.nodes)
            if inputs.bundles:
                trees = inputs.bundles.of(trees, table.page_table, table.page_size)
            parts.append((self.tree.tokens.flatten(), positions, slots))
        if prefill := inputs.prefill:
            chunks = prefill.chunks
            slots = slots_of(table.page_table, table.page_size, prefill.rows, prefill.positions)
            parts.append((prefill.tokens, prefill.positions, slots))

        tokens, positions, slots = (_join(list(part)) for part in zip(*parts))
        self._batch = ForwardBatch(
            positions=positions,
            slots=slots,
            page_table=table.page_table,
            page_size=table.page_size,
            trees=trees,
            chunks=chunks,
            group_tokens=inputs.target.group_tokens,
            live=inputs.target.live,
            window_tables=table.window_tables,
        )
        self.hidden = self._run_model(tokens, self._batch)

    def sample(self) -> None:
        batch, state = self._batch, self._state
        prefill, shape = self.inputs.prefill, self.inputs.shape
        split = batch.tree_tokens
        tree_logits, chunk_logits = self._logits()

        next_tokens, rows, last = [], [], []
        if trees := batch.trees:
            sampled = self._sample_trees(tree_logits, trees)
            verdict = self._accept(sampled, trees.rows, self.tree, shape.longest_run)
            self.tree_runs = verdict.runs
            next_tokens.append(verdict.sampled.flatten())
            rows.append(trees.rows)
            last.append(verdict.last)
        if prefill:
            context, roots = self._roots(prefill)
            sampled = self._draw(chunk_logits, split, prefill.sampling_rows, context, roots)
            sampled = self._model.comm.heads.broadcast(sampled)  # one rank decides for its group
            verdict = self._accept(sampled, prefill.sampling_rows, roots, 1)
            self.chunk_runs = verdict.runs
            sampled, known = state.rows.pending[prefill.rows], prefill.next_tokens
            next_tokens.append(torch.where(known == NO_TOKEN, sampled, known))
            rows.append(prefill.sampling_rows)
            last.append(split + prefill.ends)

        # A window's page may change hands at any step, so its entries cannot be left for later.
        if self._model.mtp and self.inputs.is_plain and not batch.window_tables:
            places = torch.stack([*rows, *next_tokens, batch.positions, batch.slots])
            self.unwritten = Unwritten(self.hidden, places)
        elif self._model.mtp:
            # On the accepted path a node's sample is its child, so these are the true entries.
            size = batch.group_tokens[self._model.comm.rank.group.index]
            x = write_entries(self._model, state, batch, self.hidden, _join(next_tokens), size)
            state.draft_inputs[_join(rows)] = x[_join(last)]
        if trees and self.tree_runs and shape.topk > 1:  # a chain is accepted where it lies
            for plane in state.cache.planes.values():
                self._ops.compact(plane, state.rows, trees.rows, trees.context, self.tree_runs.path)

    def _run_model(self, tokens: Tensor, batch: ForwardBatch) -> Tensor:
        return self._model(tokens, self._state.cache, batch)

    def _verified(self, drafted: Tree) -> Tree:
        """Without the padding that only the draft passes needed."""
        count = 0 if self.inputs.rows is None else len(self.inputs.rows)
        return Tree._make(part[:count] for part in drafted)

    def _roots(self, prefill: ChunkInputs) -> tuple[Tensor, Tree]:
        """Makes the last token of each finished prefill the root of a one-node tree."""
        table, rows = self._state.rows, prefill.sampling_rows
        context = prefill.positions[prefill.ends] * (rows != NULL_ROW)
        table.lengths[rows] = context
        table.pending[rows] = prefill.tokens[prefill.ends]
        return context, self._ops.prune(table, rows, None, PLAIN)

    @property
    def division(self) -> Division:
        rows = self.inputs.rows
        return Division(self._model, 0 if rows is None else len(rows))

    def _logits(self) -> tuple[Tensor, Tensor]:
        """At the nodes of this rank's trees, and at the end of each chunk."""
        division, split, prefill = self.division, self._batch.tree_tokens, self.inputs.prefill
        nodes = self.hidden[:split]
        if not prefill:
            return division.logits(nodes), nodes[:0]
        ends = self.hidden[split + prefill.ends]
        if division.shares:
            return division.logits(nodes), self._model.logits(ends)
        both = self._model.logits(
            torch.cat([nodes, ends]) if split else ends
        )  # one read of the head
        return both[:split], both[split:]

    def _sample_trees(self, logits: Tensor, trees: Trees) -> Tensor:
        division = self.division
        ours = division.ours
        tree, first = (
            Tree._make(part[ours] for part in self.tree),
            ours.start * self.inputs.shape.nodes,
        )
        return division.decided(
            self._draw(logits, first, trees.rows[ours], trees.context[ours], tree)
        )

    def _draw(
        self, logits: Tensor, first: int, rows: Tensor, context: Tensor, tree: Tree
    ) -> Tensor:
        """The trees' nodes are rows `first` onwards of the masks."""
        state, nodes = self._state, slice(first, first + tree.tokens.numel())
        masks = TokenMasks(state.masks.active[nodes], state.masks.words[nodes])
        return self._ops.sample(logits, rows, context, tree, state.sampling, masks)

    def _accept(self, sampled: Tensor, rows: Tensor, tree: Tree, longest: int) -> _Verdict:
        state = self._state
        emitted = rows.new_empty(len(rows), longest)
        path, last = self._ops.accept(state.rows, state.sampling, rows, tree, sampled, emitted)
        return _Verdict(Runs(emitted, path), sampled, last)


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
