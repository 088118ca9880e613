"""Sockets: listening, accepting, TLS, and what uvicorn's HTTP protocol leaves undone."""

import asyncio
import logging
import socket
import ssl
import time
from email.utils import formatdate
from typing import Self

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from rorqual.config.options import Config
from rorqual.errors import ConfigError

log = logging.getLogger(__name__)

STALLED_HEAD_SECONDS = 30.0
MAX_HEAD_BYTES = 64 << 10

_BACKLOG = 8192
_UNREAD_SECONDS = 300


def listen(host: str, port: int) -> socket.socket:
    """`::` takes IPv4 connections too."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except (OSError, TypeError) as error:
        raise ConfigError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Closing a connection waits until its reply is read. Accepted sockets inherit this limit.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
    return listener


class Connections:
    """Serves `app` on `listener` while entered. The app may be replaced meanwhile."""

    def __init__(self, listener: socket.socket, config: Config, app: ASGIApp) -> None:
        self.app = app
        self._listener = listener
        self._tls = _tls_context(config)
        self._state = ServerState()
        self._opening: set[asyncio.Task[None]] = set()
        self._options = uvicorn.Config(
            self._call_app,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=config.timeout_keep_alive,
        )

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._tick()
        host, port = self._listener.getsockname()[:2]
        scheme, host = "https" if self._tls else "http", f"[{host}]" if ":" in host else host
        log.info("Listening on %s://%s:%d", scheme, host, port)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def unsent(self) -> bool:
        """Whether the end of some reply still waits for its reader."""
        return any(each.transport.get_write_buffer_size() for each in self._state.connections)

    async def close(self) -> None:
        self._ticker.cancel()
        self._loop.remove_reader(self._listener)
        for connection in list(self._state.connections):
            connection.transport.abort()
        for task in self._opening:
            task.cancel()
        if tasks := self._opening | self._state.tasks:
            await asyncio.wait(tasks, timeout=5)  # each sees that its client has gone

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    def _tick(self) -> None:
        self._state.default_headers = [(b"date", formatdate(time.time(), usegmt=True).encode())]
        self._loop.add_reader(self._listener, self._accept)  # again, if accepting had failed
        self._ticker = self._loop.call_later(1, self._tick)

    def _accept(self) -> None:
        """Empties the backlog. uvloop's own server takes one connection in a turn of the loop."""
        while True:
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.error("cannot accept connections, and will try again in a second: %s", error)
                self._loop.remove_reader(self._listener)
                return
            task = self._loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: _Protocol(self._options, self._state, {}), accepted, ssl=self._tls
            )
        except OSError as error:
            log.debug("a connection could not be opened: %s", error)
            accepted.close()


class _Protocol(HttpToolsProtocol):
    """Drops a client that stalls in its headers, and declines offers of another protocol."""

    _timer: asyncio.TimerHandle | None = None
    _in_head = _offers_upgrade = False
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as offer:
                data = self._head_without_offer() + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                return self.send_400_response("This is not valid HTTP/1.1.")
        if self._in_head and self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The headers are over {MAX_HEAD_BYTES >> 10} KiB.")
        self._watch()

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_head, self._offers_upgrade = False, self.parser.should_upgrade()
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("this is no proxy")
        if not self._offers_upgrade:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0  # the next head's share of this read is not known
        if not self._offers_upgrade:
            super().on_message_complete()

    def _head_without_offer(self) -> bytes:
        """The parser skips the body of a request with an Upgrade header, so it is parsed again."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _watch(self) -> None:
        """While a request is being answered, `Sender` keeps the time instead."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (not self.cycle or self.cycle.response_complete) and not self.transport.is_closing():
            self._timer = self.loop.call_later(STALLED_HEAD_SECONDS, self.transport.close)


def _tls_context(config: Config) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, password="")
    except OSError as error:
        problem = "--ssl-certfile and --ssl-keyfile must be a PEM chain and its unencrypted key"
        raise ConfigError(f"{problem}: {error}") from None
    return context
