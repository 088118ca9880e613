"""Every feature works with every other: each pair of them gives what the plain server gives.

A case is a server. Each runs every request of `REQUESTS` at once, beside golden requests, and then
again as a trickle of arrivals.
"""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product, takewhile
from operator import eq
from typing import NamedTuple

import pytest
import torch

from tests.batches import client as batches
from tests.data import GOLDEN
from tests.golden import check_golden, server_info, total
from tests.serving import HTTP, PATIENCE, eventually, serve, serve_nodes

FIXED = "--disable-adaptive-speculation"
TREE = "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6"
BALANCING = "--enable-eplb --eplb-rebalance-num-iterations 4"
FLAGS = {
    "layout": {
        "single": "",
        "tp": "--tp 2",
        "ep": "--tp 4 --ep-size 4",
        "dp": "--tp 2 --dp 2 --enable-dp-attention",
        "nodes": "--tp 2",
        "dp+tp": "--tp 4 --dp 2 --enable-dp-attention",
        "replicas": "--dp 2",
        "a2a": "--tp 2 --dp 2 --enable-dp-attention --moe-a2a-backend deepep",
        "a2a+tp": "--tp 4 --dp 2 --enable-dp-attention --enable-deepep-moe --deepep-mode normal",
        "eplb": f"--tp 2 --dp 2 --enable-dp-attention {BALANCING}",
        "eplb+tp": f"--tp 4 {BALANCING} --ep-num-redundant-experts 8 --deepep-mode normal",
    },
    "speculation": {
        "off": "--speculative-algorithm NONE",
        "chain": f"--speculative-num-steps 3 {FIXED}",
        "tree": f"{TREE} {FIXED}",
        "adaptive": TREE,
    },
    "cache": {"cached": "", "uncached": "--disable-radix-cache"},
    "chunking": {"chunked": "--chunked-prefill-size 56", "whole": "--chunked-prefill-size -1"},
    "memory": {
        "tight": "--max-total-tokens 416 --schedule-conservativeness 0",
        "roomy": "--max-total-tokens 8192",
    },
}
# The rest meet only fixed drafts.
PAIRED_LAYOUTS = ("single", "tp", "ep", "dp", "nodes", "a2a", "eplb")


class Case(NamedTuple):
    layout: str
    speculation: str
    cache: str
    chunking: str
    memory: str

    @property
    def pools(self):
        return 2 if "--dp 2" in FLAGS["layout"][self.layout] else 1


PLAIN, *CASES = (
    Case(*line.split())
    for line in """
    single    off       uncached  whole    roomy
    single    off       cached    chunked  tight
    single    chain     uncached  whole    tight
    single    tree      cached    whole    roomy
    single    adaptive  uncached  chunked  roomy
    tp        off       uncached  whole    roomy
    tp        chain     cached    chunked  roomy
    tp        tree      uncached  chunked  tight
    tp        adaptive  cached    whole    tight
    ep        off       cached    whole    roomy
    ep        chain     cached    whole    tight
    ep        tree      uncached  chunked  roomy
    ep        adaptive  uncached  whole    roomy
    dp        off       uncached  chunked  roomy
    dp        chain     uncached  whole    roomy
    dp        tree      cached    chunked  tight
    dp        adaptive  cached    chunked  tight
    nodes     off       cached    whole    roomy
    nodes     chain     cached    chunked  tight
    nodes     tree      uncached  whole    roomy
    nodes     adaptive  uncached  chunked  roomy
    dp+tp     off       uncached  whole    roomy
    dp+tp     chain     cached    chunked  roomy
    dp+tp     tree      cached    whole    tight
    replicas  off       cached    whole    roomy
    replicas  chain     uncached  whole    tight
    replicas  tree      cached    chunked  roomy
    a2a       off       uncached  whole    roomy
    a2a       chain     cached    whole    roomy
    a2a       tree      cached    chunked  tight
    a2a       adaptive  uncached  chunked  roomy
    a2a+tp    off       cached    whole    roomy
    a2a+tp    chain     uncached  chunked  roomy
    a2a+tp    tree      cached    chunked  tight
    eplb      off       cached    chunked  roomy
    eplb      chain     uncached  whole    roomy
    eplb      tree      cached    chunked  tight
    eplb      adaptive  cached    whole    tight
    eplb+tp   off       uncached  whole    roomy
    eplb+tp   chain     cached    chunked  tight
    eplb+tp   tree      cached    whole    roomy
    """.strip().splitlines()
)
# With the plain server, these have every level but some layouts. The others run with --slow.
QUICK = {CASES[index] for index in (3, 5, 14, 18)}
ARRIVAL_GAP = 0.03  # seconds

SAMPLINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 1.2, "top_p": 0.95, "seed": 7},
    "penalties": {"temperature": 0, "frequency_penalty": 0.8, "repetition_penalty": 1.5},
}
PATTERN = r"[a-m_ .=()\n]{24,32}"


def code(index, **more):
    return {"prompt": GOLDEN[f"code-{index}"]["request"]["prompt"], "max_tokens": 24, **more}


FEATURES = {
    "logprobs": code(0, logprobs=2, echo=True),
    "grammar": code(1, regex=PATTERN, max_tokens=40),
    "tools": GOLDEN["tool-call-1"]["request"] | {"max_tokens": 64},
    "streaming": code(2, stream=True),
    "batch": code(5),
}
REQUESTS = {(f, s): FEATURES[f] | SAMPLINGS[s] for f, s in product(FEATURES, SAMPLINGS)}


class Reply(NamedTuple):
    text: str
    finish: str
    calls: list
    tokens: list
    logprobs: list

    @classmethod
    def of(cls, choice):
        message, scored = choice.get("message", {}), choice.get("logprobs") or {}
        text = choice.get("text") or f"{message.get('reasoning_content')}|{message.get('content')}"
        calls = [call["function"] for call in message.get("tool_calls") or []]
        logprobs = scored.get("token_logprobs", [])[1:]  # the first token has none
        return cls(text, choice["finish_reason"], calls, scored.get("tokens", [])[1:], logprobs)


def ask(server, key):
    body = REQUESTS[key]
    if key[0] == "batch":
        with batches.connect(server) as client:
            batch = batches.wait(client, batches.start(client, batches.jsonl([body])))
            (line,) = batches.lines_of(client, batch.output_file_id)
        return Reply.of(line["response"]["body"]["choices"][0])
    route = "chat/completions" if "messages" in body else "completions"
    response = HTTP.post(f"{server.url}/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return Reply.of(response.json()["choices"][0])
    events = re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE)
    choices = [json.loads(event)["choices"][0] for event in events]
    assert len(choices) > 1
    return Reply.of(choices[-1] | {"text": "".join(choice["text"] for choice in choices)})


def flags_of(case, device):
    flags = " ".join(FLAGS[factor][level] for factor, level in case._asdict().items()).split()
    flags += ["--device", device, "--page-size", 16, "--context-length", 4096]
    if case.memory == "tight" and case.pools == 2:
        flags += ["--max-total-tokens", 256]
    if device == "cuda":  # fewer graphs to capture
        flags += ["--max-running-requests", 32, "--standby-workers", "off"]
    return flags


@contextlib.contextmanager
def serving(case, device, *more):
    flags = [*flags_of(case, device), *more]
    if case.layout == "nodes":
        with serve_nodes(*flags) as (head, other):
            yield head
            head.process.terminate()
            assert [node.process.wait(PATIENCE) for node in (head, other)] == [0, 0], other.log()
    else:
        with serve(*flags) as server:
            yield server


def ask_later(server, key):
    time.sleep(ARRIVAL_GAP * list(REQUESTS).index(key))
    return ask(server, key)


def run_plain(device, *flags):
    with serving(PLAIN, device, *flags) as server:
        return {key: ask(server, key) for key in REQUESTS}


def run(case, device, *flags, exact=True, serving=serving):
    """The replies to each burst of `REQUESTS`."""
    bursts = []
    with serving(case, device, *flags) as server, ThreadPoolExecutor(len(REQUESTS)) as pool:
        exact, chain = exact and device == "cpu", case.speculation == "chain"
        check_golden(server, ["tool-call-0"], exact=exact, exact_drafts=exact and chain)  # alone
        for _ in range(10):  # whether any is preempted depends on the order in which they arrive
            replies = pool.map(lambda key: ask(server, key), REQUESTS)
            check_golden(server, exact=exact)
            bursts.append(dict(zip(REQUESTS, replies)))
            if case.memory != "tight" or total(server, "preemptions_total"):
                break
        bursts.append(dict(zip(REQUESTS, pool.map(lambda key: ask_later(server, key), REQUESTS))))
        eventually(lambda: total(server, "running") == total(server, "used_tokens") == 0)
        check_features_were_used(server, case)
    return bursts


