"""Runs one of SGLang's client modules on a machine that cannot run SGLang's server.

    python benchmarks/sglang_client.py sglang.bench_one_batch_server --base-url ...

The clients import the server, and through it GPU libraries, though they never use it when given
--base-url. What fails to import there gets an empty stand-in; the code that makes requests is
untouched.
"""

import builtins
import runpy
import sys
from unittest.mock import MagicMock

real_import = builtins.__import__


def lenient_import(name, scope=None, local=None, fromlist=(), level=0):
    in_server = (scope or {}).get("__name__", "").startswith(("sglang.srt", "sglang.kernels"))
    try:
        module = real_import(name, scope, local, fromlist, level)
    except Exception:
        if in_server:
            return MagicMock(name=name)
        raise
    missing = in_server and not all(hasattr(module, item) for item in fromlist or () if item != "*")
    return MagicMock(name=name) if missing else module


for name in ("sglang.srt.entrypoints.http_server", "sglang.test.test_utils"):
    sys.modules[name] = MagicMock(name=name, is_in_ci=lambda: False)
builtins.__import__ = lenient_import
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
