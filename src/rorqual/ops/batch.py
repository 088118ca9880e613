"""A step's tokens as the ops take them. Integers are int32 unless a comment says otherwise."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

NO_SLOT = -1  # a token that writes nothing to the cache
NO_PLACE = -1  # a token that is in no bundle


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Copies to the device without waiting for it."""
    host = torch.from_numpy(np.array(values, dtype=dtype, order="C"))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def upload_together(vectors: Sequence[ArrayLike], device: torch.device) -> list[Tensor]:
    """As int32, in one copy. Each is aligned as if it were alone, as kernels expect."""
    arrays = [np.asarray(vector) for vector in vectors]
    starts = [0, *accumulate(len(array) + -len(array) % 4 for array in arrays)]
    joined = np.zeros(starts[-1], np.int32)
    for array, start in zip(arrays, starts):
        joined[start : start + len(array)] = array
    uploaded = upload(joined, device)
    return [uploaded[start : start + len(array)] for array, start in zip(arrays, starts)]


class Activation(NamedTuple):
    """The input of a Linear. A kernel that knows it feeds FP8 may quantise it on the way out."""

    values: Tensor
    quantised: Tensor | None = None
    scale: Tensor | None = None
    logits: Tensor | None = None  # float32, of the router that it feeds, if the norm made them too


Attention = Callable[..., Activation]  # of a ForwardBatch, and then tensors that are [tokens, ...]


@dataclass(frozen=True)
class Trees:
    """Rows with a few query tokens each, the same number for all. Only the device knows lengths.

    A token sees its row's first `context` slots, and slot `context + j` if its mask has bit j.
    """

    rows: Tensor  # [trees]; padding has NULL_ROW and no context
    context: Tensor  # [trees]
    masks: Tensor  # int64 [trees, tokens]; never 0, unless there is no window
    window: int  # no mask has a bit at or past this
    # Set only where chunks are cut into trees, since a chunk's last tree may lack some nodes:
    firsts: Tensor | None = None  # [trees]: each one's first token
    places: Tensor | None = None  # [tokens]: each one's tree times the width, plus its node
    bundles: "Bundles | None" = None  # an op may ignore this, and read every context whole


class Bundles(NamedTuple):
    """The same keys in two parts, so that trees which share a prefix read it together."""

    prefixes: Trees  # one for each bundle, with all its trees' tokens as nodes, and no window
    rests: Trees  # each tree past its prefix; `rows` index the page table as if it were one column
    balance: Tensor  # float32 [2]: the rests' keys over the prefixes', and the bundles in use


class Span(NamedTuple):
    row: int
    start: int  # how many of the row's tokens are cached already
    length: int


@dataclass(frozen=True)
class Chunks:
    """Runs of prefill tokens, each causal over its row. The host knows their lengths."""

    spans: tuple[Span, ...]
    device: torch.device

    @cached_property
    def offsets(self) -> list[int]:
        """Where each chunk starts among the chunks' tokens, and where the last ends."""
        return [0, *accumulate(span.length for span in self.spans)]


class Places(NamedTuple):
    """Where each token stands. A run is a chunk or a chain: adjacent tokens of one row."""

    rows: Tensor
    positions: Tensor
    earlier: Tensor  # the tokens before it in its run
    later: Tensor  # those after it in its chunk; 0 in a chain, which may end at any node
    slots: Tensor
    window_slots: Tensor
    page_table: Tensor
    window_table: Tensor
    page_size: int
    tree_tokens: int  # they come first
    chunks_end: int  # every chunk's positions are below this

    def of(self, tokens: slice) -> "Places":
        """For the twins: the two numbers above still describe the whole step."""
        return Places._make((*(column[tokens] for column in self[:6]), *self[6:]))


@dataclass(frozen=True)
class ForwardBatch:
    """The trees' tokens, and then the chunks'."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where each token's cache entry goes
    page_table: Tensor  # [rows, pages]; a row's i-th slot is table[i // size] * size + i % size
    page_size: int
    trees: Trees | None
    chunks: Chunks | None
    group_tokens: tuple[int, ...]  # of each attention group, padding included
    live: Tensor  # bool [sum(group_tokens)]; False for padding
    graph_break: Callable[[Attention, tuple[Tensor, ...]], Activation] | None = None
    # What one layer's attention leaves for the next one's, or one draft pass for the next.
    carry: dict[str, Any] = field(default_factory=dict)
    window_tables: tuple[Tensor, ...] = ()  # like `page_table`, for each windowed space
    # Where a graph will read the next attention call's result. The op may take it, to write there.
    room: list[Activation] = field(default_factory=list)
    # Between graphs, where an op may keep its launches for the next layers: see `runtime/tape.py`.
    tapes: dict[Hashable, Any] | None = None

    def attend(self, attention: Attention, *by_token: Tensor) -> Activation:
        """Runs the part of a layer that depends on which requests the tokens belong to.

        A step with chunks is captured as graphs that end before this call and begin after it, and
        these serve any requests. So in a forward pass only `attention` may read the fields above
        `group_tokens`, and only from the batch that it is given. It is called again at each replay,
        so every activation that it reads must be among `by_token`.
        """
        if self.graph_break:
            return self.graph_break(attention, by_token)
        return attention(self, *by_token)

    @cached_property
    def places(self) -> Places:
        """For a model with one windowed space, whose trees are chains."""
        parts = []
        if trees := self.trees:
            nodes = trees.masks.shape[1]
            earlier = torch.arange(nodes, dtype=torch.int32, device=trees.rows.device)
            each = (trees.rows[:, None], earlier, earlier.new_zeros(()))
            parts.append(torch.stack(torch.broadcast_tensors(*each)).flatten(1))
        if chunks := self.chunks:
            rows, _, lengths = np.transpose(chunks.spans)
            starts, ends = (np.repeat(edges, lengths) for edges in zip(*pairwise(chunks.offsets)))
            index = np.arange(len(starts))
            columns = (np.repeat(rows, lengths), index - starts, ends - index - 1)
            parts.append(upload(columns, chunks.device))
        # The copies are aligned, as kernels were compiled to expect.
        rows, earlier, later = (torch.cat(column) for column in zip(*parts))
        [table], size = self.window_tables, self.page_size
        near = table[rows, self.positions // size] * size + self.positions % size
        near = near.masked_fill(self.slots == NO_SLOT, NO_SLOT)
        by_token = (rows, self.positions.clone(), earlier, later, self.slots.clone(), near)
        end = max(start + length for _, start, length in chunks.spans) if chunks else 0
        return Places(*by_token, self.page_table, table, size, self.tree_tokens, end)

    @property
    def tree_tokens(self) -> int:
        return self.trees.masks.numel() if self.trees else 0
