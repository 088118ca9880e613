"""The twins' arithmetic, written so that Inductor turns each function into a few tight loops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.ops.twins.attention import rotate
from rorqual.ops.twins.linear import rms_norm
from rorqual.ops.weights import Norm

_ROWS_AT_ONCE = 4


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(x, weight, bias).to(x.dtype)


def logits(x: Tensor, head: Tensor) -> Tensor:
    return _product(x, head)


def add_norm(x: Tensor, residual: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x.clone() if residual is None else x + residual
    return rms_norm(total, Norm(gain, eps)), total


def norm_linear(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    normed, total = add_norm(x, residual, gain, eps)
    return linear(normed, weight, bias), total


def mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = _product(x, gate_up).chunk(2, -1)
    return linear((F.silu(gate) * up).to(x.dtype), down, None)


def grouped_attention(
    qkv: Tensor,
    angles: Tensor,
    own_slots: Tensor,
    slots: Tensor,
    visible: Tensor,
    cache: Tensor,
    heads: int,
    kv_heads: int,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    eps: float,
    scale: float,
) -> Tensor:
    """`qkv` is [rows, nodes, width], `slots` [rows, keys], and `visible` [rows, nodes, keys]."""
    q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], 2)
    if q_gain is not None and k_gain is not None:
        q, k = rms_norm(q, Norm(q_gain, eps)), rms_norm(k, Norm(k_gain, eps))
    q, k = (rotate(x, angles, interleaved=False) for x in (q, k))
    cache[own_slots] = torch.cat([k, v], 2).flatten(2)

    # Few queries share a key, so both sums read the cache where it lies, and gather nothing.
    # Their axes are rows, nodes, keys, KV heads, the queries of a KV head, and channels.
    keys, values = cache[slots[:, None]].float().unflatten(-1, (2, kv_heads, 1, -1)).unbind(3)
    scores = (q[:, :, None].float().unflatten(3, (kv_heads, -1)) * keys).sum(-1, keepdim=True)
    weights = (scores * scale).masked_fill(~visible[..., None, None, None], -torch.inf).softmax(2)
    return (weights * values).sum(2).flatten(2).to(qkv.dtype)


def latent_attention(
    q: Tensor,
    kv: Tensor,
    angles: Tensor,
    own_slots: Tensor,
    slots: Tensor,
    visible: Tensor,
    cache: Tensor,
    heads: int,
    nope: int,
    kv_up: Tensor,
    gain: Tensor,
    eps: float,
    scale: float,
) -> Tensor:
    """Absorbed MLA, with the shapes of `grouped_attention`."""
    rank = gain.shape[0]
    key = rotate(kv[:, :, None, rank:], angles, interleaved=True)[:, :, 0]
    cache[own_slots] = torch.cat([rms_norm(kv[..., :rank], Norm(gain, eps)), key], -1)

    q, up = q.unflatten(-1, (heads, -1)), kv_up.float().unflatten(0, (heads, -1))
    absorbed = (q[..., :nope, None].float() * up[:, :nope]).sum(-2)
    rotated = rotate(q[..., nope:], angles, interleaved=True).float()
    queries = torch.cat([absorbed, rotated], -1) * scale
    # Every head shares each key, so here a gather and two matrix products do better.
    seen = cache[slots].float()
    scores = torch.einsum("bthd,bkd->bthk", queries, seen)
    weights = scores.masked_fill(~visible[:, :, None], -torch.inf).softmax(-1)
    mixed = torch.einsum("bthk,bkr->bthr", weights, seen[..., :rank])
    return (mixed[:, :, :, None] * up[:, nope:]).sum(-1).flatten(2).to(q.dtype)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Float32. The sums fuse into one loop that streams several weight rows past every token.

    For a few tokens that runs at the speed of memory, which BLAS does not.
    """
    sums = [(part[:, None].float() * x.float()).sum(-1) for part in weight.chunk(_ROWS_AT_ONCE)]
    product = torch.cat([part.t() for part in sums], -1)
    return product if bias is None else product + bias
