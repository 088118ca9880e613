"""Locked files. The kernel drops a lock when its holder dies, so nothing ever has to time out."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from rorqual.batches.objects import new_id


def lock(path: Path, *, wait: bool = False) -> BinaryIO | None:
    """Opens a file, creating it if need be, and holds it until closed. None if another does."""
    while True:
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(path.open("ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return None
            if os.fstat(file.fileno()).st_nlink:  # else its last holder has just removed it
                cleanup.pop_all()
                return file


class Draft:
    """A new file's content. Its lock shows other servers that it is not left from a crash."""

    def __init__(self, folder: Path) -> None:
        self.id = new_id("file-")
        self.path = folder / self.id
        self.size = 0
        self.kept = False
        file = lock(self.path, wait=True)
        assert file
        self._file = file

    def write(self, data: bytes) -> None:
        self.size += self._file.write(data)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def close(self) -> None:
        if not self.kept:
            self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # what a full disk refuses here is not kept anyway
            self._file.close()
