"""The least time that a step can take, from the bytes it must read and the FLOPs it must do.

Weights are read once, experts as often as uniform routing would hit them, and launches are free.
Everything is counted for one rank, with 16-bit activations.
"""

import math
from dataclasses import dataclass, replace

from rorqual.config.attention import AttentionShape, CompressedShape, attention_shape
from rorqual.config.cache import CacheFormat
from rorqual.config.gpus import Gpu
from rorqual.config.layout import Layout, Rank
from rorqual.config.model import ModelConfig
from rorqual.config.tree_shape import PLAIN, TreeShape
from rorqual.config.v4 import CANDIDATE_BLOCK, STREAMS, V4Config

WIDE = 2  # bytes in a bf16 number
_MXFP4 = 17 / 32  # bytes for a weight, with its share of a scale


@dataclass(frozen=True)
class Work:
    bytes: float = 0
    wide_flops: float = 0
    fp8_flops: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.bytes + other.bytes,
            self.wide_flops + other.wide_flops,
            self.fp8_flops + other.fp8_flops,
        )

    def seconds(self, gpu: Gpu) -> float:
        return max(self.reading_seconds(gpu), self.computing_seconds(gpu))

    def reading_seconds(self, gpu: Gpu) -> float:
        return self.bytes / gpu.read_gb_s / 1e9

    def computing_seconds(self, gpu: Gpu) -> float:
        return (self.wide_flops / gpu.bf16_tflops + self.fp8_flops / gpu.fp8_tflops) / 1e12


