"""Real servers for tests, each on a free port and gone afterwards."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.data import POCKET

PATIENCE = 400  # seconds; a start takes a few, unless the machine is very busy
HTTP = httpx.Client(timeout=PATIENCE, headers={"Connection": "close"})  # a new one takes 20 ms
# OpenMP's threads spin while they wait for each other, which is very slow on a busy machine.
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_turns = itertools.count(os.getpid())


def free_port():
    """Below those that the system hands out, or it could be taken before its server has started.
    Each of pytest's workers has a range of its own, and the next port up is left free too."""
    while True:
        port = 20_000 + _WORKER % 20 * 500 + next(_turns) % 250 * 2
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(condition, seconds=PATIENCE):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return value


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _command_line(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_file: Path

    def log(self):
        return self.log_file.read_text(errors="replace")

    def health(self):
        """The status of /health, or None while nothing listens."""
        try:
            return HTTP.get(f"{self.url}/health").status_code
        except httpx.TransportError:
            return None

    def wait_ready(self):
        eventually(lambda: self.process.poll() is not None or self.health() == 200)
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [c.pid for c in children if "rorqual.worker" in _command_line(c)]


@contextlib.contextmanager
def serve(*flags, env=None, wait=True, prefix=()):
    """Runs `python -m rorqual.launch_server`, on pocket-r1 unless the flags name a model.

    `env` adds to the environment, `wait=False` yields at once, and `prefix` is a command to run
    it under. The log is printed if the block fails.
    """
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "log")
        defaults = ["--model-path", POCKET, "--file-storage-path", Path(folder, "storage")]
        words = [*prefix, sys.executable, "-m", "rorqual.launch_server", *defaults, *flags]
        with log_file.open("wb") as log:
            process = subprocess.Popen(
                [*map(str, words), "--port", str(port)],  # of a repeated flag, the last wins
                env=_ONE_THREAD | dict(os.environ) | {"TMPDIR": folder} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        server = Server(f"http://127.0.0.1:{port}", process, log_file)
        try:
            if wait:
                server.wait_ready()
            yield server
        except BaseException:
            print(server.log())
            raise
        finally:
            process.kill()  # its workers die with it
            process.wait()


@contextlib.contextmanager
def serve_nodes(*flags, env=None, wait=True):
    """Two nodes on this machine. Yields both; the first serves the API."""
    shared = [*flags, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    with (
        serve(*shared, "--node-rank", 0, env=env, wait=False) as head,
        serve(*shared, "--node-rank", 1, env=env, wait=False) as other,
    ):
        if wait:
            head.wait_ready()
        yield head, other
