"""Runs kernels on the GPU if there is one, and else under Triton's interpreter.

TRITON_INTERPRET would have to be set before Triton is imported, and would then rule out compiling
in the same process. So the interpreter is patched in for the length of a test instead.
"""

import os
import subprocess
import sys
import types
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import triton.compiler.code_generator  # noqa: F401  # it keeps builtins, so never a patched one
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.kernels.memory import strict_memory
from tests.kernels.quick_types import remember_types

FLOATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
}


def pytest_pyfunc_call(pyfuncitem):
    """Runs each test for gfx950 in a process of its own.

    Triton 3.6 keeps the FP8 casts of its first AMD target. After gfx950 it fails on gfx942's, and
    after gfx942 it gives gfx950 slow ones.
    """
    if pyfuncitem.funcargs.get("target") != "gfx950" or os.environ.get("RORQUAL_TEST_APART"):
        return None
    command = [sys.executable, "-m", "pytest", "-q", "--slow", pyfuncitem.nodeid]
    environment = os.environ | {"RORQUAL_TEST_APART": "1"}
    subprocess.run(command, cwd=pyfuncitem.config.rootpath, env=environment, check=True)
    return True


@pytest.fixture
def device():
    """Where a test puts its tensors. Tests that only compile must not ask for it."""
    torch.manual_seed(0)
    if torch.cuda.is_available():
        yield torch.device("cuda")
    else:
        with interpreting(), strict_memory():
            yield torch.device("cpu")


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return torch.device("cuda")


@contextmanager
def interpreting():
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={0: tl, 1: tl.core}))
        patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
        patch.setattr(JITFunction, "run", lambda f, *a, **k: _interpreted(f.fn).run(*a, **k))
        patch.setattr(JITFunction, "__call__", lambda f, *a, **k: _interpreted(f.fn)(*a, **k))
        patch.setattr(JITFunction, "__get__", _bind, raising=False)
        scope.set_attr(tl.tensor, "__index__", lambda x: x.handle.data.item())  # for NumPy 2.4
        patch.setattr(tl, "condition", lambda holds, **_: holds)  # it would take any as true
        to_ir = tl.dtype.to_ir  # it lacks MI300's FP8
        scope.set_attr(tl.dtype, "to_ir", lambda t, b: t if t == tl.float8e4b8 else to_ir(t, b))
        # The interpreter's own casts round wrongly, and it multiplies bfloat16's bits as integers.
        patch.setattr(interpreter, "_convert_float", _convert)
        patch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot)
        # For speed: it works out whether each integer op overflows, and then never looks.
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        remember_types(patch)
        try:
            yield
        finally:
            scope.restore()


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _bind(function, tensor, _):
    return function if tensor is None else types.MethodType(function, tensor)


def _convert(data, source, target, _rounding=None):
    bits = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8))
    values = bits.view(FLOATS[source]).float()
    if target == tl.float8e4nv:
        values = values.clamp(-448, 448)
    bits = values.to(FLOATS[target]).view(torch.uint8).numpy()
    return bits.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _dot(_builder, a, b, total, *_):
    a, b = (_convert(x.data, x.dtype.scalar, tl.float32).view(np.float32) for x in (a, b))
    return interpreter.TensorHandle(
        (a @ b + total.data).astype(total.data.dtype), total.dtype.scalar
    )