@dataclass(frozen=True)
class Floors:
    model: ModelConfig
    layout: Layout = Layout()  # noqa: RUF009
    cache: CacheFormat = CacheFormat()  # noqa: RUF009

    def decode(self, batch: int, context: float, shape: TreeShape = PLAIN) -> Work:
        """One step of `batch` requests, its draft passes included."""
        model, rows = self.model, self._rows(batch)
        work = self._head(rows * shape.nodes)
        for layer in range(model.num_hidden_layers):
            work += self._layer(model.is_moe_layer(layer), batch, shape.nodes)
            work += self._cached_attention(layer, rows, shape.nodes, context)
            work += self._indexer(layer, rows, shape.nodes, context, rows * shape.nodes * context)
        mtp = model.num_hidden_layers
        for step in range(shape.steps):
            width = shape.topk if step else 1
            work += _matmul(2 * model.hidden_size**2, rows * width, fp8=False)
            work += self._layer(True, batch, width) + self._head(rows * width)
            work += self._cached_attention(mtp, rows, width, context)
            if not (step and model.index_share_for_mtp_iteration):
                work += self._indexer(mtp, rows, width, context, rows * width * context)
        return work

    def prefill(self, batch: int, length: int, cached: int = 0) -> Work:
        """`length` new tokens of each request, after `cached` others.

        A sparse layer reads the entries selected, or masks the others if that is less work.
        """
        model, rows, shape = self.model, self._rows(batch), self._attention
        context = cached + length
        before, after = (keys - shape.keys_seen(keys) for keys in (cached, context))
        pairs, unselected = (context**2 - cached**2) / 2, (after**2 - before**2) / 2
        products = min(pairs * shape.prefill_channels, (pairs - unselected) * shape.decode_channels)
        attention = Work(wide_flops=2 * rows * shape.heads * products)
        work = self._head(rows)
        for layer in range(model.num_hidden_layers):
            work += self._layer(model.is_moe_layer(layer), batch, length) + attention
            work += self._indexer(layer, rows, length, context, rows * pairs)
        return work

    def experts_hit(self, tokens: int) -> float:
        """How many of a layer's experts `tokens` tokens are expected to reach."""
        experts, chosen = self.model.n_routed_experts, self.model.num_experts_per_tok
        return experts * (1 - (1 - chosen / experts) ** tokens)

    @property
    def expert_bytes(self) -> float:
        """Of a whole routed expert."""
        model = self.model
        return _matmul(3 * model.hidden_size * model.moe_intermediate_size, 0, model.fp8).bytes

    @property
    def _rank(self) -> Rank:
        return self.layout.rank(0)

    @property
    def _attention(self) -> AttentionShape:
        return attention_shape(self.model, self._rank.heads.count)

    def _rows(self, batch: int) -> int:
        """The requests in the busiest attention group."""
        return -(-batch // self.layout.attention_groups)

    def _head(self, tokens: int) -> Work:
        size = self.model.vocab_size * self.model.hidden_size / self._rank.heads.count
        return _matmul(size, tokens, fp8=False)

    def _layer(self, is_moe: bool, batch: int, width: int) -> Work:
        """Every matmul with a weight, for `width` tokens of each request."""
        model, tokens = self.model, batch * width
        work = _matmul(self._attention.weights, self._rows(batch) * width, model.fp8)
        if self.layout.all_to_all:
            return work + self._spread_mlp(is_moe, tokens, self._rows(batch) * width)
        share = 3 * model.hidden_size / self.layout.ranks
        if not is_moe:
            return work + _matmul(share * model.intermediate_size, tokens, model.fp8)
        expert = share * model.moe_intermediate_size
        read = self.experts_hit(tokens) + model.n_shared_experts
        used = tokens * (model.num_experts_per_tok + model.n_shared_experts)
        router = _matmul(model.n_routed_experts * model.hidden_size, tokens, fp8=False)
        return work + router + _matmul(expert * read, used / read, model.fp8)

    def _spread_mlp(self, is_moe: bool, tokens: int, in_group: int) -> Work:
        """With all-to-all, only the routed experts see other attention groups' tokens."""
        model, heads = self.model, self._rank.heads.count
        if not is_moe:
            size = 3 * model.hidden_size * model.intermediate_size
            return _matmul(size / heads, in_group, model.fp8)
        expert, read = 3 * model.hidden_size * model.moe_intermediate_size, self.experts_hit(tokens)
        each = tokens * model.num_experts_per_tok / read
        work = _matmul(expert * max(read / self.layout.ranks, 1), each, model.fp8)
        work += _matmul(expert * model.n_shared_experts, in_group / heads, model.fp8)
        return work + _matmul(model.n_routed_experts * model.hidden_size, in_group / heads, False)

    def _cached_attention(self, layer: int, rows: int, width: int, context: float) -> Work:
        """At the least, all of a row's tokens select the same entries."""
        shape = self._attention
        slots, entry = rows * shape.keys_seen(context), shape.planes(self.cache, layer)[0]
        flops = 2 * slots * width * shape.heads * shape.decode_channels
        return Work(slots * entry.entry_bytes, flops)

    def _indexer(self, layer: int, rows: int, width: int, context: float, pairs: float) -> Work:
        """Its projections, and the scores of `pairs` of a token and a key. No rank shares them."""
        model, tokens = self.model, rows * width
        if not model.has_indexer(layer):
            return Work()
        heads, dim, hidden = model.index_n_heads, model.index_head_dim, model.hidden_size
        work = _matmul(dim * (heads * model.q_lora_rank + hidden), tokens, model.fp8)
        work += _matmul(heads * hidden, tokens, fp8=False)
        if context <= model.index_topk:
            return work
        key = sum(plane.entry_bytes for plane in self._attention.planes(self.cache, layer)[1:])
        return work + Work(rows * context * key, fp8_flops=2 * pairs * heads * dim)


class V4Floors(Floors):
    """Quantised weights count at FP8's rate, though the kernels widen those in blocks of 32."""

    def decode(self, batch: int, context: float, shape: TreeShape = PLAIN) -> Work:
        model, rows, hidden = self.model, self._rows(batch), self.model.hidden_size
        work = self._forward(batch, shape.nodes, context, context) + self._head(rows * shape.nodes)
        first = model.num_hidden_layers
        if shape.steps and model.draft_block:
            block, v4 = min(model.draft_block, shape.nodes), self._v4
            drafter = replace(self, model=model.with_draft_experts())
            for layer in range(first, first + model.draft_layers):
                work += drafter._whole_layer(layer, batch, block, context, context)
            taps = len(v4.dspark_target_layer_ids)
            work += _matmul(taps * hidden**2, rows * shape.nodes, model.fp8) + self._head(
                rows * block
            )
            markov = shape.steps * model.vocab_size * v4.dspark_markov_rank
            return work + _matmul(markov, rows / self._rank.heads.count, fp8=False)
        for _ in range(shape.steps):
            work += _matmul(2 * hidden**2, rows, model.fp8) + self._head(rows)
            work += self._whole_layer(first, batch, 1, context, context)
        return work

    def prefill(self, batch: int, length: int, cached: int = 0) -> Work:
        return self._forward(batch, length, cached, cached + length) + self._head(self._rows(batch))

    @property
    def expert_bytes(self) -> float:
        if self._v4.expert_dtype != "fp4":
            return super().expert_bytes
        return 3 * self.model.hidden_size * self.model.moe_intermediate_size * _MXFP4

    @property
    def _v4(self) -> V4Config:
        assert self.model.v4
        return self.model.v4

    def _forward(self, batch: int, width: int, start: float, stop: float) -> Work:
        """For `width` tokens of each request, whose contexts go from `start` to `stop`."""
        layers = range(self.model.num_hidden_layers)
        return sum((self._whole_layer(i, batch, width, start, stop) for i in layers), Work())

    def _whole_layer(self, layer: int, batch: int, width: int, start: float, stop: float) -> Work:
        model, v4, rows = self.model, self._v4, self._rows(batch)
        kind, hidden, tokens = v4.layer(layer), model.hidden_size, rows * width
        quantised = self._attention.weights
        plain = 2 * 2 * STREAMS * (STREAMS + 2) * STREAMS * hidden  # two mixers, in float32
        if kind.has_engram:
            quantised += (STREAMS + 1) * hidden * v4.engram_rows * v4.engram_head_dim
        if kind.compresses:
            channels = model.head_dim + kind.overlaps * model.index_head_dim
            plain += hidden * channels * (1 + kind.overlaps) * (2 if kind.ratio > 1 else 1)
        if kind.selects:
            quantised += model.index_n_heads * model.index_head_dim * model.q_lora_rank
            plain += model.index_n_heads * hidden
        work = _matmul(quantised, tokens, model.fp8) + _matmul(plain, tokens, fp8=False)
        return (
            work
            + self._experts(batch * width, tokens)
            + self._entries(layer, rows, width, start, stop)
        )

    def _experts(self, tokens: int, in_group: int) -> Work:
        model, ranks, read = self.model, self.layout.ranks, self.experts_hit(tokens)
        whole = 3 * model.hidden_size * model.moe_intermediate_size
        expert = whole / ranks
        routed = _matmul(expert * read, tokens * model.num_experts_per_tok / read, model.fp8)
        if self._v4.expert_dtype == "fp4":
            routed = replace(routed, bytes=expert * read * _MXFP4)
        routing = float(tokens)
        if self.layout.all_to_all:  # only the routed experts see other attention groups' tokens
            tokens, ranks = in_group, self._rank.heads.count
            routing = tokens / ranks
        router = _matmul(model.n_routed_experts * model.hidden_size, routing, fp8=False)
        return routed + router + _matmul(whole / ranks, tokens, model.fp8)

    def _entries(self, layer: int, rows: int, width: int, start: float, stop: float) -> Work:
        """Attention's and the indexer's. At the least, all of a row's tokens read the same."""
        model, v4, shape = self.model, self._v4, self._attention
        kind, dim, index_dim = v4.layer(layer), model.head_dim, model.index_head_dim
        assert isinstance(shape, CompressedShape)

        def read(ratio: int, most: float, entry_bytes: int) -> tuple[float, float]:
            """The bytes, and the pairs of a token and an entry."""
            pairs = rows * width * _mean_below(most, start / ratio, stop / ratio)
            return rows * min(stop / ratio, most) * entry_bytes, pairs

        views = [read(1, v4.sliding_window, shape.window_rounding.entry_bytes(dim))]
        if kind.ratio:
            most = model.index_topk if kind.is_sparse else stop
            views.append(read(kind.ratio, most, shape.compressed_rounding.entry_bytes(dim)))
        size, pairs = map(math.fsum, zip(*views))
        work = Work(size, 2 * pairs * shape.heads * shape.decode_channels)
        if not kind.selects or stop / kind.ratio <= model.index_topk:
            return work
        most = v4.candidate_topk_blocks * CANDIDATE_BLOCK if kind.candidates == "uses" else stop
        size, pairs = read(kind.ratio, most, shape.INDEX_ROUNDING.entry_bytes(index_dim))
        return work + Work(size, fp8_flops=2 * pairs * model.index_n_heads * index_dim)


def floors_for(model: ModelConfig, layout: Layout, cache: CacheFormat) -> Floors:
    return (V4Floors if model.v4 else Floors)(model, layout, cache)


def _mean_below(most: float, start: float, stop: float) -> float:
    """The mean of min(x, most), as x goes from `start` to `stop`."""
    if start >= most or stop <= most:
        return min((start + stop) / 2, most)
    return most - (most - start) ** 2 / 2 / (stop - start)


def _matmul(weights: float, tokens: float, fp8: bool) -> Work:
    flops = 2 * weights * tokens
    return Work(weights, fp8_flops=flops) if fp8 else Work(weights * WIDE, wide_flops=flops)
