"""What a request leaves behind: its id, a log line, counters and a trace."""

import json
import logging
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rorqual.engine import metrics
from rorqual.errors import ConfigError
from tests.api import raw
from tests.api.scripted import CHAT, HELLO, TEXT, scripted
from tests.serving import eventually

SECRET = [{"role": "user", "content": "My secret\r\nFAKE: line"}]


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(client, name, **labels):
    found = [s for s in samples(client) if s.name == name and labels.items() <= s.labels.items()]
    return sum(sample.value for sample in found)


def line_of(caplog, request_id):
    def lines():
        return [r for r in caplog.records if f'request_id="{request_id}"' in r.getMessage()]

    [record] = eventually(lines, 120)
    return record.levelname, record.getMessage()


def test_every_response_has_a_request_id(client):
    for path, body in ((CHAT, {"messages": HELLO, "stream": True}), (CHAT, {}), ("/nowhere", {})):
        response = client.post(path, json=body, headers={"x-request-id": "mine-1"})
        assert response.headers["x-request-id"] == "mine-1"
    odd = [{}, {}, {"x-request-id": 'a "b"'}, {"x-request-id": "x" * 300}]
    minted = {client.get("/v1/models", headers=each).headers["x-request-id"] for each in odd}
    assert len(minted) == 4 and all(re.fullmatch("req_[0-9a-f]{24}", each) for each in minted)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_one_line_without_its_prompt(client, caplog, stream):
    caplog.set_level(logging.INFO, "rorqual.requests")
    response = client.post(CHAT, json={"messages": SECRET, "max_tokens": 3, "stream": stream})
    level, line = line_of(caplog, response.headers["x-request-id"])
    assert level == "INFO" and "secret" not in caplog.text
    assert re.search('reply_id="(.*?)"', line)[1] in response.text
    for part in ("status=200", "completion_tokens=3", 'finish="length"', "first_token_seconds="):
        assert part in line


def test_failures_are_warnings_that_say_why(server, caplog):
    refused = server.client.post("/a%0AFAKE", json={}).headers["x-request-id"]
    level, line = line_of(caplog, refused)
    assert level == "WARNING" and "status=404" in line and "\n" not in line

    server.backend.fail_after = 2
    failed = server.client.post(TEXT, json={"prompt": "a", "stream": True}).headers["x-request-id"]
    level, line = line_of(caplog, failed)
    assert level == "WARNING" and "not finite" in line

    server.backend.hold_after, body = 1, b'{"prompt": "a"}'
    with raw.connect(server, raw.head(TEXT, len(body), "X-Request-Id: gone\r\n") + body):
        eventually(lambda: server.backend.running)
    assert re.search('status=499 .* finish="abort"', line_of(caplog, "gone")[1])


def test_a_fault_in_a_route_is_a_500_with_an_id(client, server, monkeypatch, caplog):
    monkeypatch.setattr(server.server.service, "submit", None)
    response = client.post(TEXT, json={"prompt": "a"})
    assert response.json()["error"]["type"] == "server_error"
    assert "status=500" in line_of(caplog, response.headers["x-request-id"])[1]


def test_the_log_may_be_json_and_hold_bodies(tmp_path, capsys):
    with scripted(tmp_path, log_requests=True, log_requests_format="json") as server:
        reply = server.client.ask(CHAT, messages=SECRET)
    [record] = map(json.loads, capsys.readouterr().out.splitlines())
    assert json.loads(record["body"]) == {"messages": SECRET}
    assert (record["reply_id"], record["level"]) == (reply["id"], "INFO")
    assert record["prompt_tokens"] == reply["usage"]["prompt_tokens"]


def test_responses_are_counted_by_route_and_status(tmp_path):
    with scripted(tmp_path, bucket_inter_token_latency=[1e-9, 1e6]) as server:
        client, server.backend.hold_after = server.client, 1
        with ThreadPoolExecutor(1) as thread:  # tokens that came with the first would have no gap
            reply = thread.submit(client.ask, TEXT, prompt=[5, 6], max_tokens=6)
            eventually(lambda: value(client, "sglang:time_to_first_token_seconds_count"))
            server.backend.hold_after = None
            reply.result()
        for number in range(2):
            client.refusal(TEXT)
            client.get(f"/v1/files/file-{number}")
            client.request("PATCH", f"/nowhere/{number}")
        counted = {
            (*map(s.labels.get, ("method", "endpoint", "status_code")),): s.value
            for s in samples(client)
            if s.name == "sglang:http_responses_total"
        }
        assert counted == {
            ("POST", TEXT, "200"): 1,
            ("POST", TEXT, "400"): 2,
            ("GET", "/v1/files/{file_id}", "404"): 2,
            ("other", "other", "404"): 2,
        }
        gaps = "sglang:inter_token_latency_seconds_bucket"
        assert [s.value for s in samples(client) if s.name == gaps] == [0, 5, 5]
        assert value(client, "sglang:prompt_tokens_histogram_sum") == 2
        assert value(client, "sglang:generation_tokens_histogram_sum") == 6


