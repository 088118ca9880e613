"""What ordinary HTTP clients, browsers and load balancers do."""

import asyncio
import json
import select
import socket
import ssl
import subprocess

import httpx
import pytest

from rorqual.config.options import Config
from rorqual.errors import ConfigError
from rorqual.server import connections
from rorqual.server.caller import PROBES
from tests.api import raw
from tests.api.scripted import CHAT, HELLO, TEXT, scripted

# What Java's HttpClient and `curl --http2` add to a request for an http:// address.
OFFER = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


@pytest.mark.parametrize("framing", ["together", "apart", "chunked"])
def test_an_offer_of_http2_is_declined_and_the_body_read(server, framing):
    body = json.dumps({"messages": HELLO}).encode()
    head = raw.head(CHAT, len(body), OFFER)
    if framing == "chunked":
        head = head.replace(b"Content-Length: %d" % len(body), b"Transfer-Encoding: chunked")
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    with raw.connect(server) as connection:
        for _ in range(2):
            if framing == "apart":
                connection.sendall(head)
                server.client.get("/health")  # by now the server has read the head
            connection.sendall(body if framing == "apart" else head + body)
            status, reply = raw.response(connection)
            assert status == 200 and b"Hi there!" in reply


@pytest.mark.parametrize("path", [*sorted(PROBES), "/"])
def test_probes_answer_head(client, path):
    response = client.head(path)
    assert (response.status_code, response.content) == (200, b"")
    assert client.get(path).status_code == 200  # on the same connection, so no body was sent


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_ipv6_wildcard_takes_both_families():
    with connections.listen("::", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) == 0
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()


def test_a_burst_of_connections_is_accepted_in_a_few_turns_of_the_loop(server):
    async def turns_to_answer():
        # The server's loop stands still while these connect.
        burst = [raw.connect(server, b"GET /live HTTP/1.1\r\n\r\n") for _ in range(300)]
        turns = 0
        burst[-1].setblocking(False)
        while True:
            try:
                burst[-1].recv(1)
                break
            except BlockingIOError:
                turns += 1
                await asyncio.sleep(0)
        for connection in burst:
            connection.close()
        return turns

    assert asyncio.run_coroutine_threadsafe(turns_to_answer(), server.server.loop).result(120) < 30


def test_a_probe_does_not_wait_for_a_burst_of_requests_to_begin(server):
    async def begun_before_the_probe():
        burst = [raw.connect(server, raw.request(TEXT, prompt="a")) for _ in range(300)]
        with raw.connect(server, b"GET /health HTTP/1.1\r\n\r\n") as probe:
            watch = select.poll()
            watch.register(probe, select.POLLIN)
            while not watch.poll(0):
                await asyncio.sleep(0)
        return len(server.backend.requests), burst

    call = asyncio.run_coroutine_threadsafe(begun_before_the_probe(), server.server.loop)
    begun, burst = call.result(120)
    assert begun < 150
    for connection in burst:
        with connection:
            assert raw.response(connection)[0] == 200


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat"])
def test_a_client_that_stalls_in_its_headers_is_dropped(server, monkeypatch, sent):
    monkeypatch.setattr(connections, "STALLED_HEAD_SECONDS", 0.1)
    with raw.connect(server, sent) as connection:
        assert connection.recv(1) == b""


def test_what_is_not_http_gets_a_400(server):
    for sent in (b"\x16\x03\x01\x02\x00", b"CONNECT a:1 HTTP/1.1\r\n\r\n"):
        with raw.connect(server, sent) as connection:
            assert raw.response(connection)[0] == 400


@pytest.mark.parametrize("at_first", [0, 20])
def test_endless_headers_are_refused(server, at_first):
    head = b"GET /live HTTP/1.1\r\nx: ".ljust(connections.MAX_HEAD_BYTES + 1, b"y")
    with raw.connect(server, head[:at_first]) as connection:
        server.client.get("/health")  # so that the two parts are read apart
        connection.sendall(head[at_first:])
        assert raw.response(connection) == (400, b"The headers are over 64 KiB.")


def test_a_body_does_not_count_towards_the_next_headers(server):
    body = json.dumps({"prompt": "a"}).encode().ljust(2 * connections.MAX_HEAD_BYTES)
    with raw.connect(server, raw.head(TEXT, len(body)) + body + b"GET /live") as connection:
        assert raw.response(connection)[0] == 200
        connection.sendall(b" HTTP/1.1\r\n\r\n")
        assert raw.response(connection)[0] == 200


def test_idle_connections_outlast_a_load_balancers_unless_told_otherwise(tmp_path):
    assert Config(model_path="m").timeout_keep_alive > 600
    with (
        scripted(tmp_path, timeout_keep_alive=1) as server,
        raw.connect(server, b"GET /live HTTP/1.1\r\n\r\n") as connection,
    ):
        assert raw.response(connection)[0] == 200
        assert connection.recv(1) == b""


@pytest.mark.parametrize("rest", ["", ', "max_tokens": 1'])
@pytest.mark.parametrize("half", ["\\ud83d", "\\ude00"])
def test_half_an_emoji_is_named(client, half, rest):
    response = client.post(TEXT, content=f'{{"prompt": "Hello {half}"{rest}}}')
    assert response.status_code == 400 and "half of a character" in response.text


@pytest.mark.parametrize("word", ["NaN", "-Infinity"])
def test_what_python_writes_for_a_missing_number_is_named(client, word):
    response = client.post(TEXT, content=f'{{"prompt": "a", "seed": {word}}}')
    assert response.status_code == 400 and f"holds {word.lstrip('-')}" in response.text


def test_only_the_allowed_origins_may_call_from_a_browser(tmp_path, client):
    ours, theirs = {"origin": "https://app.example"}, {"origin": "https://other.example"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    allowed = "access-control-allow-origin"
    assert allowed not in client.options(CHAT, headers=ours | asking).headers
    with scripted(tmp_path, api_key="k", allowed_origins=["https://app.example/"]) as server:
        preflight = server.client.options(CHAT, headers=ours | asking)
        assert (preflight.status_code, preflight.headers[allowed]) == (200, ours["origin"])
        assert allowed not in server.client.options(CHAT, headers=theirs | asking).headers
        for key, status in (("k", 200), ("wrong", 401)):
            headers = ours | {"authorization": f"Bearer {key}"}
            reply = server.client.post(TEXT, json={"prompt": "a", "stream": True}, headers=headers)
            assert (reply.status_code, reply.headers[allowed]) == (status, ours["origin"])


def test_tls(tmp_path):
    chain, key = str(tmp_path / "chain.pem"), str(tmp_path / "key.pem")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-out", chain, "-keyout", key], check=True)
    with scripted(tmp_path, wait=False, ssl_certfile=chain, ssl_keyfile=key) as server:
        server.backend.loaded.set()
        url, trust = server.url.replace("http", "https"), ssl.create_default_context(cafile=chain)
        with httpx.Client(base_url=url, verify=trust, timeout=120) as client:
            while client.get("/health").status_code != 200:
                pass
            with pytest.raises(httpx.TransportError):
                server.client.get("/health")
            reply = client.post(CHAT, json={"messages": HELLO, "stream": True})
            assert reply.text.endswith("data: [DONE]\n\n")
    with pytest.raises(ConfigError, match="--ssl-keyfile must be a PEM chain"):
        connections.Connections(None, Config(model_path="m", ssl_certfile=chain), None)
