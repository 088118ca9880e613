"""The sparse ops: which tokens are scored together, and which take dense attention."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from rorqual.ops.attention.kernel import (
    attend_absorbed,
    attend_expanded,
    latent_attention,
    latent_output,
)
from rorqual.ops.attention.passes import TILE
from rorqual.ops.batch import Activation, Chunks, ForwardBatch, Span, Trees, upload
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.runtime.launch import platform
from rorqual.ops.sparse import scores as portable_scores
from rorqual.ops.sparse.encode import Queries, encode_queries, write_keys
from rorqual.ops.sparse.scores import Readers
from rorqual.ops.sparse.topk import choose, row_size
from rorqual.ops.sparse.types import Indexer, Selection
from rorqual.ops.weights import LatentAttention, Linear

WORKSPACE_FLOATS = 96 << 20  # of scores; more only if a single tree's need more
HEADS_AT_ONCE = 1 << 16  # tokens times heads in one launch of attention, which bounds its memory
_MASKED_REACH = 16  # times `topk`; no chunk that reaches further attends under a mask
_EXPANSION = 400  # expanding a key costs about as much as attending to it with this many queries
_GATHERING = 0.8  # the cost of an operation on chosen entries, beside one under a mask

Scored = tuple[Tensor, Trees, int]  # rows of scores, their tokens as trees, and the first token


def write_index(key: Tensor, indexer: Indexer, cache: LayerCache, batch: ForwardBatch) -> None:
    write_keys(key, indexer, cache, batch)


def select(
    q: Tensor,
    key: Tensor,
    head_weights: Tensor,
    indexer: Indexer,
    cache: LayerCache,
    batch: ForwardBatch,
) -> Selection:
    queries, tokens = encode_queries(q, key, head_weights, indexer, cache, batch), len(q)
    rows, context = batch.slots.new_empty(tokens), batch.slots.new_empty(tokens)
    trees = Trees(rows, context, rows.new_empty(tokens, 1, dtype=torch.int64), window=1)
    out = Selection(rows.new_empty(tokens, indexer.topk), trees)
    if batch.chunks:
        # Made even if it goes unused, so that the warm-up's peak holds.
        reach = cdiv(_MASKED_REACH * indexer.topk, TILE.value) * TILE.value
        visible = rows.new_empty(tokens, reach // 32)
        if indexer.topk < _longest(batch.chunks) <= reach and not platform().invariant:
            out = out._replace(visible=visible)
    for scores, some, first in score_in_turns(queries, cache, batch, indexer.topk):
        choose(scores, batch, some, first, out)
        del scores  # before the chunks' workspace is made
    return out


def score_in_turns(
    queries: Queries, cache: LayerCache, batch: ForwardBatch, topk: int
) -> Iterator[Scored]:
    """As many tokens at a time as the workspace holds. Each turn overwrites the last."""
    if batch.trees:
        yield from _score_trees(queries, cache, batch, batch.trees, topk)
    if batch.chunks:
        yield from _score_chunks(queries, cache, batch, batch.chunks, topk)


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    layer: LatentAttention,
    cache: Tensor,
    batch: ForwardBatch,
    selection: Selection,
    feeds: Linear,
) -> Activation:
    """A token reads its own entries, unless the chunks are short enough to share theirs.

    If none reaches past `topk`, their tokens see all before them. For some way beyond that, it is
    still cheaper to attend to every key and hide most of them.
    """
    topk, split = selection.slots.shape[1], batch.tree_tokens
    # Dense attention sizes its workspace by the page table, which may be a million tokens wide.
    pages = cdiv(_MASKED_REACH * topk + TILE.value, batch.page_size)
    # A tape would keep that workspace while the next layer's scores are made.
    batch = replace(batch, page_table=batch.page_table[:, :pages], tapes=None)
    is_dense = batch.chunks and _longest(batch.chunks) <= topk and not platform().invariant
    if is_dense and not split:
        return latent_attention(q, kv, layer, cache, batch, feeds)
    visible, spans = selection.visible, batch.chunks.spans if batch.chunks else ()
    is_masked = visible is not None and _masking_pays(spans, topk, layer)
    out, selected = (
        latent_output(q, layer, batch, feeds),
        slice(split if is_dense or is_masked else None),
    )
    _attend_to_selected(q[selected], kv[selected], layer, cache, batch, selection, out, feeds)
    if is_masked:
        attend_expanded(q, kv, layer, cache, batch, spans, split, out, feeds, visible)
    if is_dense:
        rest = replace(
            batch, positions=batch.positions[split:], slots=batch.slots[split:], trees=None
        )
        _place(latent_attention(q[split:], kv[split:], layer, cache, rest, feeds), out, split)
    return out


def _masking_pays(spans: tuple[Span, ...], topk: int, layer: LatentAttention) -> bool:
    """By operations. Fewer than 64 heads take as long as 64 to attend to chosen entries."""
    rank, rotary = len(layer.kv_norm.gain), layer.rope.shape[1]
    beyond = [(start, n) for _, start, n in spans if start + n > topk]
    pairs = sum(n * max(start + n // 2, topk) for start, n in beyond)
    pairs += _EXPANSION * sum(start + n for _, start, n in spans)
    chosen = topk * sum(n for _, n in beyond)
    masked = pairs * layer.heads * (layer.nope_dim + rotary + layer.value_dim)
    return masked < _GATHERING * chosen * max(layer.heads, 64) * (2 * rank + rotary)


def _place(part: Activation, whole: Activation, first: int) -> None:
    """Both are quantised, or neither is."""
    count = len(part.values)
    if part.quantised is None or part.scale is None:
        whole.values[first:] = part.values
        return
    assert whole.quantised is not None and whole.scale is not None
    whole.quantised[first : first + count] = part.quantised[:count]
    whole.scale[:, first : first + count] = part.scale[:, :count]


def _attend_to_selected(
    q: Tensor,
    kv: Tensor,
    layer: LatentAttention,
    cache: Tensor,
    batch: ForwardBatch,
    selection: Selection,
    out: Activation,
    feeds: Linear,
) -> None:
    width = selection.trees.masks.shape[1]
    view = replace(batch, page_table=selection.slots, page_size=1)
    most = HEADS_AT_ONCE // (4 if platform().invariant else 1)  # its splits take more room
    count, at_once = len(q) // width, max(1, most // (width * layer.heads))
    for start in range(0, count, at_once):
        stop = min(start + at_once, count)
        trees, part = _some(selection.trees, start, stop), slice(start * width, stop * width)
        attend_absorbed(q, kv, layer, cache, view, trees, part, out, feeds)


def _scorer(queries: Queries, batch: ForwardBatch) -> ModuleType:
    _, heads, dim = queries.values.shape
    fits = heads in (32, 64) and dim == 128 and queries.values.element_size() == 1
    if platform().has_gluon and fits and batch.page_size % 64 == 0:
        from rorqual.ops.sparse import hopper_scores

        return hopper_scores
    return portable_scores


def _score_trees(
    queries: Queries, cache: LayerCache, batch: ForwardBatch, trees: Trees, topk: int
) -> Iterator[Scored]:
    """Only the device knows the lengths, so each token has room for the longest."""
    scorer, (count, width) = _scorer(queries, batch), trees.masks.shape
    size = row_size(batch.page_table.shape[1] * batch.page_size)
    at_once = min(count, max(1, WORKSPACE_FLOATS // (size * width)))
    scores = queries.weights.new_empty(at_once * width, size)
    for start in range(0, count, at_once):
        some = _some(trees, start, start + at_once)
        readers = Readers(some.rows, some.context, some.window, width, None)
        scorer.score(queries, cache, batch, readers, topk, start * width, scores)
        yield scores, some, start * width


def _score_chunks(
    queries: Queries, cache: LayerCache, batch: ForwardBatch, chunks: Chunks, topk: int
) -> Iterator[Scored]:
    """Even a short chunk takes the whole workspace, so the warm-up's peak holds for any prefix."""
    scorer = _scorer(queries, batch)
    width, size = scorer.chunk_width(queries), row_size(_longest(chunks))
    cut = _cut(chunks, batch.tree_tokens, width)
    at_once, count = max(1, WORKSPACE_FLOATS // (size * width)), len(cut.rows)
    scores = queries.weights.new_empty(max(WORKSPACE_FLOATS, size * width))
    scores = scores[: at_once * width * size].view(-1, size)
    for start in range(0, count, at_once):
        groups = slice(start, min(start + at_once, count))
        first, stop = cut.host_firsts[groups.start], cut.host_firsts[groups.stop]
        readers = Readers(cut.rows[groups], cut.ends[groups], 0, width, cut.firsts[start:])
        scorer.score(queries, cache, batch, readers, topk, first, scores)
        yield scores, _some(cut.tokens, first - batch.tree_tokens, stop - batch.tree_tokens), first


class _Cut(NamedTuple):
    """Chunks, cut into groups of adjacent tokens."""

    rows: Tensor  # [groups]
    ends: Tensor  # [groups]: how many keys the last token sees
    firsts: Tensor  # [groups + 1]: the first token's place in the batch
    host_firsts: list[int]
    tokens: Trees  # one for each token


@lru_cache(maxsize=4)  # every layer of a step asks for the same
def _cut(chunks: Chunks, first: int, width: int) -> _Cut:
    span_rows, starts, lengths = np.transpose(chunks.spans)
    total = chunks.offsets[-1]
    rows = np.repeat(span_rows, lengths)
    in_chunk = np.arange(total) - np.repeat(chunks.offsets[:-1], lengths)
    positions = np.repeat(starts, lengths) + in_chunk
    edges = np.append(np.flatnonzero(in_chunk % width == 0), total)
    arrays = (rows[edges[:-1]], positions[edges[1:] - 1] + 1, first + edges, rows, positions)
    joined = upload(np.concatenate(arrays), chunks.device)
    group_rows, ends, firsts, token_rows, context = joined.split([len(each) for each in arrays])
    masks = upload(np.ones((total, 1)), chunks.device, np.int64)  # the top-k reads them early
    tokens = Trees(token_rows, context, masks, window=1)
    return _Cut(group_rows, ends, firsts, (first + edges).tolist(), tokens)


@lru_cache(maxsize=4)
def _longest(chunks: Chunks) -> int:
    return max(span.start + span.length for span in chunks.spans)


def _some(trees: Trees, start: int, stop: int) -> Trees:
    rows, context, masks = (each[start:stop] for each in (trees.rows, trees.context, trees.masks))
    return Trees(rows, context, masks, trees.window)
