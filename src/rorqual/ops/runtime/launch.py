"""Launching kernels, and compiling them ahead for any platform."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, CompiledKernel, make_backend
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import driver
from triton.runtime.jit import JITCallable, JITFunction, create_function_from_signature

from rorqual.ops.runtime.platform import FORCE_VARIABLE, Platform

_PINNED_OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 turns it off by default


class CompileReport(NamedTuple):
    name: str
    shared_memory: int
    error: str | None  # why it did not compile, or does not fit
    kernel: CompiledKernel | None = None


class Call(NamedTuple):
    """A launch, as it was made."""

    function: Callable[..., object]
    arguments: list[Any]
    takes_addresses: bool = False  # in place of tensors


def launch(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](*args, **kwargs)`, with less work on the host, and subject to `compile_only`.

    A kernel with a last parameter `PDL: tl.constexpr` gets it from here. Such a kernel may start
    early, so all its programs must call `wait_for_inputs` before they write anything, or read
    what the kernels just before it wrote.
    """
    compiling = _compiling.get()
    if 0 in grid and not compiling:  # a kernel that this step does not need, a later one may
        return
    target = compiling.platform if compiling else _own_platform()
    if kernel.arg_names[-1] == "PDL":
        kwargs["PDL"] = target.overlaps_launches
        if kwargs["PDL"]:
            kwargs["launch_pdl"] = True
    if target.arch == "cpu":  # only Triton's interpreter can run this
        launch_torch(partial(kernel[grid], **kwargs), *args)
        return
    variants = _variants.get((kernel.fn, target.arch)) or _Variants.add(kernel, target)
    bound, specialisation, options = variants.bind(*args, **kwargs)
    key = (*specialisation, *options.items())
    compiled = variants.compiled.get(key)
    if compiling:
        if (kernel.fn, key) not in compiling.jobs:
            build = variants.builder(key, kwargs, bound, specialisation, options)
            compiling.jobs[kernel.fn, key] = compiling.pool.submit(_check, kernel, build, target)
        return
    if compiled is None:
        compiled = variants.builder(key, kwargs, bound, specialisation, options)()
    run = compiled.run  # loads the kernel the first time
    stream = driver.active.get_current_stream(torch._C._cuda_getDevice())
    x, y, z = (*grid, 1, 1)[:3]
    hooks = (None, None, None)
    head = (x, y, z, stream, compiled.function, compiled.packed_metadata, *hooks)
    run(*head, *bound.values())
    if (calls := _recording.get()) is not None:
        calls.append(Call(partial(run, *head), [*bound.values()], takes_addresses=True))


def launch_torch(function: Callable[..., object], *args: Any) -> None:
    """`function(*args)`, where `recording` sees it. It writes its result to one of `args`."""
    function(*args)
    if (calls := _recording.get()) is not None:
        calls.append(Call(function, [*args]))


@contextmanager
def recording() -> Iterator[list[Call]]:
    """The launches inside, which still run."""
    calls: list[Call] = []
    token = _recording.set(calls)
    try:
        yield calls
    finally:
        _recording.reset(token)


def platform() -> Platform:
    """What launches are for: this process's GPU, unless `compile_only` names another."""
    compiling = _compiling.get()
    return compiling.platform if compiling else _own_platform()


def keep_to_portable_kernels() -> Platform:
    """Clears `Platform.tuned` for the rest of this process."""
    if _own_platform().name == _own_platform().arch:
        os.environ[FORCE_VARIABLE] = "portable"
        _own_platform.cache_clear()
    return _own_platform()


def keep_batch_invariant(invariant: bool) -> None:
    """Sets `Platform.invariant` for this process's launches, and for what it compiles ahead."""
    global _invariant
    _invariant = invariant
    _own_platform.cache_clear()


