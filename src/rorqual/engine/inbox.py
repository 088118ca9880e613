"""A queue from any thread to one that sleeps in `poll`."""

import contextlib
import socket
import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class Inbox(Generic[T]):
    def __init__(self) -> None:
        self.closing = False  # the reader has been asked to stop
        self._closed = False
        self._items: list[T] = []
        self._lock = threading.Lock()
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)

    def fileno(self) -> int:
        """Readable while there is something to `take`."""
        return self._bell.fileno()

    def put(self, item: T) -> bool:
        """False if the reader has gone."""
        with self._lock:
            if not self._closed:
                self._items.append(item)
                if len(self._items) == 1:
                    self._ring()
            return not self._closed

    def ask_to_stop(self) -> None:
        with self._lock:
            self.closing = True
            if not self._closed:
                self._ring()

    def take(self) -> list[T]:
        with self._lock:
            self._bell.recv(4096)
            items, self._items = self._items, []
        return items

    def close(self) -> list[T]:
        """Returns what was never taken."""
        with self._lock:
            self._closed = True
            self._bell.close()
            self._clapper.close()
        return self._items

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._clapper.send(b"\0")