def test_steps_and_queue_time_are_exported(tmp_path, monkeypatch):
    with scripted(tmp_path) as server:
        client, backend = server.client, server.backend
        plain_status, plain_step = backend.status, backend._step

        def status():
            stats = (now := plain_status()).groups[0]
            stats.steps_total, stats.graphed_steps_total, stats.step_seconds_total = 10, 9, 0.25
            return now

        def step(request, done):
            if (output := plain_step(request, done)) and not done:
                output.queue_seconds = 1.5
            return output

        backend.status, backend._step, backend.hold_after = status, step, 1
        with raw.connect(server, raw.request(TEXT, prompt=[5, 6, 7])):
            eventually(lambda: value(client, "sglang:prompt_tokens_total") == 3)  # before its end
        names = ("steps_total", "graphed_steps_total", "step_seconds_total")
        assert [value(client, f"rorqual:{name}", dp_rank="0") for name in names] == [10, 9, 0.25]
        assert value(client, "sglang:queue_time_seconds_sum") == 1.5
        loads = text_string_to_metric_families(client.get("/v1/loads?format=prometheus").text)
        assert {f.name: f.samples[0].value for f in loads}["sglang_max_total_num_tokens"] == 8192


def test_ratios_are_of_the_last_minute(monkeypatch):
    ratio, found = metrics._RecentRatio(), []
    for now, hits, tokens in [(0, 90, 100), (30, 90, 200), (70, 90, 300), (500, 90, 300)]:
        with monkeypatch.context() as patch:
            patch.setattr(metrics, "time", type("Clock", (), {"monotonic": lambda now=now: now}))
            found.append(ratio(hits, tokens))
    assert found == [0.9, 0.45, 0, 0]


def test_the_dashboard_shows_only_series_that_exist(client):
    client.ask(TEXT, prompt="a")
    dashboard = (Path(__file__).parents[2] / "deploy/grafana.json").read_text()
    shown = set(re.findall(r"(?:sglang|rorqual):\w+", dashboard))
    assert shown <= {sample.name for sample in samples(client)}
    assert {"sglang:http_responses_total", "rorqual:graphed_steps_total"} <= shown


@pytest.fixture(params=["http", "grpc"])
def collector(request):
    """Its endpoint, and the requests to export that it has had."""
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages

    exports = []
    if request.param == "http":

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                exports.append(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", exports
            server.shutdown()
        return

    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

    class Service(services.TraceServiceServicer):
        def Export(self, export, _):
            exports.append(export)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}", exports
    server.stop(0).wait()


def test_a_trace_joins_the_clients_and_shows_the_phases(tmp_path, collector):
    (endpoint, exports), trace, parent = collector, "ab" * 16, "cd" * 8
    options = {"enable_trace": True, "otlp_traces_endpoint": endpoint, "otlp_service_name": "r1"}
    with scripted(tmp_path, **options) as server:
        headers = {"traceparent": f"00-{trace}-{parent}-01"}
        server.client.post(CHAT, json={"messages": SECRET, "max_tokens": 3}, headers=headers)
    groups = [group for export in exports for group in export.resource_spans]
    *phases, whole = [span for g in groups for scope in g.scope_spans for span in scope.spans]
    assert (whole.name, whole.parent_span_id.hex()) == (f"POST {CHAT}", parent)
    assert [span.name for span in phases] == ["prepare", "queue", "prefill", "decode"]
    assert {(s.trace_id.hex(), s.parent_span_id) for s in phases} == {(trace, whole.span_id)}
    moments = [t for span in phases for t in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert moments == sorted(moments)
    assert {a.key: a.value.int_value for a in whole.attributes}["gen_ai.usage.output_tokens"] == 3
    assert '"r1"' in str(groups[0].resource) and "secret" not in str(exports)


def test_tracing_without_its_packages_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rorqual.server.tracing", None)
    with pytest.raises(ConfigError, match="`trace` extra"), scripted(tmp_path, enable_trace=True):
        pass
