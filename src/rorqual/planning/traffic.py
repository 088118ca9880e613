"""What one rank sends to the others in a step, and roughly how long that takes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from rorqual.config.gpus import Gpu
from rorqual.config.layout import Layout
from rorqual.config.model import ModelConfig
from rorqual.config.tree_shape import TreeShape
from rorqual.config.v4 import V4Config
from rorqual.ops.norm import mailboxes
from rorqual.ops.parcels.types import ParcelFormat
from rorqual.runner.sampling.division import tree_shares

_HIDDEN_BYTES, _LOGIT_BYTES, _ID_BYTES, _COUNT_BYTES = 2, 4, 4, 8

# Round figures for one collective, not measurements.
_LATENCY_IN_A_NODE = 8e-6
_LATENCY_BETWEEN_NODES = 30e-6
NETWORK_BYTES_S = 50e9  # a 400 Gb/s port for each GPU


class Collective(NamedTuple):
    method: str  # of Communicator
    ranks: int
    size: int  # the bytes of one rank's input or result, whichever is larger
    stride: int = 1  # between its ranks
    to_each: bool = False  # every rank sends the whole to every other

    @property
    def sent(self) -> float:
        """By each rank. Most go round a ring."""
        if self.method == "broadcast":
            return self.size
        if self.to_each:
            return self.size * (self.ranks - 1)
        return (
            (1 + (self.method in ("all_reduce", "fused_norm")))
            * self.size
            * (self.ranks - 1)
            / self.ranks
        )

    def sent_out(self, ranks_in_a_node: int) -> float:
        """The part of `sent` that goes to other nodes, as the mean over the ranks."""
        near = max(1, ranks_in_a_node // self.stride)
        if self.ranks * self.stride <= ranks_in_a_node:
            return 0
        if self.method == "all_to_all":  # nothing is passed on
            return self.size * (1 - near / self.ranks)
        # Each GPU has its own port, so a node's share of a ring crosses on all of them at once.
        return self.sent / near

    def seconds(self, gpu: Gpu, ranks_in_a_node: int) -> float:
        out = self.sent_out(ranks_in_a_node)
        latency = _LATENCY_BETWEEN_NODES if out else _LATENCY_IN_A_NODE
        return latency + max(self.sent / (gpu.link_gb_s * 1e9), out / NETWORK_BYTES_S)


def layer_collectives(
    model: ModelConfig, layout: Layout, tokens: int, *, moe: bool, fused: bool = False
) -> Iterator[Collective]:
    """For `tokens` in each attention group. With `fused`, norms make the sums that they can."""
    groups, heads = layout.attention_groups, layout.ranks // layout.attention_groups
    size = tokens * model.hidden_size * _HIDDEN_BYTES
    summed = Collective("all_reduce", heads, size)
    if fused and not model.v4 and mailboxes.fits(tokens, model.hidden_size * _HIDDEN_BYTES):
        summed = Collective("fused_norm", heads, size, to_each=tokens <= mailboxes.ONE_SHOT_TOKENS)
    yield summed
    if layout.all_to_all and moe:
        yield from _all_to_all(model, layout, tokens)
        if not model.v4:  # whose shared expert is a dense MLP
            return
    if not layout.all_to_all:
        yield Collective("all_gather", groups, groups * size, stride=heads)
        yield Collective("reduce_scatter", groups, groups * size, stride=heads)
    yield summed


def _all_to_all(model: ModelConfig, layout: Layout, tokens: int) -> Iterator[Collective]:
    """With exact sizes, this takes each pick to fall on any rank alike."""
    exchange = layout.all_to_all
    assert exchange
    ranks, heads = layout.ranks, layout.ranks // layout.attention_groups
    share, top_k = -(-tokens // heads), model.num_experts_per_tok
    picks = top_k + (0 if model.v4 else model.n_shared_experts)
    result, is_fp4 = model.hidden_size * _HIDDEN_BYTES, model.v4 and model.v4.expert_dtype == "fp4"
    dtype = torch.float8_e4m3fn if model.fp8 and not is_fp4 else torch.bfloat16
    parcel = ParcelFormat(model.hidden_size, dtype, 1 if exchange.by_pick else picks).nbytes
    copies: float = ranks * (picks if exchange.by_pick else 1)  # of a token
    if tokens > exchange.padded_tokens:
        copies = top_k if exchange.by_pick else ranks * (1 - (1 - 1 / ranks) ** top_k)
        yield Collective("all_to_all", ranks, ranks * _COUNT_BYTES)
    yield Collective("all_to_all", ranks, round(share * copies * parcel))
    yield Collective("all_to_all", ranks, round(share * copies * result))
    yield Collective("all_gather", heads, heads * share * result)


def forward_collectives(
    model: ModelConfig, layout: Layout, tokens: int, *, fused: bool = False
) -> list[Collective]:
    """The embedding's and the layers', for `tokens` in each attention group."""
    heads = layout.ranks // layout.attention_groups
    calls = [Collective("all_reduce", heads, tokens * model.hidden_size * _HIDDEN_BYTES)]
    if model.v4:
        calls += _lookups(model.v4, layout, tokens)
    for layer in range(model.num_hidden_layers):
        calls += layer_collectives(
            model, layout, tokens, moe=model.is_moe_layer(layer), fused=fused
        )
    return [call for call in calls if call.ranks > 1]


def _lookups(v4: V4Config, layout: Layout, tokens: int) -> Iterator[Collective]:
    """The ids that hash routing and Engram need of every token, and the rows that Engram finds."""
    groups, heads = layout.attention_groups, layout.ranks // layout.attention_groups
    hashed = [] if layout.all_to_all else [1] * v4.num_hash_layers
    for ids in filter(None, (*hashed, len(v4.engram_layer_ids) * v4.engram_rows)):
        yield Collective("all_gather", groups, groups * tokens * ids * _ID_BYTES, stride=heads)
    size = tokens * v4.engram_rows * v4.engram_head_dim * _HIDDEN_BYTES
    for _ in v4.engram_layer_ids:
        yield Collective("reduce_scatter", groups, groups * size, stride=heads)
        yield Collective("all_reduce", heads, size)


def decode_collectives(
    model: ModelConfig,
    layout: Layout,
    batch: int,
    shape: TreeShape,
    *,
    drafts: bool = False,
    fused: bool = False,
) -> list[Collective]:
    """For `batch` requests, spread evenly over the attention groups.

    With `drafts`, the server drafts in other steps, even if it does not in this one.
    """
    groups, heads = layout.attention_groups, layout.ranks // layout.attention_groups
    rows, hidden = -(-batch // groups), model.hidden_size * _HIDDEN_BYTES
    is_divided = tree_shares(rows, heads) is not None

    def embed(tokens: int) -> Collective:
        return Collective("all_reduce", heads, tokens * hidden)

    def logits(tokens: int) -> Collective:
        ours = tokens * -(-model.vocab_size // heads) * _LOGIT_BYTES
        if is_divided:
            return Collective("all_to_all", heads, ours)
        return Collective("all_gather", heads, heads * ours)

    calls, nodes = list[Collective](), rows * shape.nodes
    for depth in range(shape.steps):
        tokens = rows * shape.topk if depth else rows
        if not model.draft_block:
            calls += [embed(tokens)] if depth else []
            calls += [
                *layer_collectives(model, layout, tokens, moe=True, fused=fused),
                logits(tokens),
            ]
        elif not depth:  # one pass serves every depth
            block = rows * min(model.draft_block, shape.nodes)
            layer = list(layer_collectives(model.with_draft_experts(), layout, block, moe=True))
            calls += [embed(block), *layer * model.draft_layers, logits(block)]
        if is_divided:  # the children, and their scores
            calls += [Collective("all_gather", heads, tokens * shape.topk * _ID_BYTES)] * 2
    if shape.steps:
        calls.append(Collective("broadcast", heads, 3 * rows * shape.candidates * _ID_BYTES))
    # For the MTP layer's cache. A plain step leaves that for later, unless the cache has windows.
    if not model.draft_block and (shape.steps or (drafts and model.v4)):
        calls.append(embed(nodes))
    calls += [*forward_collectives(model, layout, nodes, fused=fused), logits(nodes)]
    calls.append(Collective("all_gather" if is_divided else "broadcast", heads, nodes * _ID_BYTES))
    return [call for call in calls if call.ranks > 1]
