"""A plan's bundles, as the attention ops take them: first on the host, then on the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.ops.batch import NO_PLACE, Bundles, ForwardBatch, Trees
from rorqual.protocol.plan import Bundle, Ints

_KEYS_FOR_A_TREE = 128  # as many as take the time of its window and its output


def pack_bundles(bundles: Sequence[Bundle], size: int, rows: Ints, nodes: int) -> Ints:
    """One vector, whose layout follows from the counts of trees and nodes alone, for graphs."""
    prefixes = np.zeros((3, _most_bundles(len(rows))), np.int32)
    skipped, places = np.zeros_like(rows), np.full(len(rows) * nodes, NO_PLACE, np.int32)
    bundles = [bundle for bundle in bundles if bundle.pages]  # the others would leave no splits
    # The unused ones come first, where the kernels pass over them at no cost.
    for index, (first, count, pages) in enumerate(bundles, prefixes.shape[1] - len(bundles)):
        prefixes[:, index] = rows[first], pages, first * nodes
        skipped[first : first + count] = pages
        tokens = np.arange(count * nodes)
        places[first * nodes + tokens] = index * size * nodes + tokens
    return np.concatenate([prefixes.ravel(), skipped, places])


class PackedBundles(NamedTuple):
    packed: Tensor
    size: int  # the most trees in one

    def of(self, trees: Trees, page_table: Tensor, page_size: int) -> Trees:
        count, nodes = trees.masks.shape
        most = _most_bundles(count)
        rows, pages, firsts, skipped, places = self.packed.split(
            [most] * 3 + [count, count * nodes]
        )
        masks = rows.new_zeros((most, self.size * nodes), dtype=torch.int64)
        prefixes = Trees(rows, pages * page_size, masks, 0, firsts, places)
        starts = skipped.add(trees.rows, alpha=page_table.stride(0))
        rests = replace(trees, rows=starts, context=trees.context.sub(skipped, alpha=page_size))
        keys = rests.context.sum() + _KEYS_FOR_A_TREE * count, prefixes.context.sum().clamp(min=1)
        balance = torch.stack([keys[0] / keys[1], (pages > 0).sum(dtype=torch.float32)])
        return replace(trees, bundles=Bundles(prefixes, rests, balance))


def past_prefixes(batch: ForwardBatch, bundles: Bundles) -> ForwardBatch:
    """The batch whose trees are the rests."""
    return replace(batch, page_table=batch.page_table.view(-1, 1), trees=bundles.rests)


def _most_bundles(trees: int) -> int:
    return max(1, trees // 2)
