"""The ops of a decode step, bound to compiled code. Larger steps go to the twins."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.attention import twin as attention
from rorqual.ops.attention.entries import is_packed
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.cpu import fused
from rorqual.ops.cpu.compiler import CompiledFunction
from rorqual.ops.interface import Ops
from rorqual.ops.moe import twin as moe
from rorqual.ops.weights import GroupedAttention, LatentAttention, Linear, Mlp, Moe, Norm

_BLAS_WINS_ABOVE = 32  # tokens in a matmul
_MOST_GATHERED = 1 << 24  # cache values for a batch; the twins take more in slices

_TOKENS = {"x": "rows", "residual": "rows"}
_TREES = dict.fromkeys(["q", "kv", "qkv"], "tokens") | {
    "angles": "rows nodes",
    "own_slots": "rows nodes",
    "slots": "rows keys",
    "visible": "rows nodes keys",
    "cache": "slots",
}


class _View(NamedTuple):
    """What every layer's attention needs of a batch of trees."""

    angles: Tensor
    own_slots: Tensor
    slots: Tensor
    visible: Tensor


class CompiledOps(Ops):
    """No variant depends on the batch, so the warm-up's few steps compile them all."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._linear = CompiledFunction(fused.linear, **_TOKENS)
        self._logits = CompiledFunction(fused.logits, **_TOKENS)
        self._add_norm = CompiledFunction(fused.add_norm, **_TOKENS)
        self._norm_linear = CompiledFunction(fused.norm_linear, **_TOKENS)
        self._mlp = CompiledFunction(fused.mlp, **_TOKENS)
        self._grouped_attention = CompiledFunction(fused.grouped_attention, **_TREES)
        self._latent_attention = CompiledFunction(fused.latent_attention, **_TREES)
        self._viewed: tuple[ForwardBatch, _View | None] | None = None
        self._experts_are_compiled = False

    def linear(self, x: Activation, layer: Linear) -> Tensor:
        if not self._multiplies(x.values, layer):
            return super().linear(x, layer)
        return self._linear(x.values, layer.weight, layer.bias)[0]

    def logits(self, x: Tensor, head: Tensor) -> Tensor:
        return self._logits(x, head)[0] if self._multiplies(x) else super().logits(x, head)

    def add_norm(
        self, x: Tensor, residual: Tensor | None, norm: Norm, feeds: Linear | Moe | None = None
    ) -> tuple[Activation, Tensor]:
        if not 0 < x.shape[0] <= self._most_tokens:
            return super().add_norm(x, residual, norm)
        normed, total = self._add_norm(x, residual, norm.gain, norm.eps)
        return Activation(normed), total

    def norm_linear(
        self, x: Tensor, residual: Tensor | None, norm: Norm, layer: Linear
    ) -> tuple[Tensor, Tensor]:
        if not self._multiplies(x, layer):
            return super().norm_linear(x, residual, norm, layer)
        y, total = self._norm_linear(x, residual, norm.gain, norm.eps, layer.weight, layer.bias)
        return y, total

    def mlp(self, x: Activation, weights: Mlp) -> Tensor:
        if weights.limit or not self._multiplies(x.values, weights.gate_up):
            return super().mlp(x, weights)
        return self._mlp(x.values, weights.gate_up.weight, weights.down.weight)[0]

    def moe(
        self, x: Activation, layer: Moe, live: Tensor, token_ids: Tensor | None = None
    ) -> Tensor:
        if not self._experts_are_compiled:  # the warm-up may route nothing to this rank
            self.mlp(Activation(x.values[:1]), moe.one_expert(layer.experts, 0))
            self._experts_are_compiled = True
        routes = moe.route(x.values, layer, live, token_ids)
        return moe.experts(x, *routes, layer.experts, self.mlp)

    def grouped_attention(
        self,
        qkv: Tensor,
        layer: GroupedAttention,
        cache: Tensor,
        batch: ForwardBatch,
        feeds: Linear,
    ) -> Activation:
        if not (view := self._view(batch, layer.rope, cache)):
            return super().grouped_attention(qkv, layer, cache, batch, feeds)
        q, k = layer.q_norm, layer.k_norm
        norms = (q.gain, k.gain, q.eps) if q and k else (None, None, 0)
        rest = (cache, layer.heads, layer.kv_heads, *norms, layer.softmax_scale)
        return Activation(self._grouped_attention(qkv, *view, *rest)[0])

    def latent_attention(
        self,
        q: Tensor,
        kv: Tensor,
        layer: LatentAttention,
        cache: Tensor,
        batch: ForwardBatch,
        feeds: Linear,
    ) -> Activation:
        if layer.kv_up.scale is not None or not (view := self._view(batch, layer.rope, cache)):
            return super().latent_attention(q, kv, layer, cache, batch, feeds)
        weights = (layer.kv_up.weight, layer.kv_norm.gain, layer.kv_norm.eps)
        rest = (cache, layer.heads, layer.nope_dim, *weights, layer.softmax_scale)
        return Activation(self._latent_attention(q, kv, *view, *rest)[0])

    def _multiplies(self, x: Tensor, layer: Linear | None = None) -> bool:
        is_fp8 = layer is not None and layer.scale is not None
        return 0 < x.shape[0] <= min(self._most_tokens, _BLAS_WINS_ABOVE) and not is_fp8

    def _view(self, batch: ForwardBatch, rope: Tensor, cache: Tensor) -> _View | None:
        """None for a batch that the twins should take."""
        if is_packed(cache):
            return None
        if self._viewed and self._viewed[0] is batch:
            return self._viewed[1]
        view, trees = None, batch.trees
        if trees and not batch.chunks and batch.tree_tokens <= self._most_tokens:
            keys = int(trees.context.max()) + trees.window
            if len(trees.rows) * keys * cache.shape[1] <= _MOST_GATHERED:
                view = _View(
                    rope[batch.positions].unflatten(0, trees.masks.shape),
                    # A token that has no slot writes to the null page instead.
                    torch.clamp(batch.slots, min=0).view_as(trees.masks),
                    *attention.tree_slots(batch, trees, slice(None), keys),
                )
        self._viewed = batch, view
        return view
