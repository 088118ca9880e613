"""Hands items from one event loop to queues on others, waking each of those once for a turn's."""

import asyncio
import contextlib
from collections import defaultdict
from typing import Generic, TypeVar

T = TypeVar("T")


class Courier(Generic[T]):
    """A wake-up is a system call and a change of thread, which cost more than a token does."""

    def __init__(self) -> None:
        self._unsent = defaultdict[asyncio.AbstractEventLoop, list[tuple[asyncio.Queue[T], T]]](
            list
        )

    def send(self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[T], item: T) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._set_off)
        self._unsent[loop].append((queue, item))

    def _set_off(self) -> None:
        while self._unsent:
            loop, items = self._unsent.popitem()
            with contextlib.suppress(RuntimeError):  # that loop has closed, and nobody is waiting
                loop.call_soon_threadsafe(_put, items)


def _put(items: list[tuple[asyncio.Queue[T], T]]) -> None:
    for queue, item in items:
        queue.put_nowait(item)
