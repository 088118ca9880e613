"""Sparse attention at the shapes of one --tp 8 rank: V3.2's, with 64 index heads, and GLM-5's."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch

from rorqual.bench.kernels.attention_cases import V3
from rorqual.bench.kernels.case import OURS, Call, Case, copies_for
from rorqual.config.attention import attention_shape
from rorqual.config.cache import CacheFormat
from rorqual.config.layout import Rank, Shard
from rorqual.config.model import FP8_BLOCK, ModelConfig
from rorqual.ops.batch import ForwardBatch
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.runtime.launch import platform
from rorqual.ops.sparse import kernel as sparse
from rorqual.ops.sparse.checks import random_index_cache, random_indexer, random_projections
from rorqual.ops.sparse.encode import encode_queries

RANKS = 8
V32 = msgspec.structs.replace(
    V3, architecture="DeepseekV32ForCausalLM", index_n_heads=64, index_head_dim=128, index_topk=2048
)
GLM = msgspec.structs.replace(
    V32, architecture="GlmMoeDsaForCausalLM", index_n_heads=32, indexer_rope_interleave=True,
    num_attention_heads=64, qk_nope_head_dim=192, v_head_dim=256,
)  # fmt: skip


class Step(NamedTuple):
    rows: int
    context: int
    tokens: int  # of each row; up to 4 are a tree, and more a chunk

    def __str__(self) -> str:
        return f"{self.rows}x{self.context}, {self.tokens} tokens"

    def batch(self, inputs: Inputs) -> tuple[ForwardBatch, torch.Tensor]:
        if self.tokens <= 4:
            return inputs.batch([self.context] * self.rows, self.tokens)
        return inputs.batch(chunks=[(self.context, self.tokens)] * self.rows)


STEPS = [
    *(Step(rows, context, 1) for rows in (1, 32) for context in (4096, 131072)),
    Step(32, 131072, 4),
    Step(1, 4096, 4096),
    Step(1, 28672, 4096),
]
ATTENTION_STEPS = [
    Step(1, 32768, 1),
    *(Step(rows, 16384, 1) for rows in (32, 64)),
    Step(32, 16384, 4),
    *(Step(1, context, 4096) for context in (4096, 12288, 20480, 28672, 126976)),
]


def cases() -> Iterator[Case]:
    for name, model in (("v3.2", V32), ("glm", GLM)):
        yield from (_index(name, model, step, whole) for step in STEPS for whole in (False, True))
        yield from (_attend(name, model, step, False) for step in ATTENTION_STEPS)
        yield from (_attend(name, model, step, True) for step in ATTENTION_STEPS[1::6])


def _inputs(model: ModelConfig, fp8_cache: bool = False) -> Inputs:
    device = torch.device("cuda" if torch.cuda.is_available() else "meta")
    return Inputs(model, Rank(heads=Shard(0, RANKS)), device, torch.bfloat16, platform(), fp8_cache)


def _index(name: str, model: ModelConfig, step: Step, whole: bool) -> Case:
    """The scores, or the `whole` op with encoding and the top-k. The floor is the scores'."""
    _, *planes = attention_shape(model).planes(CacheFormat(), 0)
    size = step.rows * (step.context + step.tokens) * sum(plane.entry_bytes for plane in planes)

    def prepare() -> dict[str, Call]:
        inputs = _inputs(model)
        batch, latents = step.batch(inputs)
        indexer = random_indexer(inputs, batch)
        projections = random_projections(inputs, len(batch.positions))
        caches = [random_index_cache(inputs, batch, len(latents)) for _ in range(copies_for(size))]
        queries = [encode_queries(*projections, indexer, cache, batch) for cache in caches][-1]

        def call(i: int) -> object:
            cache = caches[i % len(caches)]
            if whole:
                return sparse.select(*projections, indexer, cache, batch)
            return list(sparse.score_in_turns(queries, cache, batch, indexer.topk))

        return {OURS: call}

    pairs = step.rows * step.tokens * (2 * step.context + step.tokens + 1) // 2
    flops = 2 * pairs * model.index_n_heads * model.index_head_dim
    op = "select" if whole else "scores"
    return Case(f"sparse {op}, {name}, {step}", size, flops, True, prepare)


def _attend(name: str, model: ModelConfig, step: Step, fp8_cache: bool) -> Case:
    """Each token's entries are random, so few tokens share any."""
    shape, topk = attention_shape(model, RANKS), model.index_topk
    entry = shape.planes(CacheFormat(fp8=fp8_cache), 0)[0]
    size = step.rows * min(step.tokens * topk, step.context + step.tokens) * entry.entry_bytes

    def prepare() -> dict[str, Call]:
        inputs = _inputs(model, fp8_cache)
        batch, cache = step.batch(inputs)
        indexer, tokens = random_indexer(inputs, batch), len(batch.positions)
        keys = random_index_cache(inputs, batch, len(cache))
        selections = [
            sparse.select(*random_projections(inputs, tokens), indexer, keys, batch)
            for _ in range(copies_for(size))
        ]
        layer = inputs.latent_attention(len(indexer.rope))
        q = inputs.normal(tokens, shape.heads * (model.qk_nope_head_dim + shape.rotary_dim))
        kv = inputs.normal(tokens, inputs.entry.channels)
        feeds = inputs.linear(FP8_BLOCK, shape.heads * shape.value_dim)
        return {
            OURS: lambda i: sparse.sparse_attention(
                q, kv, layer, cache, batch, selections[i % len(selections)], feeds
            )
        }

    flops = 2 * step.rows * step.tokens * topk * shape.heads * shape.decode_channels
    label = f"sparse attention, {name}, {step}{', fp8 cache' * fp8_cache}"
    return Case(label, size, flops, False, prepare)
