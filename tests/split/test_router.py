"""Prefill and decode servers behind SGLang's router: two of each on the CPU, and one on a GPU."""

import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.data import GOLDEN
from tests.golden import SURE, server_info, total
from tests.serving import HTTP, eventually, serve
from tests.split.fleet import fleet
from tests.supervisor.faults import faults

pytest.importorskip("nixl_cu13")
pytest.importorskip("sglang_router")
pytestmark = pytest.mark.slow

FLAGS = {
    "cpu": ("--device", "cpu", "--max-total-tokens", 4096),
    # Without determinism, a GPU's rounding depends on how a prompt is cut into steps.
    "cuda": (
        "--device", "cuda", "--max-total-tokens", 4096, "--max-running-requests", 8,
        "--chunked-prefill-size", 128, "--enable-deterministic-inference",
    ),
}  # fmt: skip
LAYOUTS = {
    "cpu": (["", "--tp 2 --dp 2 --enable-dp-attention"], ["--tp 2", ""]),
    "cuda": ([""], [""]),
}
FRESH_TOKENS, WHOLE_PAGES = 580, 576  # for pages of 16 or 64
LONG = GOLDEN["few-shot-0"]
SEEDED = {"temperature": 1.2, "seed": 7, "max_tokens": 16}
PROMPTS = [GOLDEN[f"code-{index}"]["request"]["prompt"] for index in range(2)]
SCORED = {
    "input_ids": LONG["prompt_token_ids"],
    "sampling_params": {"temperature": 0, "max_new_tokens": 4},
    "return_logprob": True,
    "logprob_start_len": len(LONG["prompt_token_ids"]) - 40,
}


@pytest.fixture(scope="module", params=FLAGS)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(scope="module")
def plain(device):
    with serve(*FLAGS[device]) as server:
        yield server


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def running_fleet(device, notes):
    with fleet(*LAYOUTS[device], *FLAGS[device], env=faults("held_reads", notes)) as router:
        yield router


@pytest.fixture
def router(running_fleet):
    """Afterwards nothing is held. A scheduler that counted a leak would restart."""
    yield running_fleet
    for server in running_fleet.prefills + running_fleet.decodes:
        eventually(lambda s=server: s.health() == 200)
        HTTP.post(f"{server.url}/flush_cache?timeout=60").raise_for_status()
        held = ("running", "waiting", "used_tokens", "cached_tokens", "host_tokens")
        assert [total(server, stat) for stat in held] == [0] * len(held)
        assert "leaked" not in server.log() and "Traceback" not in server.log(), server.log()


def post(server, path, body):
    response = HTTP.post(server.url + path, json=body)
    assert response.status_code == 200, response.text
    return response


def received(router):
    return [total(server, "received_tokens_total") for server in router.decodes]


def fresh(seed):
    ids = random.Random(seed).choices(range(100, 1000), k=FRESH_TOKENS)
    return {"input_ids": ids, "sampling_params": {"temperature": 0, "max_new_tokens": 12}}


def tokens(server, body):
    return post(server, "/generate", body).json()["output_ids"]


def test_decode_servers_read_every_whole_page(router, plain):
    before = received(router)
    for seed in range(4):
        reply = post(router, "/generate", fresh(seed)).json()
        assert reply["output_ids"] == tokens(plain, fresh(seed))
        assert reply["meta_info"]["cached_tokens"] == 0
    share = 4 * WHOLE_PAGES // len(router.decodes)
    assert received(router) == [then + share for then in before]
    assert not any(total(server, "generated_tokens_total") for server in router.prefills)
    rows = [GOLDEN[name] for name in SURE]
    body = {"input_ids": [row["prompt_token_ids"] for row in rows]}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 24}
    replies = post(router, "/generate", body).json()
    assert [r["output_ids"] for r in replies] == [row["output_token_ids"][:24] for row in rows]


