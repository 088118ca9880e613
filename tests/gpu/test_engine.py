"""The whole engine on a GPU: kernels, graphs, and the host a step ahead."""

import json
import random
import subprocess
import sys

import pytest
import torch

from rorqual.ops.interface import Ops
from rorqual.protocol.request import LogprobQuery
from rorqual.scheduler import shared_prefixes
from tests.data import FIXTURES, GOLDEN, SHAPES
from tests.local import LocalEngine, fixed_tree
from tests.serving import serve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SMALL = {"device": "cuda", "max_total_tokens": 32768, "max_running_requests": 32}


def solved(server):
    problems = FIXTURES / "pocket-r1-data" / "math.jsonl"
    command = [sys.executable, "-m", "rorqual", "bench", "gsm8k", "--chat", "--json"]
    command += ["--data-path", problems, "--base-url", server.url, "--max-new-tokens", "320"]
    score = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(score)
    return round(score["accuracy"] * score["questions"])


@pytest.mark.parametrize("algorithm, platform", [("NONE", ""), ("NEXTN", ""), ("NEXTN", "sm80")])
def test_pocket_r1_solves_its_problems(algorithm, platform):
    if platform and torch.version.hip:
        pytest.skip("the A100's path needs an NVIDIA GPU")
    flags = ["--max-total-tokens", 32768, "--max-running-requests", 32]
    with serve(
        *flags, "--speculative-algorithm", algorithm, env={"RORQUAL_PLATFORM": platform}
    ) as server:
        assert solved(server) >= 198


def test_trees_in_graphs_give_the_golden_tokens_without_waiting_or_compiling():
    from rorqual.ops.runtime.launch import _variants

    def compiled():
        return sum(len(variants.compiled) for variants in _variants.values())

    engine = LocalEngine(chunked_prefill_size=300, **SMALL, **fixed_tree("3/2/6"))
    at_ready, rows = compiled(), [row for name, row in GOLDEN.items() if "code" not in name]
    ids = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for row in rows:
            prompt = row["prompt_token_ids"]
            query = LogprobQuery(top=2, prompt_from=len(prompt) - 3)
            ids.append(engine.submit(prompt, row["request"]["max_tokens"], logprobs=query))
            engine.submit(prompt, 9, temperature=1.0, top_p=0.9, presence_penalty=1.0, min_tokens=3)
            engine.turn()
        replies = engine.finish(ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [reply.tokens for reply in replies] == [row["output_token_ids"] for row in rows]
    for reply, row in zip(replies, rows):
        assert [entry.logprob for entry in reply.logprobs] == pytest.approx(
            row["logprobs"], abs=0.1
        )
    assert sum(len(r.tokens) for r in replies) > 3 * sum(r.verify_steps for r in replies)
    assert compiled() == at_ready


def test_bundles_give_the_golden_tokens_without_compiling(monkeypatch):
    from rorqual.ops.runtime.launch import _variants

    monkeypatch.setattr(shared_prefixes, "_MARK_TOKENS", 4)
    monkeypatch.setattr(shared_prefixes, "_BUNDLE_COST", 0)
    monkeypatch.setattr(shared_prefixes, "_LEAST_SAVING", 1)
    options = {"page_size": 4, "chunked_prefill_size": 24, "max_running_requests": 8}
    engine = LocalEngine(**SMALL | options, **fixed_tree("1/1/2"))
    at_ready, plans = sum(len(each.compiled) for each in _variants.values()), []
    step = engine.runner.step
    monkeypatch.setattr(engine.runner, "step", lambda plan: (plans.append(plan), step(plan))[1])
    rows = [GOLDEN[name] for name in ("math-0", "chat-0", "math-1") * 4]
    replies = engine.finish([engine.submit(row["prompt_token_ids"], 24) for row in rows])
    assert [reply.tokens for reply in replies] == [row["output_token_ids"][:24] for row in rows]
    bundled = [plan.groups[0] for plan in plans if plan and plan.groups[0].bundles]
    assert {bool(plan.chunks) for plan in bundled} == {False, True}
    assert sum(len(each.compiled) for each in _variants.values()) == at_ready


def test_four_layers_of_v3_match_the_twins(tmp_path):
    config = json.loads((SHAPES / "v3-shard" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "disable_radix_cache": True}
    engine = LocalEngine(tmp_path, **options, **SMALL, **fixed_tree(None))
    rng, asked = random.Random(0), tuple(range(0, config["vocab_size"], 16))
    prompts = [rng.choices(range(config["vocab_size"]), k=length) for length in (1500, 200, 33)]

    def score(prompt, count, start):
        query = LogprobQuery(token_ids=asked, prompt_from=start)
        return engine.submit(prompt, count, logprobs=query, stop_token_ids=frozenset())

    def logits(replies):
        found = torch.tensor([e.asked for r in replies for e in r.prompt_logprobs + r.logprobs])
        return found - found.mean(1, keepdim=True)

    served = engine.finish([score(prompt, 8, len(prompt) - 8) for prompt in prompts])
    engine.runner.model.ops.__class__, engine.runner.graphs = Ops, None  # they hold the kernels
    twins = engine.finish([score(p + r.tokens, 0, len(p) - 8) for p, r in zip(prompts, served)])
    errors = (logits(served) - logits(twins)).norm(dim=1) / logits(twins).norm(dim=1)
    print(f"relative error of the logits: median {errors.median():.3f}, worst {errors.max():.3f}")
    assert errors.median() < 0.05 and errors.max() < 0.1  # e4m3 rounds a value by up to 0.06