def check_features_were_used(server, case):
    info = server_info(server)
    groups = info["internal_states"]
    assert info["restarts"] == 0
    assert len(groups) == case.pools
    assert all(group["generated_tokens_total"] for group in groups)
    drafted = total(server, "verified_tokens_total") > total(server, "verify_steps_total")
    assert drafted == (case.speculation != "off")
    assert bool(total(server, "cache_hit_tokens_total")) == (case.cache == "cached")
    assert bool(total(server, "preemptions_total")) == (case.memory == "tight")
    assert bool(total(server, "expert_copies_total")) == case.layout.startswith("eplb")


@pytest.fixture(scope="module")
def plain():
    return run_plain("cpu")


@pytest.fixture(scope="module")
def plain_on_gpu():
    return run_plain("cuda")


def test_the_cases_cover_every_pair():
    levels = {**FLAGS, "layout": PAIRED_LAYOUTS}
    for first, second in combinations(levels, 2):
        met = {(getattr(case, first), getattr(case, second)) for case in CASES}
        assert met >= set(product(levels[first], levels[second])), (first, second)
    met = {(case.layout, case.speculation) for case in CASES}
    assert met >= set(product(FLAGS["layout"], ("off", "chain", "tree")))


def test_the_plain_replies_show_each_feature(plain):
    for feature in ("logprobs", "grammar", "streaming", "batch"):
        assert len({plain[feature, sampling].text for sampling in SAMPLINGS}) == len(SAMPLINGS)
    for sampling in SAMPLINGS:
        assert re.fullmatch(PATTERN, plain["grammar", sampling].text)
        assert plain["tools", sampling].calls[0]["name"] == "add"
        assert len(plain["logprobs", sampling].logprobs) > 24


@pytest.mark.parametrize(
    "case",
    [case if case in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in CASES],
    ids="-".join,
)
def test_equals_the_plain_server(case, plain):
    for replies in run(case, "cpu"):
        check_equal(replies, plain)


@pytest.mark.slow
def test_an_fp8_cache_gives_the_same_whatever_it_is_combined_with():
    """Rounding to FP8 magnifies float32's noise, so this compares with the noise taken out."""
    flags = ("--kv-cache-dtype", "fp8_e4m3", "--enable-deterministic-inference")
    plain = run_plain("cpu", *flags)
    for replies in run(
        Case("single", "tree", "cached", "chunked", "tight"), "cpu", *flags, exact=False
    ):
        assert replies == plain


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dp+tp", "eplb"])
def test_an_fp8_cache_over_ranks_is_close_to_the_plain_server(plain, layout):
    case = Case(layout, "tree", "cached", "chunked", "tight")
    for replies in run(case, "cpu", "--kv-cache-dtype", "fp8_e4m3", exact=False):
        check_close(replies, plain)


@pytest.mark.slow
def test_compiled_decode_equals_the_plain_server(plain):
    """One case only, with idle ranks, trees and preemption: each compiled start takes a minute."""
    case = Case("dp", "tree", "cached", "chunked", "tight")
    for replies in run(case, "cpu", "--enable-torch-compile"):
        check_equal(replies, plain)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("case", [case for case in CASES if case.layout == "single"], ids="-".join)
def test_is_close_to_the_plain_server_on_a_gpu(case, plain_on_gpu):
    for replies in run(case, "cuda"):
        check_close(replies, plain_on_gpu)


def check_equal(replies, plain):
    for key, reply in replies.items():
        assert reply[:-1] == plain[key][:-1], key
        assert reply.logprobs == pytest.approx(plain[key].logprobs, abs=0.002), key


def in_common(first, second):
    """The length of the prefix that they share."""
    return len(list(takewhile(bool, map(eq, first, second))))


def check_close(replies, plain):
    """In FP8, logits move with a batch's shape, and a text goes its own way after a near tie."""
    shared = []
    for (feature, sampling), reply in replies.items():
        expected = plain[feature, sampling]
        if feature == "tools":
            assert reply.calls == expected.calls
            continue
        if feature == "grammar":
            assert re.fullmatch(PATTERN, reply.text)
        if feature == "logprobs":
            count = in_common(reply.tokens, expected.tokens)
            errors = [abs(a - b) for a, b in zip(reply.logprobs[:count], expected.logprobs)]
            assert count >= 28 and sum(errors) / count < 0.1
        else:
            shared.append(in_common(reply.text, expected.text) / len(expected.text))
    assert sum(shared) / len(shared) > 0.35, shared
