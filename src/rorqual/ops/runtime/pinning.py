"""Pinning memory that is already mapped. Torch's own pinned memory comes only in powers of two."""

import weakref
from typing import Any

import torch
from numpy.typing import NDArray


def pin_in_place(memory: NDArray[Any]) -> None:
    """For as long as the array lives, since the next mapping may be given the same addresses."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, 0))
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.ctypes.data).atexit = False
