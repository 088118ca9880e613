"""Piecewise graphs without a GPU: a recorder that replays ops on the tensors it first saw."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rorqual.ops.interface import Ops
from rorqual.runner.capture import Recorder, borrow
from rorqual.runner.graphs import Graphs
from tests.data import GOLDEN
from tests.local import LocalEngine, fixed_tree, pad_as_graphs_do


class Recording(list):
    def replay(self):
        for op, arguments, outputs in self:
            for old, new in zip(tree_leaves(outputs), tree_leaves(op(*arguments)), strict=True):
                if old is not None:
                    old.copy_(new)


class OpRecorder(Recorder):
    """Like a real capture, it leaves its results unfilled, and runs no Python of the model's."""

    def __init__(self, ops):
        self._open = None
        for name in ("embed", "add_norm", "norm_linear", "linear", "mlp", "moe"):
            setattr(ops, name, self._recorded(getattr(ops, name)))

    def begin(self):
        self._open = Recording([(lambda: None, (), None)])

    def end(self):
        recording, self._open = self._open, None
        return recording

    def _recorded(self, op):
        def call(*arguments):
            outputs = op(*arguments)
            if self._open:
                self._open.append((op, arguments, outputs))
                for output in tree_leaves(outputs):
                    if output is not None:
                        output.fill_(torch.nan)
            return outputs

        return call


class PiecewiseOnly(Graphs):
    def capture(self, inputs, bucket):
        if bucket.tokens:
            super().capture(inputs, bucket)


@pytest.mark.parametrize("shape", [None, "2/2/4"])
def test_graphs_captured_while_serving_replay_any_mix_of_trees_and_chunks(shape):
    options = {"chunked_prefill_size": 17, "max_running_requests": 3, **fixed_tree(shape)}
    engine = pad_as_graphs_do(LocalEngine(ops=Ops(), **options))
    runner, rows = engine.runner, [GOLDEN[n] for n in ("chat-0", "math-0", "code-0", "code-1")]
    runner.graphs = PiecewiseOnly(
        runner.model,
        runner.state,
        runner.buckets,
        engine.deployment.tree,
        OpRecorder(runner.model.ops),
    )
    replies = engine.finish([engine.submit(row["prompt_token_ids"], 12) for row in rows])
    assert [reply.tokens for reply in replies] == [row["output_token_ids"][:12] for row in rows]
    [stats] = engine.scheduler.stats()
    assert stats.graphed_steps_total >= 4
    assert stats.step_seconds_total > 0


def test_a_borrowed_tensor_is_the_same_view_and_owns_nothing():
    whole = torch.arange(24.0).view(4, 6)
    users = torch._C._storage_Use_Count(whole.untyped_storage()._cdata)
    lent = borrow(whole[1:, 2:5])
    whole += 1
    assert torch.equal(lent, whole[1:, 2:5])
    assert torch._C._storage_Use_Count(whole.untyped_storage()._cdata) == users


def test_mtp_projects_only_the_token_counts_that_were_warmed_up(monkeypatch):
    engine = pad_as_graphs_do(LocalEngine(chunked_prefill_size=23, **fixed_tree("1/1/2")))
    mtp, counts = engine.runner.model.mtp, set()
    project = mtp.project
    monkeypatch.setattr(mtp, "project", lambda x, h: (counts.add(len(x)), project(x, h))[1])
    engine.generate(GOLDEN["math-0"]["prompt_token_ids"], 1)
    assert counts and counts <= {bucket.tokens for bucket in engine.runner.buckets.all}
