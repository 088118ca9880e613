"""The collectives that a step uses, in the model's terms."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.config.layout import Rank, Shard
from rorqual.ops.batch import Activation
from rorqual.ops.norm import mailboxes
from rorqual.ops.weights import Linear, Norm

AddNorm = Callable[[Tensor, Tensor, Norm, Linear | None], tuple[Activation, Tensor]]


class Unsummed(NamedTuple):
    """This rank's term of a sum that `add_norm` will make. It must be called exactly once."""

    ours: Tensor
    add_norm: AddNorm


Sum = Tensor | Unsummed


class Communicator:
    """Ranks that take part in the same collectives. A method may overwrite its input.

    This base talks to nobody. It serves a lone rank, and lets one rank of many run by itself: its
    results then have the right shapes and take the real ones' memory, but hold only its own data.
    """

    is_connected = False
    fused_norm: AddNorm | None = None

    def __init__(self, part: Shard) -> None:
        self.part = part

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_reduce_for_norm(self, x: Tensor) -> Sum:
        """Leaves the sum to the norm that follows, if one kernel can do both."""
        if self.fused_norm and mailboxes.fits(len(x), x.shape[1] * x.element_size()):
            return Unsummed(x, self.fused_norm)
        return self.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """The ranks' tensors, joined along the first axis."""
        return x if self.part.count == 1 else torch.cat([x] * self.part.count)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's equal share of the sum, along the first axis."""
        return x if self.part.count == 1 else x.chunk(self.part.count)[self.part.index].clone()

    def all_gather_uneven(self, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
        """Like `all_gather`, where the ranks have `sizes` rows."""
        return x[torch.arange(sum(sizes), device=x.device) % len(x)]

    def reduce_scatter_uneven(self, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
        """Like `reduce_scatter`, where the ranks get `sizes` rows."""
        return x.split_with_sizes(sizes)[self.part.index].clone()

    def all_to_all(self, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
        """Cuts `x` into shares of `sizes` rows, and joins the ranks' shares for this one."""
        return torch.cat([x.split_with_sizes(sizes)[self.part.index]] * self.part.count)

    def all_to_all_uneven(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Like `all_to_all`, where each pair of ranks has a size of its own."""
        return x[torch.arange(sum(received), device=x.device) % len(x)]

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's tensor."""
        return x

    def least(self, value: int) -> int:
        """The smallest of the ranks' values. It waits for them, so it is for start-up only."""
        return value

    def settle(self) -> None:
        """Waits until a graph can be captured without disturbing earlier collectives."""


def _alone() -> Communicator:
    return Communicator(Shard())


@dataclass(frozen=True)
class Comm:
    rank: Rank = field(default_factory=Rank)
    world: Communicator = field(default_factory=_alone)
    heads: Communicator = field(default_factory=_alone)  # this rank's attention group
    across: Communicator = field(default_factory=_alone)  # the ranks that hold the same heads

    @classmethod
    def unconnected(cls, rank: Rank) -> "Comm":
        return cls(
            rank, Communicator(rank.world), Communicator(rank.heads), Communicator(rank.group)
        )

    def within_group(self) -> "Comm":
        """As if this rank's attention group were all the ranks."""
        return Comm(Rank(world=self.rank.heads, heads=self.rank.heads), self.heads, self.heads)

    def settle(self) -> None:
        """Call this before capturing a graph."""
        for group in (self.world, self.heads, self.across):
            group.settle()

    def gather_tokens(self, x: Tensor, group_tokens: tuple[int, ...]) -> Tensor:
        """Every attention group's tokens, group by group."""
        if len(set(group_tokens)) == 1:
            return self.across.all_gather(x)
        return self.across.all_gather_uneven(x, group_tokens)

    def sum_tokens(self, x: Tensor, group_tokens: tuple[int, ...]) -> Tensor:
        """Sums over all the ranks, and keeps this attention group's tokens."""
        return self.heads.all_reduce(self.scatter_tokens(x, group_tokens))

    def scatter_tokens(self, x: Tensor, group_tokens: tuple[int, ...]) -> Tensor:
        """As `sum_tokens`, but for the sum within the attention group."""
        if len(set(group_tokens)) == 1:
            return self.across.reduce_scatter(x)
        return self.across.reduce_scatter_uneven(x, group_tokens)

    def gather_columns(self, x: Tensor, shares: tuple[int, ...] | None = None) -> Tensor:
        """Joins the attention group's equal slices of the last axis: of every row, or with
        `shares`, only of this rank's share of the rows."""
        ranks = self.heads.part.count
        if ranks == 1:
            return x
        slices = self.heads.all_to_all(x, shares) if shares else self.heads.all_gather(x)
        return slices.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)
