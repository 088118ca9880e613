"""SGLang's routes, with the fields that its benchmarks, front end and router read."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.scripted import CHAT, EOS, GENERATE, HELLO, TEXT, scripted
from tests.data import SHAPES
from tests.serving import eventually
from tests.text.pocket import TOKENIZER


def test_generate_gives_raw_text_and_meta_info(client, backend):
    backend.say("01</think>34567")
    reply = client.ask(GENERATE, text="<think>\n", rid="mine")
    assert (reply["text"], reply["output_ids"]) == ("01</think>34567", backend.script)
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "stop", "matched": EOS},
        "prompt_tokens": 3,
        "completion_tokens": 9,
        "cached_tokens": 0,
        "reasoning_tokens": 2,
        "num_retractions": 0,
        "spec_verify_ct": 2,
        "spec_accept_length": 4,
    }


@pytest.mark.parametrize(
    ("params", "limit"), [({}, 128), ({"max_new_tokens": None}, 4094), ({"max_new_tokens": 0}, 0)]
)
def test_max_new_tokens_absent_null_and_zero(client, backend, params, limit):
    client.ask(GENERATE, input_ids=[0, 5], sampling_params=params)
    assert backend.requests[0].max_tokens == limit


def test_a_default_length_shrinks_to_fit_the_context(client):
    reason = client.ask(GENERATE, input_ids=[5] * 4094)["meta_info"]["finish_reason"]
    assert reason == {"type": "length", "length": 2}


def test_what_bench_one_batch_server_streams(client):
    params = {"max_new_tokens": 40, "ignore_eos": True, "json_schema": None, "stream_interval": 16}
    events = client.events(
        GENERATE, input_ids=[[5, 6]], sampling_params=params, lora_path=None, logprob_start_len=-1,
        return_routed_experts=False,
    )  # fmt: skip
    counts = [event["meta_info"]["completion_tokens"] for event in events]
    assert (counts[0], counts[-1]) == (1, 40)
    assert all(later - earlier >= 16 for earlier, later in pairwise(counts[:-1]))
    assert [len(event["output_ids"]) for event in events] == counts
    assert all(
        event["index"] == 0 and events[-1]["text"].startswith(event["text"]) for event in events
    )
    assert events[-1]["meta_info"]["finish_reason"] == {"type": "length", "length": 40}


def test_a_batch_takes_options_for_all_or_for_each(client):
    params = [{"max_new_tokens": 1}, {"max_new_tokens": 2, "n": 2}]
    replies = client.ask(GENERATE, text=["a", "b"], sampling_params=params, rid=["x", "y"])
    seen = [(reply["meta_info"]["id"], len(reply["output_ids"])) for reply in replies]
    assert seen == [("x", 1), ("y", 2), ("y", 2)]


def test_logprobs_from_a_position_on(client, backend):
    backend.say("7")
    meta = client.ask(
        GENERATE, input_ids=[0, 747, 301], return_logprob=True, logprob_start_len=1,
        top_logprobs_num=1, token_ids_logprob=[747], return_text_in_logprobs=True,
    )["meta_info"]  # fmt: skip
    assert meta["input_token_logprobs"] == [[None, 747, "def"], [-301, 301, " f"]]
    assert meta["input_top_logprobs"] == [None, [[-100, 100, TOKENIZER.decode([100])]]]
    assert meta["input_token_ids_logprobs"] == [None, [[-747, 747, "def"]]]
    assert meta["output_token_logprobs"][0] == [-backend.script[0], backend.script[0], "7"]
    assert len(meta["output_top_logprobs"]) == len(meta["output_token_ids_logprobs"]) == 2


def test_one_failure_in_a_batch_loses_no_other(client, backend):
    backend.fail_after = 2
    params = [{"max_new_tokens": 1}, {}]
    replies = client.ask(GENERATE, text=["a", "b"], sampling_params=params)
    good, bad = (reply["meta_info"]["finish_reason"] for reply in replies)
    assert (good["type"], bad["type"], bad["status_code"]) == ("length", "abort", 500)


def test_without_a_tokenizer_ids_go_in_and_out(tmp_path):
    with scripted(tmp_path, model_path=str(SHAPES / "v2-lite"), skip_tokenizer_init=True) as server:
        client, expected = server.client, server.backend.script[:3]
        reply = client.ask(GENERATE, input_ids=[5], sampling_params={"max_new_tokens": 3})
        assert (reply["text"], reply["output_ids"]) == ("", expected)
        assert "spec_verify_ct" not in reply["meta_info"]
        assert client.ask(TEXT, prompt=[5], max_tokens=3)["choices"][0]["token_ids"] == expected
        for path, body, param in [
            (GENERATE, {"text": "a"}, "text"),
            (CHAT, {"messages": HELLO}, "messages"),
            (TEXT, {"prompt": [5], "stop": "a"}, "stop"),
            (TEXT, {"prompt": [5], "regex": "a"}, "regex"),
        ]:
            error = client.refusal(path, **body)
            assert error["param"] == param and "--skip-tokenizer-init" in error["message"]


def test_model_and_server_info_under_both_names(client):
    model, info = client.get("/model_info").json(), client.get("/server_info").json()
    assert model == client.get("/get_model_info").json()
    assert info.keys() == client.get("/get_server_info").json().keys()
    assert model["is_generation"] and model["tokenizer_path"] == model["model_path"]
    assert (info["served_model_name"], info["dp_size"], info["restarts"]) == ("pocket", 1, 0)
    assert (info["max_total_num_tokens"], info["worker_pids"]) == (8192, [])
    [state] = info["internal_states"]
    assert state["effective_max_running_requests_per_dp"] == 64
    assert state["avg_spec_accept_length"] == 3.5
    assert state["memory_usage"]["token_capacity"] == 8192
    assert state["last_gen_throughput"] >= 0


def test_abort_load_and_flush_while_requests_run(client, backend):
    backend.hold_after = 1
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.ask, GENERATE, text="a", rid=rid) for rid in ("a", "a", "ab")]
        eventually(lambda: len(backend.running) == 3)
        assert client.get("/get_load").json()[0]["num_reqs"] == 3
        assert client.get("/v1/loads").json()["loads"][0]["num_running_reqs"] == 3
        assert client.post("/flush_cache").status_code == 400

        assert client.post("/abort_request", json={"rid": "a"}).status_code == 200
        assert len(backend.running) == 1
        flush = pool.submit(client.post, "/flush_cache?timeout=100")
        client.post("/abort_request", json={"abort_all": True})
        assert [call.result()["meta_info"]["finish_reason"]["type"] for call in calls] == [
            "abort"
        ] * 3
        assert flush.result().text.startswith("Cache flushed.")


def test_health_generate_asks_for_a_token(client, backend):
    assert client.get("/health_generate").status_code == 200
    assert [request.max_tokens for request in backend.requests] == [1]


def test_metrics_count_what_happened_and_feed_the_dashboard(tmp_path):
    with scripted(tmp_path, served_model_name='a "b"') as server:
        server.client.ask(TEXT, prompt=[5, 6, 7], n=2, max_tokens=5)
        server.backend.fail_after = 1
        server.client.refusal(TEXT, 500, prompt=[5])
        families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {'a "b"'}
    values = {sample.name: sample.value for sample in samples}
    expected = {
        "sglang:num_requests_total": 3,
        "sglang:prompt_tokens_total": 7,
        "sglang:generation_tokens_total": 11,
        "sglang:time_to_first_token_seconds_count": 3,
        "sglang:inter_token_latency_seconds_count": 8,
        "sglang:e2e_request_latency_seconds_count": 3,
        "sglang:spec_accept_length": 3.5,
        "sglang:num_running_reqs": 0,
        "rorqual:failed_requests_total": 1,
    }
    assert {name: values[name] for name in expected} == expected

    dashboard = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    charted = set(re.findall(r"\w+:\w+", " ".join(queries)))
    assert len(charted) > 10 and charted <= set(values)
