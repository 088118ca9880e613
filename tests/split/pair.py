"""A prefill and a decode server that pass for one server.

The real router drops fields and routes that it does not know, so this relay stands in for it.
"""

import asyncio
import contextlib
import json
import random
import re
import socket
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.serving import Server, free_port, serve
from tests.split.fleet import OVER_TCP

SPLIT = re.compile(rb"POST /(generate|v1/(chat/)?completions|v1/responses|v1/messages) ")
LENGTH = re.compile(rb"(?i)content-length: (\d+)")
MOST_BYTES = 1 << 16  # a larger body goes to the decode server alone


@dataclass
class Pair(Server):
    """All but its `url` is the decode server's."""

    prefill: Server
    decode: Server


@contextlib.contextmanager
def serve_pair(*flags, prefill=(), decode=(), env=None, start=serve):
    """`prefill` and `decode` are each side's own flags."""
    shared = [*flags, "--disaggregation-bootstrap-port", free_port(), "--disaggregation-mode"]
    env = OVER_TCP | (env or {})
    with (
        start(*shared, "prefill", *prefill, env=env, wait=False) as first,
        start(*shared, "decode", *decode, env=env) as second,
        relay(first, second) as url,
    ):
        first.wait_ready()
        yield Pair(url, second.process, second.log_file, first, second)


@contextlib.contextmanager
def relay(prefill, decode):
    async def run():
        async with await asyncio.start_server(
            lambda *client: _relay_one(*client, prefill, decode), sock=listener
        ):
            await asyncio.to_thread(stop.wait)

    listener, stop = socket.create_server(("127.0.0.1", 0)), threading.Event()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    threading.Thread(target=lambda: asyncio.run(run()), daemon=True).start()
    try:
        yield url
    finally:
        stop.set()


async def _relay_one(reader, writer, prefill, decode):
    with contextlib.ExitStack() as opened, contextlib.suppress(OSError, EOFError):
        opened.callback(writer.close)
        head, servers = await reader.readuntil(b"\r\n\r\n"), [decode]
        head, body = re.sub(rb"(?i)connection: [\w-]+", b"connection: close", head), b""
        if SPLIT.match(head) and (size := LENGTH.search(head)) and int(size[1]) < MOST_BYTES:
            body = await reader.readexactly(int(size[1]))
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": random.getrandbits(62)}
                body, servers = json.dumps(json.loads(body) | room).encode(), [prefill, decode]
                head = LENGTH.sub(b"content-length: %d" % len(body), head)
        for server in servers:
            answer, out = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)
            opened.callback(out.close)
            out.write(head + body)
        opened.callback(asyncio.create_task(_pipe(reader, out)).cancel)
        await _pipe(answer, writer)


async def _pipe(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
