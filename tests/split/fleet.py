"""Real prefill and decode servers behind the real router, all on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch

from tests.serving import HTTP, Server, eventually, free_port, serve

# TCP, as between two machines. Left alone, UCX would copy straight from the other process.
# Where there is a GPU, NIXL insists on a transport for its memory.
OVER_TCP = {"UCX_TLS": "tcp" + ",cuda_copy" * torch.cuda.is_available(), "UCX_NET_DEVICES": "lo"}


@dataclass
class Fleet(Server):
    """Its `url` and `process` are the router's."""

    prefills: list[Server]
    decodes: list[Server]


@contextlib.contextmanager
def fleet(prefills, decodes, *flags, env=None):
    """`prefills` and `decodes` have each server's own flags, as one string."""
    with contextlib.ExitStack() as stack:

        def start(mode, own, *more):
            words = [*flags, *own.split(), "--disaggregation-mode", mode, *more]
            return stack.enter_context(serve(*words, env=OVER_TCP | (env or {}), wait=False))

        ports = [free_port() for _ in prefills]
        option = "--disaggregation-bootstrap-port"
        prefills = [start("prefill", own, option, port) for own, port in zip(prefills, ports)]
        decodes = [start("decode", own) for own in decodes]
        for server in prefills + decodes:
            server.wait_ready()
        servers = [word for s, port in zip(prefills, ports) for word in ("--prefill", s.url, port)]
        servers += [word for server in decodes for word in ("--decode", server.url)]
        router = stack.enter_context(_router(servers))
        eventually(lambda: _healthy(router) == len(prefills + decodes))
        yield Fleet(router.url, router.process, router.log_file, prefills, decodes)


def _healthy(router):
    assert router.process.poll() is None, router.log()
    with contextlib.suppress(httpx.TransportError):
        return sum(w["is_healthy"] for w in HTTP.get(f"{router.url}/workers").json()["workers"])


@contextlib.contextmanager
def _router(servers):
    port = free_port()
    words = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation", *servers]
    words += ["--policy", "round_robin", "--host", "127.0.0.1", "--port", port]
    words += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    with tempfile.NamedTemporaryFile() as log:
        env = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        process = subprocess.Popen(list(map(str, words)), env=env, stdout=log, stderr=log)
        try:
            yield Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        finally:
            process.kill()
            process.wait()
