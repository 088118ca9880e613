"""The sizes that steps are padded to, so that a few graphs serve them all."""

import sys
from bisect import bisect_left
from typing import NamedTuple

from rorqual.config.deployment import Deployment
from rorqual.protocol.plan import Capacity, Plan

_DECODES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512)
_DECODE_STRIDE = 128
_BUNDLED = (2, 4, 8, 16, 32, 64, 128)  # fewer, since each graph slows start-up
# Padding reaches neither attention nor an expert, so these can be coarse.
_TOKENS = (16, 32, 64, 96, 128, *range(192, 512, 64), *range(512, 2048, 128), 2048)
_TOKEN_STRIDE = 256
# Attention groups all pad to the fullest. Past this many tokens in all, sending the padding
# between them would cost more than a graph saves.
_MOST_PADDING = 2048


class Bucket(NamedTuple):
    """What each attention group pads to.

    A step that only decodes pads its trees, and is captured whole. A step with chunks pads its
    trees for drafting only, and then all its tokens together for a piecewise forward pass.
    """

    trees: int
    tokens: int = 0  # of a step with chunks
    bundled: bool = False  # it has graphs of its own, so that other steps launch nothing more


def uses_graphs(deployment: Deployment) -> bool:
    """On a GPU. Collectives that pass through the host, or wait for it, cannot be captured."""
    config, widest = deployment.config, max(deployment.tree.nodes, deployment.tree.topk)
    possible = config.dist_backend != "gloo" and _most_tokens(deployment) >= widest
    return possible and not config.disable_cuda_graph


def _most_tokens(deployment: Deployment) -> int:
    """In an attention group's pass that a graph can hold."""
    exchange = deployment.layout.all_to_all
    return exchange.padded_tokens if exchange else sys.maxsize


class Buckets:
    def __init__(self, deployment: Deployment, capacity: Capacity) -> None:
        config, tree, most = deployment.config, deployment.tree, _most_tokens(deployment)
        rows = min(config.cuda_graph_max_bs or capacity.rows, capacity.rows)
        rows = min(rows, most // max(tree.nodes, tree.topk))
        self._decodes = _up_to(rows, _DECODES, _DECODE_STRIDE)
        self._bundled = _up_to(rows, _BUNDLED, _DECODE_STRIDE) if capacity.queries_per_key else []
        share = -(-capacity.step_tokens // deployment.layout.attention_groups)
        tokens = rows * tree.nodes + min(config.cuda_graph_max_bs_prefill, share)
        self._tokens = _up_to(min(tokens + -tokens % _TOKENS[0], most), _TOKENS, _TOKEN_STRIDE)
        self.all = [
            *(Bucket(size, bundled=True) for size in self._bundled if size > 1),
            *map(Bucket, self._decodes),
            *(Bucket(0, size) for size in self._tokens),
        ]

    def of(self, plan: Plan) -> Bucket | None:
        """This follows from the plan alone, so every rank replays a graph, or none does."""
        trees = max(len(group.tree_rows) for group in plan.groups)
        if trees > self._decodes[-1]:
            return None
        if not any(group.chunks for group in plan.groups):
            bundled = any(group.bundles for group in plan.groups)
            sizes = self._bundled if bundled else self._decodes
            return Bucket(_round_up(trees, sizes), bundled=bundled)
        tokens = [
            len(group.tree_rows) * plan.shape.nodes + group.prefill_tokens for group in plan.groups
        ]
        most = max(*tokens, plan.shape.nodes)  # an idle group runs one tree of padding
        if most > self._tokens[-1] or most * len(tokens) - sum(tokens) > _MOST_PADDING:
            return None
        drafted = _round_up(trees, self._decodes) if plan.shape.steps else 0
        return Bucket(drafted, _round_up(most, self._tokens))


def _up_to(largest: int, first: tuple[int, ...], stride: int) -> list[int]:
    sizes = (*first, *range(first[-1], largest, stride), largest)
    return sorted({min(size, largest) for size in sizes})


def _round_up(size: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, size)]
