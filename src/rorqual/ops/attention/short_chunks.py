"""Short chunks on long prefixes attend as trees do, straight from the paged cache.

Copying a prefix out, and for MLA expanding it, costs more than a few queries save by that. So such
a chunk is cut into chains, each of which reads the prefix once for all its tokens.

Where results must not depend on the batch, every chunk attends in this way, as its tokens would if
they were decoded.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch

from rorqual.ops.attention.decode import Heads
from rorqual.ops.batch import Chunks, ForwardBatch, Span, Trees, upload
from rorqual.ops.runtime.launch import platform

SHORT_CHUNK = 128  # tokens; MLA's two forms take equally long at about 150
_MOST_SHORT_HEADS = 1 << 16  # tokens times heads; keeps their memory below the workspace's
_MOST_INVARIANT_HEADS = 1 << 14  # the same, where each token has room for all its splits
_BLOCK = 64  # the most rows of queries that one program takes
_BLOCKS_TOGETHER = 4  # of a wide chain; they read the same keys at once, and so share them in L2
_MOST_UNUSED = 0.06  # the share of more nodes that this makes up for


def divide(
    batch: ForwardBatch, heads: Heads
) -> tuple[list[tuple[Trees, slice]], tuple[Span, ...], int]:
    """What attends as trees, with its tokens, and then the other chunks and their first token."""
    first = batch.tree_tokens
    if platform().invariant:
        return _all_as_chains(batch, heads), (), first
    parts = [(batch.trees, slice(0, first))] if batch.trees else []
    if not batch.chunks:
        return parts, (), first
    chains, count = _chain_leading(batch.chunks, heads)
    if chains:
        parts.append((chains, slice(first, first := first + batch.chunks.offsets[count])))
    return parts, batch.chunks.spans[count:], first


@lru_cache(maxsize=4)  # every layer of a step asks for the same
def _chain_leading(chunks: Chunks, heads: Heads) -> tuple[Trees | None, int]:
    """The leading short chunks as chains, if they are mostly prefix, and how many those are."""
    ends, most = zip(chunks.spans, chunks.offsets[1:]), _MOST_SHORT_HEADS // heads.queries
    too_long = (i for i, (span, end) in enumerate(ends) if span.length > SHORT_CHUNK or end > most)
    count = next(too_long, len(chunks.spans))
    short, tokens = chunks.spans[:count], chunks.offsets[count]
    if not short or sum(span.start for span in short) < tokens:
        return None, 0
    return _chains(short, heads, chunks.device), count


def _all_as_chains(batch: ForwardBatch, heads: Heads) -> list[tuple[Trees, slice]]:
    most, parts = max(1, _MOST_INVARIANT_HEADS // heads.queries), []
    if trees := batch.trees:  # each node alone, since they may be of different branches
        rows, context, masks = trees.rows, trees.context, trees.masks.reshape(-1, 1)
        if (width := trees.masks.shape[1]) > 1:
            rows, context = rows.repeat_interleave(width), context.repeat_interleave(width)
        for first in range(0, batch.tree_tokens, most):
            part = slice(first, min(first + most, batch.tree_tokens))
            parts.append((Trees(rows[part], context[part], masks[part], trees.window), part))
    if batch.chunks:
        parts += _chain_all(batch.chunks, heads, batch.tree_tokens, most)
    return parts


@lru_cache(maxsize=4)
def _chain_all(chunks: Chunks, heads: Heads, first: int, most: int) -> list[tuple[Trees, slice]]:
    """As chains, `most` tokens at a time."""
    parts = []
    for begin in range(0, chunks.offsets[-1], most):
        end, spans = min(begin + most, chunks.offsets[-1]), []
        for (row, start, length), offset in zip(chunks.spans, chunks.offsets):
            low, high = max(begin, offset), min(end, offset + length)
            if low < high:
                spans.append(Span(row, start + low - offset, high - low))
        parts.append((_chains(spans, heads, chunks.device), slice(first + begin, first + end)))
    return parts


def _chains(spans: Sequence[Span], heads: Heads, device: torch.device) -> Trees:
    offsets = [0, *accumulate(span.length for span in spans)]
    width = max(1, _BLOCK * heads.keys // heads.queries)
    wide = min(_BLOCK, _BLOCKS_TOGETHER * width)
    unused = sum(-span.length % wide - -span.length % width for span in spans)
    if offsets[-1] >= 2 * wide * len(spans) and unused <= _MOST_UNUSED * offsets[-1]:
        width = wide
    chains = np.array([
        (row, start + done, offset + done, min(width, length - done))
        for (row, start, length), offset in zip(spans, offsets)
        for done in range(0, length, width)
    ])  # fmt: skip
    exists = np.arange(width) < chains[:, 3:]
    causal = np.array([(2 << node) - 1 for node in range(width)], np.uint64).view(np.int64)
    rows, context, firsts = upload(chains[:, :3].T, device)
    masks = upload(np.where(exists, causal, 1), device, np.int64)
    places = upload(np.flatnonzero(exists), device)
    return Trees(rows, context, masks, width, firsts, places)
