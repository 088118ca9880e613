"""The sparse families, in one process: against dense MLA, and against themselves."""

import pytest
import torch

from rorqual.cli.main import main
from rorqual.ops.interface import Ops
from tests.data import GOLDEN
from tests.local import LocalEngine, fixed_tree, pad_as_graphs_do
from tests.models.sparse import PROMPTS, SCORED, SMALL, TOKENS, TOPK
from tests.runner.test_graphs import OpRecorder, PiecewiseOnly


def together(engine):
    engine.poison_cache()
    return engine.finish([engine.submit(prompt, TOKENS, **SCORED) for prompt in PROMPTS])


def logprobs(reply):
    return [entry.logprob for entry in reply.logprobs]


def assert_same(replies, expected):
    for reply, other in zip(replies, expected, strict=True):
        assert reply.tokens == other.tokens
        assert logprobs(reply) == pytest.approx(logprobs(other), abs=1e-3)


def test_up_to_index_topk_tokens_it_is_dense_mla_and_beyond_it_is_not(plain):
    golden, reply = GOLDEN["chat-0"], plain[0]
    dense = TOPK - len(golden["prompt_token_ids"]) + 1  # outputs whose query saw every token
    assert reply.tokens[:dense] == golden["output_token_ids"][:dense]
    assert logprobs(reply)[:dense] == pytest.approx(golden["logprobs"][:dense], abs=1e-3)
    assert logprobs(reply)[dense:] != pytest.approx(golden["logprobs"][dense:TOKENS], abs=0.1)


@pytest.mark.parametrize("shape", ["3/2/6", pytest.param("3/1/4", marks=pytest.mark.slow)])
def test_drafts_chunks_and_preemption_change_nothing(sparse_folder, plain, shape):
    tight = {"max_total_tokens": 200, "page_size": 4, "chunked_prefill_size": 20}
    tight["schedule_conservativeness"] = 0
    replies = together(
        pad_as_graphs_do(LocalEngine(sparse_folder, **SMALL | tight, **fixed_tree(shape)))
    )
    assert_same(replies, plain)
    assert any(reply.preemptions for reply in replies)
    assert sum(reply.verify_steps for reply in replies) < 0.9 * TOKENS * len(replies)


def test_selections_pass_between_the_pieces_of_a_graph(sparse_folder, plain):
    options = SMALL | fixed_tree("2/2/4") | {"chunked_prefill_size": 17}
    engine = pad_as_graphs_do(LocalEngine(sparse_folder, ops=(ops := Ops()), **options))
    runner, recorder = engine.runner, OpRecorder(ops)
    ops.logits = recorder._recorded(ops.logits)  # which gives the index heads' weights
    arguments = (runner.model, runner.state, runner.buckets, engine.deployment.tree, recorder)
    runner.graphs = PiecewiseOnly(*arguments)
    replies = engine.finish([engine.submit(prompt, 12, **SCORED) for prompt in PROMPTS])
    assert [reply.tokens for reply in replies] == [reply.tokens[:12] for reply in plain]
    assert engine.scheduler.stats()[0].graphed_steps_total >= 4


@pytest.mark.slow
def test_draft_trees_change_nothing_with_an_fp8_cache(sparse_folder, plain):
    options = SMALL | {"kv_cache_dtype": "fp8_e4m3"}
    expected = together(LocalEngine(sparse_folder, **options, **fixed_tree(None)))
    assert logprobs(expected[0]) != logprobs(plain[0])
    replies = together(LocalEngine(sparse_folder, **options, **fixed_tree("3/2/6")))
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]


@pytest.mark.slow
def test_deterministic_inference_gives_the_same_bits_with_drafts_and_neighbours(sparse_folder):
    options = SMALL | {"enable_deterministic_inference": True}
    alone = LocalEngine(sparse_folder, **options, **fixed_tree(None)).generate(
        PROMPTS[0], 16, **SCORED
    )
    engine = LocalEngine(sparse_folder, **options, **fixed_tree("2/2/4"), chunked_prefill_size=10)
    _, reply = engine.finish([engine.submit(PROMPTS[0][cut:], 16, **SCORED) for cut in (9, 0)])
    assert reply.logprobs == alone.logprobs


def test_an_exported_draft_makes_the_same_drafts(sparse_folder, tmp_path):
    assert main(["export-nextn", "--model", str(sparse_folder), "--output-dir", str(tmp_path)]) == 0
    options = SMALL | fixed_tree("3/1/4")
    exported = LocalEngine(sparse_folder, **options, speculative_draft_model_path=str(tmp_path))
    ours, theirs = (
        engine.generate(PROMPTS[0], TOKENS, **SCORED)
        for engine in (exported, LocalEngine(sparse_folder, **options))
    )
    assert (ours.tokens, ours.verify_steps) == (theirs.tokens, theirs.verify_steps)
    assert ours.verify_steps < TOKENS / 2


def test_only_layers_and_draft_passes_that_share_nothing_select(sparse_folder):
    class Counting(Ops):
        calls = 0

        def select(self, *arguments):
            self.calls += 1
            return super().select(*arguments)

    engine = LocalEngine(sparse_folder, ops=(ops := Counting()), **SMALL, **fixed_tree("3/2/6"))
    engine.submit(PROMPTS[0], TOKENS, stop_token_ids=frozenset())
    for _ in range(4):
        ops.calls = 0
        engine.turn()
    assert ops.calls == {"v32": 3 + 3, "glm": 2 + 1}[sparse_folder.name]


def test_in_bfloat16_index_keys_take_132_bytes_and_pick_nearly_the_same(sparse_folder):
    picked = {}
    for dtype in ("float32", "bfloat16"):

        class Recording(Ops):
            def select(self, *arguments, dtype=dtype):
                picked.setdefault(dtype, []).append(selection := super().select(*arguments))
                return selection

        engine = LocalEngine(
            sparse_folder, ops=Recording(), dtype=dtype, **SMALL, **fixed_tree(None)
        )
        picked[dtype] = []
        engine.generate([token for prompt in PROMPTS for token in prompt][:90], 1)
    assert sum(plane.entry_bytes for plane in engine.runner.model.cache_spec.layers[0][1:]) == 132
    wide, narrow = (picked[dtype][0].slots[2 * TOPK :] for dtype in picked)
    assert 0.85 < torch.eq(wide[:, :, None], narrow[:, None]).any(2).float().mean() < 1
