"""A layer's MLP or experts, with the collectives that bring it tokens and take its results back."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.config.layout import AllToAll
from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.layers.moe import load_moe
from rorqual.models.loading.sources import Source
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.parcels.types import Redundant, SpreadMoe, home_addresses
from rorqual.ops.weights import Mlp, Moe
from rorqual.parallel.all_to_all import run_spread
from rorqual.parallel.comm import Sum
from rorqual.parallel.placement import WAYS


class Gathered:
    """Every rank gets every token and applies its share of the weights; the results are summed."""

    def __init__(self, builder: LayerBuilder, weights: Mlp | Moe) -> None:
        self.ops, self.comm, self.weights = builder.ops, builder.comm, weights
        self._gathers = self.comm.across.part.count > 1
        first = weights if isinstance(weights, Moe) else weights.gate_up
        self.feeds = None if self._gathers else first  # what the norm before may work ahead for

    def __call__(self, x: Activation, batch: ForwardBatch) -> Tensor:
        return self.comm.heads.all_reduce(self._own_term(x, batch))

    def for_norm(self, x: Activation, batch: ForwardBatch) -> Sum:
        return self.comm.heads.all_reduce_for_norm(self._own_term(x, batch))

    def _own_term(self, x: Activation, batch: ForwardBatch) -> Tensor:
        ops, comm, weights = self.ops, self.comm, self.weights
        counts = batch.group_tokens if self._gathers else (len(x.values),)
        if self._gathers:
            x = Activation(comm.gather_tokens(x.values, counts))
        y = ops.moe(x, weights, batch.live) if isinstance(weights, Moe) else ops.mlp(x, weights)
        return comm.scatter_tokens(y, counts)


class Dispatched:
    """The ranks of an attention group divide its tokens, and each sends its own to the experts."""

    feeds = None

    def __init__(self, builder: LayerBuilder, weights: Moe, exchange: AllToAll) -> None:
        self.ops, self.comm, self.weights = builder.ops, builder.comm, weights
        part, device = self.comm.rank.experts, builder.source.device
        addresses = torch.tensor(home_addresses(weights, part), dtype=torch.int32, device=device)
        self.spread = SpreadMoe(weights, part, addresses[:, None], exchange.by_pick)
        if exchange.redundant:
            self.spread = with_redundant_slots(self.spread, builder.source, exchange.redundant)
            builder.balanced.append(self.spread)
        self._padded_tokens = exchange.padded_tokens

    def __call__(
        self, x: Activation, batch: ForwardBatch, token_ids: Tensor | None = None
    ) -> Tensor:
        comm, rank, counts = self.comm, self.comm.rank, batch.group_tokens
        shares = [-(-count // rank.heads.count) for count in counts]
        share = shares[rank.group.index]
        ours = slice(rank.heads.index * share, (rank.heads.index + 1) * share)
        live = batch.live.split_with_sizes(counts)[rank.group.index][ours]
        y = run_spread(
            self.ops,
            comm.world,
            self.spread,
            x.values[ours] if len(live) == share else _filled(x.values[ours], share),
            _filled(live, share),  # always a copy, so that its alignment is always the same
            [share for share in shares for _ in range(rank.heads.count)],
            padded=self._pads(counts),
            token_ids=None if token_ids is None else _filled(token_ids[ours], share),
        )
        return comm.heads.all_gather(y)[: len(x.values)]

    def for_norm(self, x: Activation, batch: ForwardBatch) -> Sum:
        return self(x, batch)

    def _pads(self, counts: Sequence[int]) -> bool:
        """A rank that runs by itself has nobody to learn sizes from."""
        return max(counts) <= self._padded_tokens or not self.comm.world.is_connected


def feed_forward(builder: LayerBuilder, name: str, *, moe: bool) -> Gathered | Dispatched:
    """The result takes an attention group's tokens, and gives the whole sum for each."""
    exchange = builder.comm.rank.all_to_all
    if not exchange:
        return Gathered(builder, load_moe(builder, name) if moe else builder.mlp(name))
    if moe:
        return Dispatched(builder, load_moe(builder, name), exchange)
    # Or the few dense layers would send more than all the others.
    builder = replace(builder, comm=builder.comm.within_group())
    return Gathered(builder, builder.mlp(name))


def with_redundant_slots(layer: SpreadMoe, source: Source, count: int) -> SpreadMoe:
    experts = layer.local.experts.map(lambda stack: source.slots_like(stack, count))
    load = layer.addresses.new_zeros(len(layer.local.router.weight), dtype=torch.int64)
    addresses = layer.addresses.repeat(1, WAYS)
    return replace(layer, addresses=addresses, redundant=Redundant(experts, load))


def _filled(x: Tensor, rows: int) -> Tensor:
    """A copy, with zeros after it."""
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, rows - len(x)))
