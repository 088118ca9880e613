"""The twins, one token at a time, so that no token's result depends on another's.

On a CPU the order of a sum follows the shapes that BLAS is given, and even an exponential can
differ between a vector's lanes and its tail. So each op here sees the same shapes for a token
whatever step it is in. A prefill then costs as much as decoding its tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat

import torch
from torch import Tensor

from rorqual.ops.attention.twin import slots_of
from rorqual.ops.batch import Activation, ForwardBatch, Places, Trees
from rorqual.ops.compressed.twin import joined
from rorqual.ops.compressed.types import Chosen, Compressor, Entries, WindowAttention
from rorqual.ops.compressed.types import Indexer as EntryIndexer
from rorqual.ops.interface import Ops
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.parcels.types import SpreadMoe
from rorqual.ops.sparse.types import Indexer, Selection
from rorqual.ops.streams.twin import Mixer
from rorqual.ops.weights import GroupedAttention, LatentAttention, Linear, Mlp, Moe, Norm


class InvariantOps(Ops):
    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | Moe | None = None
    ) -> tuple[Activation, Tensor]:
        total = x if residual is None else x + residual
        return Activation(_by_token(lambda x: Ops.add_norm(x, None, norm)[0].values, total)), total

    def norm_linear(
        self, x: Tensor, residual: Tensor | None, norm: Norm, layer: Linear
    ) -> tuple[Tensor, Tensor]:
        normed, total = self.add_norm(x, residual, norm)
        return self.linear(normed, layer), total

    def linear(self, x: Activation, layer: Linear) -> Tensor:
        return _by_token(lambda x: Ops.linear(Activation(x), layer), x.values)

    def mlp(self, x: Activation, weights: Mlp) -> Tensor:
        return _by_token(lambda x: Ops.mlp(Activation(x), weights), x.values)

    def logits(self, x: Tensor, head: Tensor) -> Tensor:
        return _by_token(lambda x: Ops.logits(x, head), x)

    def moe(
        self, x: Activation, layer: Moe, live: Tensor, token_ids: Tensor | None = None
    ) -> Tensor:
        def one(x: Tensor, live: Tensor, token_id: Tensor | None) -> Tensor:
            return Ops.moe(Activation(x), layer, live, token_id)

        return _by_token(one, x.values, live, token_ids)

    def pick_experts(
        self, x: Tensor, layer: Moe, live: Tensor, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        tokens = zip(_rows(x), _rows(live), _or_none(token_ids))
        each = [Ops.pick_experts(x, layer, live, token_id) for x, live, token_id in tokens]
        return torch.cat([experts for experts, _ in each]), torch.cat([w for _, w in each])

    def run_parcels(self, parcels: Tensor, layer: SpreadMoe, most: int) -> Tensor:
        return _by_token(lambda parcel: Ops.run_parcels(parcel, layer, 1), parcels)

    def latent_attention(
        self,
        q: Tensor,
        kv: Tensor,
        layer: LatentAttention,
        cache: Tensor,
        batch: ForwardBatch,
        feeds: Linear,
    ) -> Activation:
        steps = zip(_rows(q), _rows(kv), _lone_tokens(batch))
        return _joined([Ops.latent_attention(q, kv, layer, cache, b, feeds) for q, kv, b in steps])

    def grouped_attention(
        self,
        qkv: Tensor,
        layer: GroupedAttention,
        cache: Tensor,
        batch: ForwardBatch,
        feeds: Linear,
    ) -> Activation:
        steps = zip(_rows(qkv), _lone_tokens(batch))
        return _joined([Ops.grouped_attention(x, layer, cache, b, feeds) for x, b in steps])

    def select(
        self,
        q: Tensor,
        key: Tensor,
        head_weights: Tensor,
        indexer: Indexer,
        cache: LayerCache,
        batch: ForwardBatch,
    ) -> Selection:
        steps = zip(_rows(q), _rows(key), _rows(head_weights), _lone_tokens(batch))
        each = [Ops.select(q, key, weights, indexer, cache, b) for q, key, weights, b in steps]
        context = torch.cat([one.trees.context for one in each])
        masks = torch.cat([one.trees.masks for one in each])
        trees = Trees(torch.arange(len(each), dtype=torch.int32), context, masks, window=1)
        return Selection(torch.cat([one.slots for one in each]), trees)

    def sparse_attention(
        self,
        q: Tensor,
        kv: Tensor,
        layer: LatentAttention,
        cache: Tensor,
        batch: ForwardBatch,
        selection: Selection,
        feeds: Linear,
    ) -> Activation:
        view = replace(batch, page_table=selection.slots, page_size=1)
        view = replace(view, trees=selection.trees, chunks=None)
        return self.latent_attention(q, kv, layer, cache, view, feeds)

    def write_entries(self, x: Tensor, entries: Entries, positions: Tensor, slots: Tensor) -> None:
        for row, position, slot in zip(*map(_rows, (x, positions, slots))):
            Ops.write_entries(row, entries, position, slot)

    def compress(self, x: Tensor, compressor: Compressor, states: Tensor, places: Places) -> Tensor:
        steps = zip(_rows(x), _lone_places(places))
        return torch.cat([Ops.compress(row, compressor, states, place) for row, place in steps])

    def choose_entries(
        self,
        q: Tensor,
        head_weights: Tensor,
        indexer: EntryIndexer,
        keys: Entries,
        places: Places,
        candidates: Chosen | None,
    ) -> tuple[Chosen, Chosen | None]:
        steps = zip(_rows(q), _rows(head_weights), _lone_places(places), _each_of(candidates))
        each = [
            Ops.choose_entries(q, w, indexer, keys, place, among) for q, w, place, among in steps
        ]
        blocks = [blocks for _, blocks in each if blocks]
        return joined([best for best, _ in each]), joined(blocks) if blocks else None

    def window_attention(
        self,
        q: Tensor,
        layer: WindowAttention,
        window: Tensor,
        places: Places,
        compressed: Entries | None,
        chosen: Chosen | None,
    ) -> Tensor:
        outputs = [
            Ops.window_attention(q, layer, window, places.of(slice(i, i + 1)), compressed, own)
            for i, (q, own) in enumerate(zip(_rows(q), _each_of(chosen)))
        ]
        return torch.cat(outputs)

    def read_streams(
        self, streams: Tensor, mixer: Mixer | None, given: Tensor | None, norm: Norm
    ) -> tuple[Tensor, Tensor | None]:
        each = [
            Ops.read_streams(x, mixer, g, norm) for x, g in zip(_rows(streams), _or_none(given))
        ]
        mixes = [mix for _, mix in each if mix is not None]
        return torch.cat([x for x, _ in each]), torch.cat(mixes) if mixes else None

    def write_streams(self, output: Tensor, streams: Tensor, mix: Tensor) -> Tensor:
        return _by_token(Ops.write_streams, output, streams, mix)

    def engram_update(
        self, streams: Tensor, keys_value: Tensor, gains: tuple[Tensor, Tensor], eps: float
    ) -> Tensor:
        return _by_token(lambda x, kv: Ops.engram_update(x, kv, gains, eps), streams, keys_value)


def _by_token(op: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    return torch.cat([op(*rows) for rows in zip(*map(_or_none, inputs))])


def _lone_places(places: Places) -> Iterator[Places]:
    """Each token as a run of its own."""
    alone = torch.zeros_like(places.earlier)
    places = places._replace(earlier=alone, later=alone)
    return (places.of(slice(token, token + 1)) for token in range(len(alone)))


def _each_of(chosen: Chosen | None) -> Iterator[Chosen | None]:
    return map(Chosen, *map(_rows, chosen)) if chosen else repeat(None)


def _or_none(x: Tensor | None) -> Iterator[Tensor | None]:
    return repeat(None) if x is None else _rows(x)


def _lone_tokens(batch: ForwardBatch) -> Iterator[ForwardBatch]:
    """Each token as a step of its own, whose one row holds just what the token sees, in order."""
    itself, row = torch.ones(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int32)
    for token, (owner, indexes) in enumerate(_seen(batch)):
        slots = slots_of(batch.page_table, batch.page_size, indexes.new_tensor(owner), indexes)
        yield replace(
            batch,
            positions=batch.positions[token : token + 1],
            slots=batch.slots[token : token + 1],
            page_table=slots[None],
            page_size=1,
            trees=Trees(row, row + len(slots) - 1, itself, window=1),
            chunks=None,
        )


def _seen(batch: ForwardBatch) -> Iterator[tuple[int, Tensor]]:
    """For each token: its row, and the indexes that it sees there."""
    if trees := batch.trees:
        fields = (trees.rows.tolist(), trees.context.tolist(), trees.masks.tolist())
        for row, context, masks in zip(*fields):
            for mask in masks:
                path = [context + bit for bit in range(trees.window) if mask >> bit & 1]
                yield row, torch.cat([torch.arange(context), torch.tensor(path)])
    for row, start, length in batch.chunks.spans if batch.chunks else ():
        yield from ((row, torch.arange(start + done + 1)) for done in range(length))


def _rows(x: Tensor) -> Iterator[Tensor]:
    """Copies, since BLAS also minds how its operands are aligned."""
    return (row.clone() for row in x.split(1))


def _joined(parts: list[Activation]) -> Activation:
    return Activation(torch.cat([part.values for part in parts]))
