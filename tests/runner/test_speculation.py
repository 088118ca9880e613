"""Drafts change no token, and are wired as the model was trained."""

import functools

import pytest
import torch

from rorqual.config.tree_shape import PLAIN
from rorqual.kv_cache import page_pool
from rorqual.ops.interface import Ops
from rorqual.protocol.request import LogprobQuery
from tests.data import GOLDEN, POCKET_NEXTN, rows
from tests.local import LocalEngine, fixed_tree, pad_as_graphs_do

CODE = [row["prompt_token_ids"] for name, row in GOLDEN.items() if name.startswith("code")]
OPTIONS = [
    {},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.7, "frequency_penalty": -0.1},
    {"temperature": 1.2, "min_p": 0.05, "repetition_penalty": 1.1},
    {"temperature": 1.0, "top_k": 8, "logit_bias": {201: -2.0, 10: 3.0}},
    {"temperature": 0.6, "top_p": 0.95, "min_tokens": 9, "stop_token_ids": frozenset({201, 16})},
    {"temperature": 1e-5},
]


@functools.cache
def replies(shape, page_size=16, draft=None):
    engine = LocalEngine(
        page_size=page_size, speculative_draft_model_path=draft, **fixed_tree(shape)
    )
    logprobs = LogprobQuery(top=3)
    return engine.finish(
        [
            engine.submit(prompt, 40, seed=seed, logprobs=logprobs, **options)
            for seed, (prompt, options) in enumerate(zip(CODE, OPTIONS, strict=True))
        ]
    )


@pytest.mark.parametrize(
    "shape, page_size",
    [
        ("3/1/4", 1),
        ("2/2/4", 3),
        ("5/4/16", 4),
        pytest.param("1/1/2", 16, marks=pytest.mark.slow),
        pytest.param("2/4/4", 64, marks=pytest.mark.slow),
    ],
)
def test_drafts_change_no_token(shape, page_size):
    drafted = replies(shape, page_size)
    for plain, reply in zip(replies(None), drafted):
        assert (reply.tokens, reply.finish) == (plain.tokens, plain.finish)
        for ours, theirs in zip(reply.logprobs, plain.logprobs, strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
            assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-3)
    accept_length = sum(len(r.tokens) - 1 for r in drafted) / sum(r.verify_steps for r in drafted)
    assert 1.2 < accept_length < int(shape[0]) + 0.9, "drafts must be both accepted and rejected"


def test_an_exported_draft_is_the_same_draft():
    assert replies("3/1/4", 1, str(POCKET_NEXTN)) == replies("3/1/4", 1)


class DraftSpy(Ops):
    def __init__(self):
        self.seen = {}

    def propose(self, logits, rows, context, depth, topk, table):
        self.seen[int(context[0]), depth] = logits[0].log_softmax(-1)
        return Ops.propose(logits, rows, context, depth, topk, table)


def spied_engine(**options):
    return LocalEngine(ops=DraftSpy(), **fixed_tree("3/1/4"), **options)


def check_drafts(engine, row):
    """Compares every draft whose path so far was the golden one."""
    prompt, output, golden = row["prompt_token_ids"], row["output_token_ids"], row["mtp"]
    seen = engine.runner.model.ops.seen
    seen.clear()
    reply, depths = engine.generate(prompt, 16), set()
    for (context, depth), logprobs in seen.items():
        j = context - len(prompt)
        on_path = all(seen[context, d].argmax() == output[j + d] for d in range(1, depth) if j < 16)
        if j < 16 and on_path:
            found = logprobs[golden["top5_token_ids"][depth - 1][j]].tolist()
            assert found == pytest.approx(golden["top5_logprobs"][depth - 1][j], abs=0.002)
            depths.add(depth)
    assert depths == {1, 2, 3}
    return reply


WITH_DRAFTS = [row for row in GOLDEN.values() if "top5_logprobs" in row["mtp"]]


@pytest.mark.parametrize("chunk", [16, pytest.param(2048, marks=pytest.mark.slow)])
def test_draft_logprobs_cold_and_chunked(chunk):
    engine = spied_engine(chunked_prefill_size=chunk, disable_radix_cache=True)
    for row in WITH_DRAFTS:
        if len(row["prompt_token_ids"]) < 50 * chunk:
            check_drafts(engine, row)


def test_draft_logprobs_when_padded_as_in_graphs():
    check_drafts(pad_as_graphs_do(spied_engine(chunked_prefill_size=32)), GOLDEN["code-0"])


