"""Trials of the indexer, and of attention over what it selects."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rorqual.config.attention import attention_shape
from rorqual.config.model import FP8_BLOCK
from rorqual.ops.attention.checks import dequantised
from rorqual.ops.batch import ForwardBatch
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.checks.trial import FP8_ROUNDING, ROUNDING, Trial
from rorqual.ops.interface import Ops
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.sparse.twin import decode
from rorqual.ops.sparse.types import Indexer, Selection

_NEAR_TIES = 0.1  # two selections that differ in a share s of their entries are sqrt(2 s) apart


def sparse_trials(inputs: Inputs) -> Iterator[Trial]:
    topk = inputs.model.index_topk
    for batch, cache in (
        inputs.batch([9 * topk]),
        inputs.batch([0, topk - 2, None, 2 * topk], nodes=4),
        inputs.batch([3 * topk], nodes=2, chunks=[(0, min(topk, 70))]),
        inputs.batch([5], chunks=[(2 * topk, 7), (max(topk - 20, 0), 41)]),
        inputs.batch([7], chunks=[(topk + topk // 2, topk // 8 + 1)]),  # under a mask
    ):
        yield select_trial(inputs, batch, len(cache))
        yield sparse_attention_trial(inputs, batch, cache)
    yield write_index_trial(inputs, batch, len(cache))


def random_indexer(inputs: Inputs, batch: ForwardBatch) -> Indexer:
    model, dim = inputs.model, inputs.model.index_head_dim
    rope = inputs.rope(batch.page_table.shape[1] * batch.page_size, model.qk_rope_head_dim)
    return Indexer(
        key_gain=inputs.norm(dim).gain,
        key_bias=inputs.normal(dim) / 4,
        eps=1e-6,
        rope=rope,
        interleaved=model.indexer_rope_interleave,
        heads=model.index_n_heads,
        topk=model.index_topk,
    )


def random_index_cache(inputs: Inputs, batch: ForwardBatch, slots: int) -> dict[str, Tensor]:
    """With NaN in the slots that the step writes."""
    _, plane, _ = attention_shape(inputs.model).planes(inputs.cache_format, 0)
    keys = inputs.normal(slots, plane.width)
    if plane.dtype == "uint8":
        keys = keys.mul_(64).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = torch.full_like(
        keys[:, :1], 1 / 64 if plane.dtype == "uint8" else 1, dtype=torch.float
    )
    scales[batch.slots] = torch.nan
    return {"index_key": keys, "index_scale": scales}


def random_projections(inputs: Inputs, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The indexer's queries and keys, as column slices, and its heads' weights."""
    heads, dim = inputs.model.index_n_heads, inputs.model.index_head_dim
    q, key = (inputs.normal(tokens, (heads + 1) * dim) + 0.5).tensor_split([heads * dim], 1)
    return q, key, inputs.normal(tokens, heads, dtype=torch.float32)


def select_trial(inputs: Inputs, batch: ForwardBatch, slots: int) -> Trial:
    indexer, cache = random_indexer(inputs, batch), random_index_cache(inputs, batch, slots)
    projections = random_projections(inputs, len(batch.positions))

    def run(ops: Ops) -> Sequence[Tensor]:
        chosen, trees, _ = ops.select(*projections, indexer, _copy(cache), batch)
        if inputs.dtype != torch.float32:  # a value may round the other way, and tip a near tie
            members = chosen.new_zeros(len(chosen), slots, dtype=torch.float16)
            chosen = members.scatter_(1, chosen.long(), 1)
        return [chosen, trees.rows, trees.context, trees.masks]

    return Trial("select", run, 0 if inputs.dtype == torch.float32 else _NEAR_TIES)


def write_index_trial(inputs: Inputs, batch: ForwardBatch, slots: int) -> Trial:
    indexer, cache = random_indexer(inputs, batch), random_index_cache(inputs, batch, slots)
    _, key, _ = random_projections(inputs, len(batch.positions))

    def run(ops: Ops) -> Sequence[Tensor]:
        ops.write_index(key, indexer, written := _copy(cache), batch)
        keys = decode(written["index_key"], written["index_scale"])
        return [keys, keys[batch.slots]]

    return Trial("write_index", run, ROUNDING[inputs.dtype])


def sparse_attention_trial(inputs: Inputs, batch: ForwardBatch, cache: Tensor) -> Trial:
    """Both sides take the selection that the kernel makes, straight after it has made it."""
    model, tokens = inputs.model, len(batch.positions)
    indexer, keys = random_indexer(inputs, batch), random_index_cache(inputs, batch, len(cache))
    projections = random_projections(inputs, tokens)
    layer = inputs.latent_attention(len(indexer.rope))
    feeds = inputs.linear(FP8_BLOCK, inputs.heads * model.v_head_dim)
    query = inputs.heads * (model.qk_nope_head_dim + model.qk_rope_head_dim)
    projected = inputs.normal(tokens, query + inputs.entry.channels)
    projected[:, :query] *= 2  # so that a few keys stand out
    selections: list[Selection] = []

    def run(ops: Ops) -> Sequence[Tensor]:
        (q, kv), written = projected.clone().tensor_split([query], 1), cache.clone()
        if not selections:
            selections.append(ops.select(*projections, indexer, keys, batch))
        mixed = ops.sparse_attention(q, kv, layer, written, batch, selections[0], feeds)
        return [dequantised(mixed)]

    rounds_to_fp8 = inputs.fp8 or inputs.cache_format.fp8
    return Trial(
        "sparse_attention", run, FP8_ROUNDING if rounds_to_fp8 else 2 * ROUNDING[inputs.dtype]
    )


def _copy(cache: LayerCache) -> LayerCache:
    return {name: plane.clone() for name, plane in cache.items()}