@pytest.mark.parametrize(
    "path, body",
    [
        ("/v1/completions", SEEDED | {"prompt": PROMPTS, "n": 2}),
        ("/v1/completions", SEEDED | {"prompt": PROMPTS[0], "regex": "[a-m_ .=()]{12}"}),
        ("/v1/completions", SEEDED | {"prompt": PROMPTS[1], "echo": True, "logprobs": 1}),
        ("/v1/chat/completions", GOLDEN["tool-call-1"]["request"] | {"n": 2, "logprobs": True}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_replies_are_the_plain_servers(router, plain, path, body, stream):
    def said(server):
        text = post(server, path, body | {"model": "pocket", "stream": stream}).text
        events = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
        choices = {}
        for event in map(json.loads, events if stream else [text]):
            for choice in event["choices"]:
                part = choice.get("message") or choice.get("delta") or choice
                calls = [call["function"] for call in part.get("tool_calls") or []]
                words = [part.get(name) for name in ("reasoning_content", "content", "text")]
                words += [call.get(name) for call in calls for name in ("name", "arguments")]
                words += [choice["finish_reason"]]
                index = choice["index"]
                choices[index] = choices.get(index, "") + "".join(filter(None, words))
        return choices

    assert said(router) == said(plain)


def test_prompt_logprobs_come_once(router, plain):
    ours, expected = (
        post(server, "/generate", SCORED).json()["meta_info"]["input_token_logprobs"]
        for server in (router, plain)
    )
    assert [entry[1] for entry in ours] == [entry[1] for entry in expected]
    assert [e[0] for e in ours[1:]] == pytest.approx([e[0] for e in expected[1:]], abs=0.002)


def test_every_port_is_on_loopback(router):
    for server in router.prefills + router.decodes:
        api = psutil.Process(server.process.pid)
        found = [c for p in [api, *api.children(recursive=True)] for c in p.net_connections()]
        assert {c.laddr.ip for c in found if c.status == "LISTEN"} <= {"127.0.0.1", "::1"}


def signal_all(pids, number):
    for pid in pids:
        os.kill(pid, number)


@pytest.mark.parametrize("victim", ["prefill workers", "decode workers", "nobody"])
def test_a_kill_or_a_stall_in_mid_transfer_is_only_a_delay(router, plain, notes, victim):
    """The read is under way, and cannot end because the prefill side's workers are stopped."""
    body, before = fresh(victim), received(router)
    senders = [pid for server in router.prefills for pid in server_info(server)["worker_pids"]]
    with ThreadPoolExecutor() as pool:
        (notes / "hold").touch()
        reply = pool.submit(tokens, router, body)
        [holding] = eventually(lambda: list(notes.glob("holding-*")), 60)
        signal_all(senders, signal.SIGSTOP)
        holding.unlink()
        (notes / "hold").unlink()
        time.sleep(0.5)
        reader = int(holding.name.split("-")[1])
        victims = {"prefill workers": senders, "decode workers": [reader], "nobody": []}[victim]
        if victim == "nobody":
            reply.result()
        signal_all(victims, signal.SIGKILL)
        signal_all(set(senders) - set(victims), signal.SIGCONT)
        assert reply.result() == tokens(plain, body)
    assert received(router) == before
    if victim != "decode workers":
        assert any("reading from a prefill server failed" in s.log() for s in router.decodes)

    for seed in range(4):  # every server works again
        assert tokens(router, fresh(f"{victim} {seed}")) == tokens(plain, fresh(f"{victim} {seed}"))
    assert sum(received(router)) == sum(before) + 4 * WHOLE_PAGES


@pytest.mark.parametrize("counts", [(2, 1), (1, 2)], ids=["prefill", "decode"])
def test_the_others_carry_on_when_a_whole_server_is_killed(device, plain, tmp_path, counts):
    bodies, layouts = [fresh(seed) for seed in range(2)], [[""] * count for count in counts]
    with (
        fleet(*layouts, *FLAGS[device], env=faults("held_reads", tmp_path)) as router,
        ThreadPoolExecutor() as pool,
    ):
        (tmp_path / "hold").touch()
        replies = pool.map(lambda body: tokens(router, body), bodies)
        eventually(lambda: len(list(tmp_path.glob("holding-*"))) == 2, 60)
        victim = max(router.prefills, router.decodes, key=len)[0]
        victim.process.kill()
        victim.process.wait()
        (tmp_path / "hold").unlink()
        assert list(replies) == [tokens(plain, body) for body in bodies]