@contextmanager
def compile_only(target: Platform) -> Iterator[list[CompileReport]]:
    """Launches inside run nothing, and are compiled in parallel. The report is filled on exit."""
    report: list[CompileReport] = []
    with _parsing_in_turn(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiling = _CompileOnly(replace(target, invariant=_invariant), pool)
        token = _compiling.set(compiling)
        try:
            yield report
        finally:
            _compiling.reset(token)
    report.extend(job.result() for job in compiling.jobs.values())


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Waits for every earlier kernel to finish, and lets the next one start up to its own wait."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_next(PDL: tl.constexpr):
    """For a short kernel: lets the next one start, and fetch its weights, before this one waits.

    Of the matmuls, only the experts' down projection calls this. So once a kernel starts, all that
    came before the latest other matmul has finished, and may be read without waiting.
    """
    if PDL:
        gdc_launch_dependents()


def with_registers(count: int) -> dict[str, int]:
    """Options for `launch`. Left alone, Blackwell's assembler may spill to fit more programs."""
    return {"maxnreg": count} if platform().name == "sm100" else {}


@contextmanager
def _parsing_in_turn() -> Iterator[None]:
    """In some releases of Python, `ast.parse` raises SystemError if two threads are inside it."""
    parse, lock = JITCallable.parse, threading.Lock()

    def parse_alone(function: JITCallable) -> Any:
        with lock:
            return parse(function)

    JITCallable.parse = parse_alone
    try:
        yield
    finally:
        JITCallable.parse = parse


@dataclass
class _CompileOnly:
    platform: Platform
    pool: ThreadPoolExecutor
    jobs: dict[tuple[Any, ...], Future[CompileReport]] = field(default_factory=dict)


class _Variants:
    """One kernel's compiled forms for one architecture."""

    def __init__(self, kernel: JITFunction, target: Platform) -> None:
        self.kernel = kernel
        if target.is_amd:
            self.target = GPUTarget("hip", target.arch, 64 if target.arch[3] == "9" else 32)
        else:
            self.target = GPUTarget("cuda", int(target.arch.removeprefix("sm")), 32)
        self.backend = make_backend(self.target)
        self.bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        self.compiled: dict[tuple[Any, ...], CompiledKernel] = {}

    @classmethod
    def add(cls, kernel: JITFunction, target: Platform) -> "_Variants":
        return _variants.setdefault((kernel.fn, target.arch), cls(kernel, target))

    def builder(self, key: tuple[Any, ...], *binding: Any) -> Callable[[], CompiledKernel]:
        """Holds none of the launch's tensors, and may be called on any thread."""
        options, *signature = self.kernel._pack_args(self.backend, *binding)
        settings = options.__dict__ | _PINNED_OPTIONS
        source = _source_type(self.kernel)(self.kernel, *signature)
        source.hash()  # walks the callees under their locks, so not on several threads at once

        def build() -> CompiledKernel:
            if key not in self.compiled:
                self.compiled[key] = triton.compile(source, self.target, settings)
            return self.compiled[key]

        return build


def _source_type(kernel: JITFunction) -> type[ASTSource]:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource  # see `Platform.has_gluon`

    return GluonASTSource


def _check(
    kernel: JITFunction, build: Callable[[], CompiledKernel], target: Platform
) -> CompileReport:
    try:
        compiled = build()
        if torch.cuda.is_initialized() and target.arch == _own_platform().arch:
            # The launcher is C, built on first use: this leaves it in Triton's cache.
            driver.active.launcher_cls(compiled.src, compiled.metadata)
    except Exception as error:
        while isinstance(error.__cause__, CompilationError):  # down to the function at fault
            error = error.__cause__
        return CompileReport(kernel.__name__, 0, f"{type(error).__name__}: {error}")
    needed, limit = compiled.metadata.shared, target.shared_memory
    problem = f"needs {needed} bytes of shared memory, of {limit}" if needed > limit else None
    if (columns := getattr(compiled.metadata, "tmem_size", 0) or 0) > 512:  # Blackwell's
        problem = f"needs {columns} columns of tensor memory, of 512"
    return CompileReport(kernel.__name__, needed, problem, compiled)


@cache
def _own_platform() -> Platform:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return replace(Platform.of(device), invariant=_invariant)


_invariant = False
_compiling: ContextVar[_CompileOnly | None] = ContextVar("compiling", default=None)
_recording: ContextVar[list[Call] | None] = ContextVar("recording", default=None)
_variants: dict[tuple[Any, str], _Variants] = {}
