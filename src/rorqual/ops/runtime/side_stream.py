"""Work that a GPU does beside the step's own."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def start_beside(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Gives a function that waits for the result. Call it before the graph being captured ends.

    `work` follows all that was launched before it, and its inputs must live until the wait.
    """
    if device.type != "cuda":
        done = work()
        return lambda: done
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = work()

    def wait() -> Tensor:
        main.wait_stream(side)
        return result

    return wait


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
