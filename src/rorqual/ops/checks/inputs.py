"""Random weights and steps at the shapes that one rank of a model has."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.config.attention import attention_shape
from rorqual.config.cache import CacheFormat
from rorqual.config.layout import Rank
from rorqual.config.model import ModelConfig
from rorqual.ops import state
from rorqual.ops.attention.entries import Entry
from rorqual.ops.attention.twin import slots_of
from rorqual.ops.batch import NO_SLOT, Chunks, ForwardBatch, Span, Trees
from rorqual.ops.bundles import PackedBundles, pack_bundles
from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.matmul.fp4 import MX_BLOCK
from rorqual.ops.runtime.platform import Platform
from rorqual.ops.state import RowTable, SamplingTable, TokenMasks, Tree
from rorqual.ops.weights import GroupedAttention, LatentAttention, Linear, Mlp, Moe, Router
from rorqual.protocol.plan import NULL_ROW, Bundle, bundle_size

# Temperature, top-p, min-p and top-k, which rows take in turn.
_MODES = (
    (0, 1, 0, 0),
    (1, 1, 0, 0),
    (0.7, 0.8, 0, 0),
    (1.5, 1, 0, 5),
    (1, 1, 0.2, 0),
    (2, 0.5, 0.01, 40),
)


class Inputs:
    def __init__(
        self,
        model: ModelConfig,
        rank: Rank,
        device: torch.device,
        dtype: torch.dtype,
        platform: Platform | None = None,
        fp8_cache: bool = False,
    ) -> None:
        self.model, self.rank, self.device, self.dtype = model, rank, device, dtype
        attention = attention_shape(model, rank.heads.count)
        self.heads, self.kv_heads = attention.heads, attention.kv_heads
        self.cache_format = CacheFormat(str(dtype).removeprefix("torch."), fp8_cache)
        self.plane = attention.planes(self.cache_format, 0)[0]
        self.entry = Entry(2 * self.kv_heads, model.head_dim, 0, dtype)
        if model.v4:
            self.entry = Entry(1, model.head_dim, 0, dtype)
        elif model.family.attention != "gqa":
            self.entry = Entry(1, model.kv_lora_rank, model.qk_rope_head_dim, dtype)
        self.fp8 = model.fp8 and dtype != torch.float32
        self._random = random.Random(0)
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
        fp8_dtype = (platform or Platform.of(device)).fp8_dtype if self.fp8 else None
        self._weights = RandomWeights(device, dtype, fp8_dtype, self._generator)
        self.normal, self.norm = self._weights.normal, self._weights.norm

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32
    ) -> Tensor:
        empty = torch.empty(shape, dtype=dtype, device=self.device)
        return empty.random_(low, high, generator=self._generator)

    def tensor(self, values: object, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def linear(self, *shape: int) -> Linear:
        if self.fp8 and self.model.family.fp8_block == MX_BLOCK:
            return self._weights.widened(*shape, fp4=False)
        rounds_up = self.fp8 and self.model.power_of_two_scales
        return replace(self._weights.linear(*shape), power_of_two_scales=rounds_up)

    def mlp(self, width: int, *experts: int) -> Mlp:
        hidden, v4, linear = self.model.hidden_size, self.model.v4, self.linear
        if experts and self.fp8 and v4 and v4.expert_dtype == "fp4":
            linear = partial(self._weights.widened, fp4=True)
        limit = 1 if v4 and v4.swiglu_limit else 0  # low enough to take effect
        return Mlp(linear(*experts, 2 * width, hidden), linear(*experts, hidden, width), limit)

    def moe(self) -> Moe:
        model, count = self.model, self.model.n_routed_experts
        has_bias = model.topk_method == "noaux_tc"
        router = Router(
            weight=self.normal(count, model.hidden_size) * model.hidden_size**-0.5,
            bias=self.normal(count, dtype=torch.float32) / 50 if has_bias else None,
            sigmoid=model.scoring_func == "sigmoid",
            top_k=model.num_experts_per_tok,
            groups=model.n_group,
            top_groups=model.topk_group,
            normalise=model.norm_topk_prob,
            scale=model.routed_scaling_factor,
            root_softplus=model.scoring_func == "sqrtsoftplus",
        )
        held, shared = self.rank.experts.of(count), 0 if model.v4 else model.n_shared_experts
        width = len(self.rank.expert_width.of(model.moe_intermediate_size))
        return Moe(router, self.mlp(width, len(held) + shared), held, shared, self.rank.experts)

    def latent_attention(self, positions: int) -> LatentAttention:
        model = self.model
        nope, rotary, value = model.qk_nope_head_dim, model.qk_rope_head_dim, model.v_head_dim
        up = self.linear(self.heads * (nope + value), model.kv_lora_rank)
        norm, rope = self.norm(model.kv_lora_rank), self.rope(positions, rotary)
        return LatentAttention(norm, up, rope, self.heads, nope, value, (nope + rotary) ** -0.5)

    def grouped_attention(self, positions: int) -> GroupedAttention:
        dim, normed = self.model.head_dim, self.model.family.qk_norm
        q_norm, k_norm = (self.norm(dim), self.norm(dim)) if normed else (None, None)
        rope = self.rope(positions, dim)
        return GroupedAttention(q_norm, k_norm, rope, self.heads, self.kv_heads, dim, dim**-0.5)

    def row_table(self, lengths: Sequence[int], headroom: int, page_size: int) -> RowTable:
        """Row i + 1 holds `lengths[i]` tokens, in shuffled pages."""
        counts = [math.ceil((length + headroom) / page_size) for length in lengths]
        free = self._random.sample(range(1, sum(counts) + 1), sum(counts))
        table = [[free.pop() for _ in range(n)] + [0] * (max(counts) - n) for n in (0, *counts)]
        pending = self.integers(0, self.model.vocab_size, len(table))
        return RowTable(self.tensor(table), page_size, self.tensor([0, *lengths]), pending)

    def trees(self, count: int, nodes: int, chains: bool = False) -> Tree:
        """Their tokens come from a few, so that paths repeat them and siblings share them."""
        parents, depths, masks = ([[root] for _ in range(count)] for root in (-1, 0, 1))
        for parent, depth, mask in zip(parents, depths, masks):
            for node in range(1, nodes):
                parent.append(
                    node - 1 if chains else self._random.randrange(max(0, node - 3), node)
                )
                depth.append(depth[parent[-1]] + 1)
                mask.append(mask[parent[-1]] | (1 << node if node < 63 else -(1 << 63)))
        fields = (self.tensor(parents), self.tensor(depths), self.tensor(masks, torch.int64))
        return Tree(self.integers(0, 3, count, nodes), *fields)

    def batch(
        self,
        contexts: Sequence[int | None] = (),
        nodes: int = 1,
        chunks: Sequence[tuple[int, int]] = (),
        page_size: int = 64,
        chains: bool = False,
        bundles: Sequence[Bundle] = (),
    ) -> tuple[ForwardBatch, Tensor]:
        """A step and its cache, with NaN in every slot that is yet to be written.

        A tree with no context is padding. A chunk is its prefix's length, and its own.
        """
        lengths = [context or 0 for context in contexts] + [start for start, _ in chunks]
        headroom = max([nodes, *(length for _, length in chunks)])
        table = self.row_table(lengths, headroom, page_size)
        for first, count, shared in bundles:
            prefixes = table.page_table[1 + first : 1 + first + count, :shared]
            prefixes[1:] = prefixes[0]

        def slots(rows: Tensor, indexes: Tensor) -> Tensor:
            return slots_of(table.page_table, page_size, rows, indexes)

        positions, written, trees = [], [], None
        if contexts:
            tree_rows = [NULL_ROW if n is None else i + 1 for i, n in enumerate(contexts)]
            rows = self.tensor(tree_rows)
            tree, context = self.trees(len(contexts), nodes, chains), table.lengths[rows]
            trees = Trees(rows, context, tree.masks, nodes)
            if bundles:
                size = bundle_size(nodes * self.heads // self.kv_heads)
                packed = self.tensor(pack_bundles(bundles, size, np.array(tree_rows), nodes))
                trees = PackedBundles(packed, size).of(trees, table.page_table, page_size)
            own = slots(rows[:, None], context[:, None] + self._count(nodes))
            positions.append((context[:, None] + tree.depths).flatten())
            written.append(own.masked_fill(rows[:, None] == NULL_ROW, NO_SLOT).flatten())
        spans = tuple(Span(len(contexts) + i + 1, *chunk) for i, chunk in enumerate(chunks))
        for row, start, length in spans:
            positions.append(start + self._count(length))
            written.append(slots(self.tensor([row]), positions[-1]))

        pages = 1 + sum(math.ceil((length + headroom) / page_size) for length in lengths)
        cache = self.cache(pages * page_size)
        unwritten = 0xFF if self.cache_format.fp8 else torch.nan
        for row, length in enumerate(lengths, 1):
            spare = self._count(headroom + -(length + headroom) % page_size)
            cache[slots(self.tensor([row]), length + spare)] = unwritten
        tokens = sum(map(len, positions))
        batch = ForwardBatch(
            torch.cat(positions), torch.cat(written), table.page_table, page_size, trees,
            Chunks(spans, self.device) if spans else None, (tokens,),
            self.tensor([True] * tokens, torch.bool),
        )  # fmt: skip
        return batch, cache

    def cache(self, slots: int) -> Tensor:
        values = self.normal(slots, self.entry.channels)
        if not self.cache_format.fp8:
            return values
        packed = self.entry.pack(values)
        return F.pad(packed, (0, self.plane.width - packed.shape[1]))

    def sampling_table(self, rows: int) -> SamplingTable:
        """Rows mix every mode of sampling with and without penalties and biases."""
        vocab, modes = self.model.vocab_size, [_MODES[row % len(_MODES)] for row in range(rows)]
        floats = self.tensor([(*mode[:3], 1.3, 0.4, 0.3) for mode in modes], torch.float32)
        ints = self.integers(-(2**62), 2**62, rows, state.INT_COLUMNS, dtype=torch.int64)
        ints[:, state.TOP_K] = self.tensor([mode[3] for mode in modes])
        ints[:, state.PENALISED] = self._count(rows) % 5 < 2
        ints[:, state.BIASES] = self._count(rows) % 7
        ints[:, state.THINK_UNTIL] = self.integers(1, 400, rows) * (self._count(rows) % 3 == 1)
        ints[:, state.THINK_END : state.HAS_GRAMMAR] = self.integers(0, 6, rows, 2)
        ints[:, state.HAS_GRAMMAR] = self._count(rows) % 2
        ids, values = self.integers(0, 8, rows, 8), 8 * self.normal(rows, 8, dtype=torch.float32)
        counts, until = self.integers(0, 5, rows, vocab), self.integers(0, 200, rows, 8)
        until[:, 1] = state.WHILE_REASONING
        return SamplingTable(floats, ints, counts, ids, values, until)

    def token_masks(self, nodes: int) -> TokenMasks:
        words = self.integers(-(2**31), 2**31, nodes, math.ceil(self.model.vocab_size / 32))
        return TokenMasks((self._count(nodes) % 4 == 3).int(), words)

    def rope(self, positions: int, rotary: int) -> Tensor:
        angles = 3 * self.normal(positions, rotary // 2, dtype=torch.float32)
        return torch.cat([angles.cos(), angles.sin()], 1)

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self.device)
