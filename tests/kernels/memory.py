"""Makes an interpreted kernel's misuse of memory fail on every run, not only on unlucky ones."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


@contextmanager
def strict_memory():
    """Each load and store must stay within one argument, and undefined floats are NaN."""
    run, spans = GridExecutor.__call__, []
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def run_within_arguments(executor, *args, **kwargs):
        spans[:] = [_span(each) for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
        run(executor, *args, **kwargs)

    def check(pointers, mask):
        if (used := pointers.data[mask.data.astype(bool)]).size:
            low, high = int(used.min()), int(used.max())
            assert any(low in span and high in span for span in spans), "out of bounds"

    def checked_load(builder, pointers, mask, other, *rest):
        check(pointers, mask)
        loaded = load(builder, pointers, mask, other, *rest)
        if other is None:  # the interpreter gives zeros, but a GPU gives anything
            bits = loaded.data.view(f"int{8 * loaded.data.itemsize}")
            np.putmask(bits, mask.data == 0, -1)
        return loaded

    def checked_store(builder, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", run_within_arguments)
        patch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
        patch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
        torch.use_deterministic_algorithms(True, warn_only=True)  # this fills `torch.empty`
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(False)


def _span(tensor):
    """The addresses from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    length = (last + 1) * tensor.itemsize if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + length)
