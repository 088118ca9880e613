"""What the sparse ops take and give."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from rorqual.ops.batch import Trees

# Scores are kept within this, and NaN counts as its negative, so that any two can be ranked.
SCORE_BOUND = 1e30


@dataclass(frozen=True)
class Indexer:
    """Scores key s for token t as the sum over heads of weight[t, h] * relu(q[t, h] . key[s]).

    A layer keeps its keys in two planes, "index_key" and "index_scale". Unless the compute type is
    float32, keys and queries are rounded to e4m3, each with a scale that is a power of two.
    """

    key_gain: Tensor  # of the key's LayerNorm
    key_bias: Tensor
    eps: float
    rope: Tensor  # attention's own table; it turns the first channels of queries and keys
    interleaved: bool  # channels 2i and 2i + 1 pair up; else i and i + rotary / 2
    heads: int
    topk: int

    @property
    def dim(self) -> int:
        return len(self.key_gain)


class Selection(NamedTuple):
    """The entries that each token sees, in a form that dense attention can read.

    `slots` is a page table with pages of one slot and a row for each token, and `trees` has a tree
    of one node for each token, which sees the whole of its row.
    """

    slots: Tensor  # [tokens, topk]: in the order of their positions, and then zeros
    trees: Trees
    visible: Tensor | None = None  # the same for chunks' tokens, as `attention/visible.py` says

    def shared_by(self, tokens: int) -> "Selection":
        """For `tokens` tokens, among which equal runs each take one token's entries."""
        if tokens == self.trees.masks.numel():
            return self
        masks = self.trees.masks[:, :1].repeat(1, tokens // len(self.slots))
        return self._replace(trees=replace(self.trees, masks=masks))
