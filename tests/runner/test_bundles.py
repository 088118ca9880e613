"""A plan's bundles reach attention whole, however the step is padded."""

import msgspec
import pytest
import torch

from rorqual.ops.attention.twin import slots_of
from rorqual.ops.batch import NO_PLACE
from rorqual.ops.interface import Ops
from rorqual.runner.startup import memory
from rorqual.scheduler import shared_prefixes
from tests.data import GOLDEN
from tests.local import LocalEngine, fixed_tree, pad_as_graphs_do


def slots_read(table, size, trees, tree):
    return slots_of(table, size, trees.rows[tree, None], torch.arange(trees.context[tree]))


def assert_two_parts_make_each_context(batch):
    table, size, (prefixes, rests, _) = batch.page_table, batch.page_size, batch.trees.bundles
    nodes, width = batch.trees.masks.shape[1], prefixes.masks.shape[1]
    for token, place in enumerate(prefixes.places.tolist()):
        tree = token // nodes
        rest = table.view(1, -1)[:, rests.rows[tree] :]
        parts = [slots_of(rest, size, torch.tensor([0]), torch.arange(rests.context[tree]))]
        if place != NO_PLACE:
            assert prefixes.firsts[place // width] + place % width == token
            parts.insert(0, slots_read(table, size, prefixes, place // width))
        assert torch.equal(torch.cat(parts), slots_read(table, size, batch.trees, tree))


@pytest.mark.parametrize("shape, padded", [(None, True), ("2/2/4", True), ("1/1/2", False)])
def test_choices_of_two_prompts(monkeypatch, shape, padded):
    def may_bundle(*arguments, real=memory.capacity_for, **options):
        return msgspec.structs.replace(real(*arguments, **options), queries_per_key=4)

    def attend(q, kv, layer, cache, batch, feeds):
        if batch.trees and batch.trees.bundles:
            assert_two_parts_make_each_context(batch)
            seen.add(bool(batch.chunks))
        return Ops().latent_attention(q, kv, layer, cache, batch, feeds)

    monkeypatch.setattr(memory, "capacity_for", may_bundle)
    monkeypatch.setattr(shared_prefixes, "_MARK_TOKENS", 4)
    monkeypatch.setattr(shared_prefixes, "_BUNDLE_COST", 0)
    monkeypatch.setattr(shared_prefixes, "_LEAST_SAVING", 1)
    ops, seen = Ops(), set()
    ops.latent_attention = attend
    options = {"page_size": 4, "chunked_prefill_size": 24, "max_running_requests": 7}
    engine = LocalEngine(ops=ops, **options, **fixed_tree(shape))
    if padded:
        pad_as_graphs_do(engine)
    seen.clear()
    rows = [GOLDEN[name] for name in ("math-0", "code-0", "math-0", "math-0", "code-0", "code-1")]
    replies = engine.finish([engine.submit(row["prompt_token_ids"], 16) for row in rows])
    assert [reply.tokens for reply in replies] == [row["output_token_ids"][:16] for row in rows]
    assert seen == {False, True}
