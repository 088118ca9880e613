"""Trials of compressed attention's ops, for each kind of layer that a model has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rorqual.config.attention import CompressedShape
from rorqual.config.v4 import CANDIDATE_BLOCK, KEPT_STATES, LayerKind
from rorqual.ops.batch import Places
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.checks.trial import FP8_ROUNDING, ROUNDING, Trial, call_trial
from rorqual.ops.compressed import formats
from rorqual.ops.compressed.types import (
    Chosen,
    Compressor,
    Encoding,
    Entries,
    Indexer,
    WindowAttention,
)
from rorqual.ops.interface import Ops

_NEAR_TIES = 0.1  # as in `sparse/checks.py`


def compressed_trials(inputs: Inputs) -> Iterator[Trial]:
    model, v4 = inputs.model, CompressedShape(inputs.model, 1).v4
    far = min(v4.candidate_topk_blocks * CANDIDATE_BLOCK, 2**14) + 9 * model.index_topk
    kinds = dict.fromkeys(
        v4.layer(index)._replace(routes_by_token=False, has_engram=False)
        for index in range(model.num_hidden_layers)
    )
    for step in (
        Step(inputs, [0, None, 254, far], nodes=3),
        Step(inputs, [5], chunks=[(far + 3, 7), (0, 3), (120, 24)]),
    ):
        for kind in kinds:
            yield from step.trials(kind)
    if block := model.draft_block:
        yield Step(inputs, [2, 300], nodes=block).attention_trial(LayerKind(), block)


class Step:
    """A batch whose two page spaces have their pages in opposite orders."""

    def __init__(
        self,
        inputs: Inputs,
        contexts: Sequence[int | None],
        nodes: int = 1,
        chunks: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.inputs, self.shape = inputs, CompressedShape(inputs.model, inputs.rank.heads.count)
        size = max(self.shape.v4.page_unit, 64)
        batch, cache = inputs.batch(contexts, nodes, chunks, size, chains=True)
        table, self.slots, self.tokens = batch.page_table, len(cache), len(batch.positions)
        windows = torch.where(table > 0, self.slots // size - table, 0)
        self.places: Places = replace(batch, window_tables=(windows,)).places
        self.rope = inputs.rope(table.shape[1] * size, inputs.model.qk_rope_head_dim)

    def trials(self, kind: LayerKind) -> Iterator[Trial]:
        if kind.compresses or not kind.ratio:
            yield self.write_trial(self._encoding(compressed=kind.compresses), kind.ratio or 1)
        if kind.compresses and kind.ratio > 1:
            yield self.compress_trial(kind)
        if kind.compresses and kind.is_sparse:
            yield self.write_trial(self._index_encoding(), kind.ratio)
        if kind.selects:
            yield self.choose_trial(kind)
        if kind.compresses or not kind.ratio:
            yield self.attention_trial(kind)

    def write_trial(self, encoding: Encoding, ratio: int) -> Trial:
        entries, x = self._entries(encoding, ratio), self._columns(encoding.channels)

        def run(ops: Ops) -> Sequence[Tensor]:
            plane, slots = entries.plane.clone(), self.places.slots
            ops.write_entries(x, entries._replace(plane=plane), self.places.positions, slots)
            values = formats.unpack(plane, encoding.rounding, encoding.channels)
            return [values, values[slots // ratio]]

        # A value near a tie may round the other way, and one step of FP4 is large.
        is_rounded = entries.plane.dtype == torch.uint8
        return Trial("write_entries", run, FP8_ROUNDING if is_rounded else ROUNDING[x.dtype])

    def compress_trial(self, kind: LayerKind) -> Trial:
        inputs, v4 = self.inputs, self.shape.v4
        width, wide = (1 + kind.overlaps) * inputs.model.head_dim, torch.float32
        offsets = None if v4.is_v41 else inputs.normal(kind.ratio, width, dtype=wide)
        compressor = Compressor(kind.ratio, kind.overlaps, offsets, v4.page_unit)
        states = inputs.normal(self.slots // v4.page_unit * KEPT_STATES, 2 * width, dtype=wide)
        x = self._columns(2 * width, wide)

        def run(ops: Ops) -> Sequence[Tensor]:
            pooled = ops.compress(x, compressor, kept := states.clone(), self.places)
            return [pooled, kept - states]

        return Trial("compress", run, ROUNDING[wide])

    def choose_arguments(self, kind: LayerKind) -> tuple[Any, ...]:
        model, encoding = self.inputs.model, self._index_encoding()
        heads, most = model.index_n_heads, self.shape.v4.candidate_topk_blocks
        blocks = most if kind.candidates == "makes" else 0
        indexer = Indexer(replace(encoding, norm=None), heads, model.index_topk, blocks)
        keys, q = self._entries(encoding, kind.ratio), self._columns(heads * encoding.channels)
        weights, among = self._columns(heads, torch.float32), None
        if kind.candidates == "uses":
            among = self._some_of(
                (self.places.positions // kind.ratio) // CANDIDATE_BLOCK + 1, most
            )
        return q, weights, indexer, keys, self.places, among

    def choose_trial(self, kind: LayerKind) -> Trial:
        inputs, arguments = self.inputs, self.choose_arguments(kind)

        def run(ops: Ops) -> Sequence[Tensor]:
            results = []
            for indexes, counts in filter(None, ops.choose_entries(*arguments)):
                is_listed = torch.arange(indexes.shape[1], device=inputs.device) < counts[:, None]
                indexes = torch.where(is_listed, indexes + 1, 0)
                if inputs.dtype != torch.float32:  # rounding may tip a near tie
                    members = self.rope.new_zeros(self.tokens, len(self.rope) + 1)
                    indexes = members.scatter_(1, indexes.long(), 1)
                results += [indexes, counts]
            return results

        return Trial("choose_entries", run, 0 if inputs.dtype == torch.float32 else _NEAR_TIES)

    def attention_arguments(self, kind: LayerKind, block: int = 0) -> tuple[Any, ...]:
        inputs, model, v4 = self.inputs, self.inputs.model, self.shape.v4
        window = self._entries(self._encoding(compressed=False), 1)
        sinks = 3 + inputs.normal(inputs.heads, dtype=torch.float32)
        eps = None if v4.is_v41 else model.rms_norm_eps
        layer = WindowAttention(window.encoding, v4.sliding_window, sinks, eps, block)
        q, compressed, chosen = 2 * self._columns(inputs.heads * model.head_dim), None, None
        if kind.ratio:
            compressed = self._entries(self._encoding(compressed=True), kind.ratio)
        if kind.is_sparse:
            chosen = self._some_of((self.places.positions + 1) // kind.ratio, model.index_topk)
        return q, layer, window.plane, self.places, compressed, chosen

    def attention_trial(self, kind: LayerKind, block: int = 0) -> Trial:
        tolerance = 2 * ROUNDING[self.inputs.dtype]
        return call_trial("window_attention", tolerance, *self.attention_arguments(kind, block))

    def _some_of(self, available: Tensor, most: int) -> Chosen:
        """Evenly spread, and ending with the last."""
        counts = available.clamp(max=most)
        nth = torch.arange(1, most + 1, device=available.device)
        return Chosen((nth * available[:, None] // counts[:, None].clamp(min=1) - 1).int(), counts)

    def _columns(self, count: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.inputs.normal(self.tokens, 16 + count, dtype=dtype)[:, 16:]

    def _encoding(self, *, compressed: bool) -> Encoding:
        dim, shape = self.inputs.model.head_dim, self.shape
        rounding = shape.compressed_rounding if compressed else shape.window_rounding
        return Encoding(dim, self.inputs.norm(dim), self.rope, rounding)

    def _index_encoding(self) -> Encoding:
        dim, rounding = self.inputs.model.index_head_dim, self.shape.INDEX_ROUNDING
        return Encoding(dim, self.inputs.norm(dim), self.rope, rounding, not self.shape.v4.is_v41)

    def _entries(self, encoding: Encoding, ratio: int) -> Entries:
        plane = self.inputs.cache_format.trained("", encoding.channels, encoding.rounding)
        values = self.inputs.normal(self.slots // ratio, encoding.channels, dtype=torch.float32)
        stored = formats.pack(values, encoding.rounding, getattr(torch, plane.dtype))
        return Entries(stored, encoding, ratio)
