"""The attention ops: which tokens take which kernels."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from triton import next_power_of_2

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.attention import decode, passes
from rorqual.ops.attention.cache_write import write_grouped, write_latents
from rorqual.ops.attention.decode import Heads, merge_splits
from rorqual.ops.attention.entries import Entry
from rorqual.ops.attention.mla_absorb import absorb_queries, dequantised, project_values
from rorqual.ops.attention.passes import Pass, gather, plan_passes
from rorqual.ops.attention.prefill import Gathered, attend_chunks
from rorqual.ops.attention.short_chunks import divide
from rorqual.ops.attention.split_kv import Attended, KvSplits
from rorqual.ops.batch import Activation, ForwardBatch, Span, Trees
from rorqual.ops.matmul.quantise import with_room_to_quantise
from rorqual.ops.runtime.launch import launch_torch, platform
from rorqual.ops.runtime.tape import run_taped
from rorqual.ops.weights import GroupedAttention, LatentAttention, Linear

_MIXED_BOUND = 128  # beside chunks, the trees' tiles do not follow their count


def write_latent(kv: Tensor, layer: LatentAttention, cache: Tensor, batch: ForwardBatch) -> None:
    write_latents(None, kv, layer, cache, batch, slice(None))


def latent_attention(
    q: Tensor, kv: Tensor, layer: LatentAttention, cache: Tensor, batch: ForwardBatch, feeds: Linear
) -> Activation:
    out, heads, up = latent_output(q, layer, batch, feeds), _latent_heads(layer), layer.kv_up

    def attend() -> None:
        parts, spans, first = divide(batch, heads)
        for trees, part in parts:
            attend_absorbed(q, kv, layer, cache, batch, trees, part, out, feeds)
        if spans:
            attend_expanded(q, kv, layer, cache, batch, spans, first, out, feeds)

    settings = (heads, layer.nope_dim, layer.kv_norm.eps, up.block_rows, feeds.power_of_two_scales)
    inputs = (q, kv, cache, layer.rope, layer.kv_norm.gain, up.weight, up.scale, *out)
    run_taped(batch.tapes, settings, inputs, attend)
    return out


def latent_output(
    q: Tensor, layer: LatentAttention, batch: ForwardBatch, feeds: Linear
) -> Activation:
    """Empty. Kernels quantise as they write if a head is exactly one FP8 group."""
    if batch.room:
        return batch.room.pop()
    values = q.new_empty((q.shape[0], layer.heads * layer.value_dim))
    return with_room_to_quantise(values, feeds if layer.value_dim == FP8_BLOCK else None)


def attend_absorbed(
    q: Tensor,
    kv: Tensor,
    layer: LatentAttention,
    cache: Tensor,
    batch: ForwardBatch,
    trees: Trees,
    part: slice,
    out: Activation,
    feeds: Linear,
) -> None:
    """Writes `part` of the tokens to the cache, and attends with them as the nodes of `trees`."""
    bound, invariant = _MIXED_BOUND, platform().invariant
    if trees is not batch.trees and not invariant:  # their contexts reach into this step's tokens
        write_latents(None, kv, layer, cache, batch, part)
    if not batch.chunks and not invariant:
        bound = next_power_of_2(trees.masks.shape[0]) * trees.masks.shape[1]
    kernels: ModuleType = decode
    project = project_values
    if _hopper_takes_latents(layer, q):
        from rorqual.ops.attention import hopper_mla_decode

        kernels = hopper_mla_decode
    if _hopper_takes_heads(layer, q):
        from rorqual.ops.attention.hopper_mla_project import project_values as project

    early = trees is batch.trees and not batch.chunks
    queries = absorb_queries(q, kv, layer, cache, batch, part, bound, early)
    attended = _attend(kernels, queries, _latent_heads(layer), cache, batch, trees)
    project(attended, layer, out, feeds, part, bound)


def attend_expanded(
    q: Tensor,
    kv: Tensor,
    layer: LatentAttention,
    cache: Tensor,
    batch: ForwardBatch,
    spans: tuple[Span, ...],
    first: int,
    out: Activation,
    feeds: Linear,
    visible: Tensor | None = None,
) -> None:
    """Writes the tokens from `first` on to the cache, and attends with them as these chunks."""
    write_latents(q, kv, layer, cache, batch, slice(first, None))
    on_chunks = attend_chunks
    if _hopper_takes_heads(layer, q):
        from rorqual.ops.attention.hopper_mla_prefill import attend_chunks as on_chunks
    q, entry = q.unflatten(1, (layer.heads, -1)), Entry.of(layer, q.dtype)
    for work, some, seen in _expand(layer, entry, cache, batch, spans, first):
        seen = seen._replace(visible=visible)
        on_chunks(q, seen, work, some, layer.softmax_scale, out, feeds.power_of_two_scales)


def grouped_attention(
    qkv: Tensor, layer: GroupedAttention, cache: Tensor, batch: ForwardBatch, feeds: Linear
) -> Activation:
    heads = Heads(layer.heads, layer.kv_heads, layer.head_dim, 0, layer.softmax_scale)
    shape = (len(qkv), layer.heads * layer.head_dim)
    out = batch.room.pop() if batch.room else Activation(qkv.new_empty(shape))
    norms = [norm for norm in (layer.q_norm, layer.k_norm) if norm]
    settings = (heads, *(norm.eps for norm in norms))
    inputs = (qkv, cache, layer.rope, out.values, *(norm.gain for norm in norms))
    attend = partial(_attend_grouped, qkv, layer, heads, cache, batch, out)
    run_taped(batch.tapes, settings, inputs, attend)
    return out


def _attend_grouped(
    qkv: Tensor,
    layer: GroupedAttention,
    heads: Heads,
    cache: Tensor,
    batch: ForwardBatch,
    out: Activation,
) -> None:
    write_grouped(qkv, layer, cache, batch)
    parts, spans, first = divide(batch, heads)
    for trees, part in parts:
        attended = _attend(decode, qkv[part], heads, cache, batch, trees)
        merge_splits(attended, out.values[part])
    if spans:
        q = qkv.unflatten(1, (-1, layer.head_dim))[:, : layer.heads]
        entry = Entry.of(layer, qkv.dtype)
        works, workspace = _passes(entry, batch, spans, first, entry.channels, entry.channels)
        for work in works:
            entries = gather(cache, entry, batch, work, workspace)
            entries = entries.unflatten(1, (2, layer.kv_heads, -1))
            seen = Gathered(entries[:, 0], entries[:, 1], None)
            attend_chunks(q, seen, work, range(layer.heads), layer.softmax_scale, out, False)


def _attend(
    kernels: ModuleType, q: Tensor, heads: Heads, cache: Tensor, batch: ForwardBatch, trees: Trees
) -> Attended:
    """`kernels` is `decode`, or its like for one kind of GPU."""
    width = trees.masks.shape[1]
    if not (bundles := trees.bundles):
        own: KvSplits = kernels.attend_trees(q, heads, cache, batch, trees)
        return Attended(*own, trees.places, width)
    both: tuple[KvSplits, KvSplits] = kernels.attend_bundles(q, heads, cache, batch, bundles)
    places, shared_width = bundles.prefixes.places, bundles.prefixes.masks.shape[1]
    return Attended(*both[0], None, width, *both[1], places, shared_width)


def _latent_heads(layer: LatentAttention) -> Heads:
    rank, rotary = layer.kv_norm.gain.shape[0], layer.rope.shape[1]
    return Heads(layer.heads, 1, rank, rotary, layer.softmax_scale)


def _hopper_takes_latents(layer: LatentAttention, q: Tensor) -> bool:
    sizes = (layer.kv_norm.gain.shape[0], layer.rope.shape[1], q.element_size())
    return platform().has_gluon and sizes == (512, 64, 2)


def _hopper_takes_heads(layer: LatentAttention, q: Tensor) -> bool:
    sizes = (layer.nope_dim, layer.value_dim)
    return _hopper_takes_latents(layer, q) and sizes in ((128, 128), (192, 256))  # V3's and GLM's


def _passes(
    entry: Entry,
    batch: ForwardBatch,
    spans: tuple[Span, ...],
    first: int,
    width: int,
    least_width: int,
) -> tuple[list[Pass], Tensor]:
    """A key takes `width` of the workspace, or down to `least_width` if it has to.

    Even a short chunk takes room for the longest row, so the warm-up's peak holds for any prefix.
    """
    room, device = passes.WORKSPACE_BYTES // entry.dtype.itemsize, batch.slots.device
    longest = batch.page_table.shape[1] * batch.page_size + passes.TILE.value
    workspace = batch.slots.new_empty(max(room, longest * least_width), dtype=entry.dtype)
    return plan_passes(spans, first, room // width, device), workspace


def _expand(
    layer: LatentAttention,
    entry: Entry,
    cache: Tensor,
    batch: ForwardBatch,
    spans: tuple[Span, ...],
    first: int,
) -> Iterator[tuple[Pass, range, Gathered]]:
    """The keys and values of some chunks and heads at a time. Each overwrites the last."""
    up = dequantised(layer.kv_up, entry.dtype)
    rank, slot, head = entry.dim, entry.channels, layer.nope_dim + layer.value_dim
    works, workspace = _passes(entry, batch, spans, first, slot + len(up), slot + head)
    for work in works:
        entries = gather(cache, entry, batch, work, workspace)
        spare = workspace[entries.numel() :]
        at_once = len(spare) // (work.keys * head)
        for start in range(0, layer.heads, at_once):
            some = range(start, min(start + at_once, layer.heads))
            expanded = spare[: work.keys * len(some) * head].view(work.keys, -1)
            weights = up[start * head : some.stop * head].T
            launch_torch(_multiply, entries[:, :rank], weights, expanded)
            keys, values = expanded.unflatten(1, (-1, head)).tensor_split([layer.nope_dim], 2)
            yield work, some, Gathered(keys, values, entries[:, rank:])


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.mm(a, b, out=out)
