"""Launching an op once from Python, and then again for each layer from a record of that.

Working out a kernel's grid, arguments and variant takes the host several times as long as the
launch itself, and comes to the same in every layer but for a few addresses.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rorqual.ops.runtime.launch import Call, recording

_MOST_EXTRA_BYTES = 256 << 20  # an op with larger buffers keeps the device busy for long enough

Inputs = Sequence[Tensor | None]


class _Link(NamedTuple):
    """An argument that lies in one of the inputs."""

    place: int  # among the arguments
    source: int  # among the inputs
    follow: Callable[[Any], object]  # gives the argument for another such input


class Tape:
    """Launches, with the arguments that lay in some inputs linked to those."""

    def __init__(self, calls: list[Call], inputs: Inputs) -> None:
        self._calls = [(call, list[_Link]()) for call in calls]
        self._held: dict[int, Tensor] = {}  # all else that they use, by storage
        sources = defaultdict[int, list[tuple[int, Tensor]]](list)
        for index, x in enumerate(inputs):
            if x is not None:
                sources[_storage_of(x)].append((index, x))

        for call, links in self._calls:
            for place, argument, tensor in _tensors_among(call.arguments):
                # Triton asks the driver about a tensor's address, but takes a number on trust.
                by_address = call.takes_addresses and tensor is argument
                for index, x in sources[storage := _storage_of(tensor)]:
                    if (offset := _offset_in(x, tensor)) is not None:
                        follow = _address if by_address else partial(_view, argument)
                        links.append(_Link(place, index, partial(follow, offset)))
                        break
                else:
                    self._held[storage] = tensor
                    call.arguments[place] = tensor.data_ptr() if by_address else argument

    @property
    def extra_bytes(self) -> int:
        """The op alone would not have held the rest together with its largest buffer."""
        return sum(sorted(x.untyped_storage().nbytes() for x in self._held.values())[:-1])

    def replay(self, inputs: Inputs) -> None:
        for (function, arguments, _), links in self._calls:
            for place, source, follow in links:
                arguments[place] = follow(inputs[source])
            function(*arguments)


def run_taped(
    tapes: dict[Hashable, Tape | None] | None,
    settings: Hashable,
    inputs: Inputs,
    work: Callable[[], None],
) -> None:
    """Does `work`, or repeats on `inputs` what an earlier one did with equal `settings`.

    So those two must hold all that differs between the works that share `tapes`. And all that
    `work` computes from `inputs` must go through `launch` or `launch_torch`.
    """
    if tapes is None:
        return work()
    key = (settings, *(x if x is None else _form_of(x) for x in inputs))
    if key not in tapes:
        with recording() as calls:
            work()
        new = Tape(calls, inputs)
        tapes[key] = new if new.extra_bytes <= _MOST_EXTRA_BYTES else None
    elif tape := tapes[key]:
        tape.replay(inputs)
    else:
        work()


def _form_of(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.data_ptr() % 16  # kernels are compiled for an alignment


def _tensors_among(arguments: list[Any]) -> Iterator[tuple[int, Any, Tensor]]:
    """A descriptor of tiles has its tensor as `base`."""
    for place, argument in enumerate(arguments):
        if isinstance(tensor := getattr(argument, "base", argument), Tensor):
            yield place, argument, tensor


def _storage_of(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _start_of(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize


def _offset_in(x: Tensor, view: Tensor) -> int | None:
    """In bytes, if `view` begins inside `x`. Another input may lie between the rows of `x`."""
    offset = _start_of(view) - _start_of(x)
    row, column = divmod(offset, x.stride(0) * x.itemsize)
    return offset if 0 <= row < len(x) and column < x.nbytes // len(x) else None


def _address(offset: int, x: Tensor) -> int:
    return x.data_ptr() + offset


def _view(like: Any, offset: int, x: Tensor) -> object:
    if not isinstance(like, Tensor):
        descriptor = copy(like)
        descriptor.base = _view(like.base, offset, x)
        return descriptor
    start = (_start_of(x) + offset) // like.itemsize
    return like.new_empty(0).set_(x.untyped_storage(), start, like.shape, like.stride())