def test_pages_cached_by_steps_without_drafts_serve_later_drafts():
    engine, row = spied_engine(page_size=4), GOLDEN["code-0"]
    policy, seen = engine.scheduler._policy, engine.runner.model.ops.seen
    longer = row["prompt_token_ids"] + row["output_token_ids"][:40]
    engine.generate(longer, 2)
    cold = seen[len(longer), 1]

    engine.scheduler.flush_cache()
    engine.poison_cache()
    policy.choose = lambda batch: PLAIN
    engine.generate(row["prompt_token_ids"], 40)
    del policy.choose
    assert engine.generate(longer, 2).cached_tokens == (len(longer) - 1) // 4 * 4
    torch.testing.assert_close(seen[len(longer), 1], cold, atol=0.002, rtol=0)


@pytest.mark.parametrize("borrowed", [0, 3])
def test_draft_logprobs_after_a_cached_prompt_that_diverges_at_a_page_edge(borrowed, monkeypatch):
    if borrowed:
        monkeypatch.setattr(page_pool, "_LEAST_BORROWED", borrowed)
    engine, starts = spied_engine(page_size=4), []
    engine.loop._announce = lambda plan: starts.extend(c.start for c in plan.groups[0].chunks)
    for row in WITH_DRAFTS:
        prompt = row["prompt_token_ids"]
        edge = (len(prompt) - 1) // 4 * 4
        engine.scheduler.flush_cache()
        engine.generate([*prompt[:edge], prompt[edge] + 1, 7, 7], 1)
        assert check_drafts(engine, row).cached_tokens == edge - 4
        assert starts[-1] == edge - 4 + borrowed


def test_draft_logprobs_after_fifty_steps_without_drafts():
    """The golden drafts are of the first tokens, so the prompt's end is forced through decodes."""
    row, engine = GOLDEN["few-shot-0"], spied_engine()
    prompt, ops, policy = row["prompt_token_ids"], engine.runner.model.ops, engine.scheduler._policy
    shapes = iter([PLAIN] * 50)
    policy.choose = lambda batch: next(shapes, engine.deployment.tree)

    def sample(logits, rows, context, *rest):
        position = int(context[0]) + 1
        if position < len(prompt):
            return torch.tensor([[prompt[position]]], dtype=torch.int32)
        return Ops.sample(logits, rows, context, *rest)

    ops.sample = sample
    engine.generate = lambda _, count: LocalEngine.generate(engine, prompt[:-50], 50 + count)
    assert check_drafts(engine, row).tokens == prompt[-50:] + row["output_token_ids"][:16]


@pytest.mark.slow
@pytest.mark.parametrize("temperature, with_greedy_drafts", [(1.0, 1.80), (0.6, 2.66)])
def test_drafts_that_share_the_noise_are_accepted_more(temperature, with_greedy_drafts):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(POCKET_NEXTN / "tokenizer.json"))
    engine = LocalEngine(**fixed_tree("3/1/4"))
    prompts = [[0, *tokenizer.encode(row["prompt"]).ids] for row in rows("code")]
    ids = [engine.submit(p, 128, temperature=temperature, seed=i) for i, p in enumerate(prompts)]
    done = engine.finish(ids)
    accept_length = sum(len(r.tokens) - 1 for r in done) / sum(r.verify_steps for r in done)
    print(f"accept length at temperature {temperature}: {accept_length:.2f}")
    assert accept_length > with_greedy_drafts


@pytest.fixture(scope="module")
def engine():
    return LocalEngine(context_length=256, **fixed_tree("3/1/4"))


@pytest.mark.parametrize("index", [2, 3, 4, 5])
def test_a_stop_token_inside_an_accepted_run_ends_it(engine, index):
    prompt, output = (GOLDEN["math-0"][key] for key in ("prompt_token_ids", "output_token_ids"))
    reply = engine.generate(
        prompt, 50, stop_token_ids=frozenset({output[index]}), logprobs=LogprobQuery()
    )
    assert reply.tokens == output[: output.index(output[index]) + 1]
    assert (reply.finish.reason, len(reply.logprobs)) == ("stop", len(reply.tokens))


def test_prompts_at_the_context_limit(engine):
    tokens = GOLDEN["long-0"]["prompt_token_ids"]
    ids = [engine.submit(tokens[:length], 256 - length) for length in range(250, 257)]
    done = engine.finish(ids)
    assert [(len(r.tokens), r.finish.reason) for r in done] == [
        (n, "length") for n in range(6, -1, -1)
    ]


def test_runs_cut_at_every_length_leak_no_page(engine):
    prompt, output = (GOLDEN["math-1"][key] for key in ("prompt_token_ids", "output_token_ids"))
    done = engine.finish([engine.submit(prompt, 1 + index % 40) for index in range(200)])
    assert [reply.tokens for reply in done] == [output[: 1 + index % 40] for index in range(200)]
    assert engine.scheduler.stats()[0].used_tokens == 0
