"""From a request's first byte until it is admitted: bounded in memory and time, and cancellable."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from starlette.requests import Request

from rorqual.engine.params import Json, checked
from rorqual.engine.service import Service
from rorqual.engine.work import Lane
from rorqual.server.caller import caller_of
from rorqual.server.errors import HttpError
from rorqual.server.records import logged_body_bytes
from rorqual.server.transport import Body, client_left, parse_object, while_connected

MAX_BODY_BYTES = 64 << 20

_FREE_BYTES = 64 << 10  # of a body, outside the budget: the connection buffers as much anyway
_USUAL_BYTES = 1 << 20  # what a body of unknown length is taken for, until it outgrows that
# What Python needs for a parsed value, for an object's key, for an object or array, and for a byte
# of text. A key counts for more than its size, because it is the slowest of them to parse.
_VALUE_BYTES, _KEY_BYTES, _CONTAINER_BYTES, _TEXT_BYTES = 48, 300, 400, 2
_SCAN_BYTES = 1 << 18
_UNCOUNTED = bytes(set(range(256)) - set(b'",:{['))

T = TypeVar("T")


@contextlib.asynccontextmanager
async def admitting(request: Request, build: Callable[[Json], T]) -> AsyncIterator[T]:
    """What `build` makes of the body, for the block to submit.

    Until the block ends, the request counts as waiting and against the memory budget, and it is
    cancelled if its client leaves or the server stops taking work.
    """
    service: Service = request.app.state.service
    async with request.app.state.drain.unless_closed(), contextlib.AsyncExitStack() as held:
        with service.arriving():
            body = await _read(request, service, held)
        caller_of(request).body = bytes(body[: logged_body_bytes(service.config)]) or None
        async with while_connected(request), parsed(service, body, build) as built:
            yield built


@contextlib.asynccontextmanager
async def parsed(
    service: Service, body: Body, build: Callable[[Json], T], *, background: bool = False
) -> AsyncIterator[T]:
    """What `build` makes of the body's fields, within the memory budget. It runs off the loop."""
    share, work = service.budget.parsed, service.work
    lane: Lane = "background" if background else "online"
    async with contextlib.AsyncExitStack() as held:
        with service.arriving(not background):
            need = await work.run(_parsed_size, body, size=len(body) // 16, lane=lane)
            if need > share.most:
                raise HttpError(
                    413,
                    f"the body holds too many values: parsed, it would take {need >> 20} MiB, and "
                    f"--request-memory-mb allows a request {share.most >> 20}; send it in parts",
                )
            await held.enter_async_context(share.pool_for(need).hold(need))
            built = await work.run(lambda: build(parse_object(body)), size=need // 16, lane=lane)
        yield built


async def small_body(request: Request, kind: type[T]) -> T:
    """An operator's few fields. They are read whatever the queue holds, and during a drain."""
    body = b""
    async for chunk in chunks(request):
        if len(body := body + chunk) > _FREE_BYTES:
            raise HttpError(413, f"the body is over the limit of {_FREE_BYTES >> 10} KiB")
    return checked(parse_object(body or b"{}"), kind)


async def chunks(request: Request) -> AsyncIterator[bytes]:
    """The body as it comes. Raises HttpError if the client leaves or stalls."""
    more = True
    while more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise client_left()
        more = message.get("more_body", False)
        yield message.get("body", b"")


async def _read(request: Request, service: Service, held: contextlib.AsyncExitStack) -> bytearray:
    declared = int(request.headers.get("content-length", 0))
    _check_size(declared)
    body, room = bytearray(), _FREE_BYTES
    async for chunk in chunks(request):
        body += chunk  # joining the chunks at the end would take twice the room
        _check_size(size := len(body))
        if size > room:
            room = declared or (_USUAL_BYTES if size <= _USUAL_BYTES else MAX_BODY_BYTES)
            pool = service.budget.received.pool_for(room)
            await held.enter_async_context(pool.hold(room))
            caller_of(request).sender.hurries.append(pool.is_contended)
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def _parsed_size(body: Body) -> int:
    """About how much memory the JSON will take, from the punctuation outside its strings.

    It is scanned in pieces because one call into C holds up every other thread until it returns.
    """
    need, start, in_string = _TEXT_BYTES * len(body), 0, False
    while start < len(body):
        piece, start = bytes(body[start : start + _SCAN_BYTES]), start + _SCAN_BYTES
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"")
            start += piece.endswith(b"\\")  # past the character that it escapes
            piece = piece.replace(b'\\"', b"")
        parts = piece.translate(None, _UNCOUNTED).split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        need += _VALUE_BYTES * outside.count(b",") + _KEY_BYTES * outside.count(b":")
        need += _CONTAINER_BYTES * (outside.count(b"{") + outside.count(b"["))
    return need
