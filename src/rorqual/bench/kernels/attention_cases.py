"""Attention and sampling at V3's shapes: 16 heads under TP 8, and all 128 with DP attention.

Our attention is the whole op, with RoPE, the cache write and both halves of the up-projection.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.bench.kernels.case import OURS, Call, Case, copies_for, installed
from rorqual.config.cache import CacheFormat
from rorqual.config.layout import Rank, Shard
from rorqual.config.model import ModelConfig
from rorqual.config.rope import RopeConfig
from rorqual.ops import state
from rorqual.ops.attention import kernel as attention
from rorqual.ops.batch import ForwardBatch
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.runtime.launch import platform
from rorqual.ops.sampling import kernel as sampling
from rorqual.protocol.plan import Bundle, bundle_size

RANK, ROTARY, DIM = 512, 64, 128
V3 = ModelConfig(
    architecture="DeepseekV3ForCausalLM",
    vocab_size=129280, hidden_size=7168, intermediate_size=18432,
    num_hidden_layers=61, num_attention_heads=128, num_key_value_heads=128, head_dim=56,
    rope=RopeConfig(), fp8=True,
    kv_lora_rank=RANK, qk_nope_head_dim=DIM, qk_rope_head_dim=ROTARY, v_head_dim=DIM,
)  # fmt: skip
# Each is heads, trees, their context, and their tokens.
DECODES = [
    *((16, 1, context, nodes) for nodes in (1, 4) for context in (256, 4096, 32768)),
    *((16, trees, context, 1) for context in (1150, 4096) for trees in (32, 128)),
    *((16, trees, 4096, 4) for trees in (32, 128)),
    *((128, trees, 4096, 1) for trees in (1, 32, 128)),
    (128, 32, 4096, 4),
]
# The same, each timed with both kinds of cache.
LONG_DECODES = [(16, 1, 65536, 1), (16, 16, 16384, 1), (16, 16, 16384, 4), (128, 16, 16384, 1)]
# Each is trees, their context, their tokens, and how much of the context they all share.
SHARED_DECODES = [
    *((16, 28672, nodes, 12288) for nodes in (1, 2)),
    (64, 9216, 1, 8192),
    (8, 66560, 1, 65536),
]
# Each is heads, chunks, their prefix, and their length.
PREFILLS = [
    (16, 1, 0, 8192),
    (16, 8, 0, 1024),
    (128, 1, 0, 4096),
    (16, 32, 4096, 32),
    *((16, 1, 32768, length) for length in (64, 128, 192, 512, 2048)),
    (16, 1, 131072, 1024),
]
# Each is the temperature and top-p.
SAMPLINGS = {"greedy": (0.0, 1.0), "temperature 0.6": (0.6, 1.0), "top-p 0.95": (0.6, 0.95)}


def cases() -> Iterator[Case]:
    yield from (_decode(*shape) for shape in DECODES)
    yield from (_decode(*shape, fp8) for shape in LONG_DECODES for fp8 in (False, True))
    yield from (_shared_decode(*shape) for shape in SHARED_DECODES)
    yield from (_prefill(*shape) for shape in PREFILLS)
    yield from (_sample(mode, rows) for mode in SAMPLINGS for rows in (1, 128))


def _inputs(heads: int, fp8_cache: bool = False) -> Inputs:
    device = torch.device("cuda" if torch.cuda.is_available() else "meta")
    rank = Rank(heads=Shard(0, V3.num_attention_heads // heads))
    return Inputs(V3, rank, device, torch.bfloat16, platform(), fp8_cache)


def _ours(inputs: Inputs, batch: ForwardBatch, caches: list[Tensor]) -> Call:
    tokens, heads = len(batch.positions), inputs.heads
    layer = inputs.latent_attention(batch.page_table.shape[1] * batch.page_size)
    layers = [replace(layer, kv_up=inputs.linear(heads * 2 * DIM, RANK)) for _ in caches]
    q, kv = inputs.normal(tokens, heads * (DIM + ROTARY)), inputs.normal(tokens, RANK + ROTARY)
    feeds, copies = inputs.linear(DIM, heads * DIM), len(caches)
    return lambda i: attention.latent_attention(
        q, kv, layers[i % copies], caches[i % copies], batch, feeds
    )


def _decode(heads: int, trees: int, context: int, nodes: int, fp8_cache: bool = False) -> Case:
    keys = trees * (context + nodes)
    entry = CacheFormat(fp8=fp8_cache).latent(RANK, ROTARY)
    size = keys * entry.entry_bytes + heads * 2 * DIM * RANK

    def prepare() -> dict[str, Call]:
        inputs = _inputs(heads, fp8_cache)
        batch, first = inputs.batch([context] * trees, nodes)
        caches = [inputs.cache(len(first)) for _ in range(copies_for(size))]
        calls = {OURS: _ours(inputs, batch, caches)}
        if installed("flashinfer") and not fp8_cache:
            calls["FlashInfer, attention alone"] = _flashinfer(
                inputs, batch, caches, context, nodes
            )
        return calls

    flops = 2 * heads * nodes * (keys * (2 * RANK + ROTARY) + trees * 2 * DIM * RANK)
    name = f"mla decode, {heads} heads, {trees}x{context}, {nodes} tokens"
    return Case(name + ", FP8 cache" * fp8_cache, size, flops, False, prepare)


def _shared_decode(trees: int, context: int, nodes: int, shared: int) -> Case:
    heads, page = 16, 64
    size = (trees * (context - shared) + shared) * 2 * (RANK + ROTARY)

    def prepare() -> dict[str, Call]:
        inputs, each = _inputs(heads), bundle_size(heads * nodes)
        bundles = [Bundle(first, each, shared // page) for first in range(0, trees, each)]
        batch, first = inputs.batch([context] * trees, nodes, page_size=page, bundles=bundles)
        prefixes = batch.page_table[1:, : shared // page]
        prefixes[1:] = prefixes[0]
        caches = [inputs.cache(len(first)) for _ in range(copies_for(size))]
        assert batch.trees
        apart = replace(batch, trees=replace(batch.trees, bundles=None))
        return {OURS: _ours(inputs, batch, caches), "unbundled": _ours(inputs, apart, caches)}

    flops = 2 * heads * nodes * trees * (context * (2 * RANK + ROTARY) + 2 * DIM * RANK)
    name = f"mla decode, {heads} heads, {trees}x{context} sharing {shared}, {nodes} tokens"
    return Case(name, size, flops, False, prepare)


def _flashinfer(
    inputs: Inputs, batch: ForwardBatch, caches: list[Tensor], context: int, nodes: int
) -> Call:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    table = batch.page_table[1:]
    q = inputs.normal(len(table) * nodes, inputs.heads, RANK + ROTARY).tensor_split([RANK], -1)

    @cache
    def planned() -> BatchMLAPagedAttentionWrapper:
        wrapper = BatchMLAPagedAttentionWrapper(table.new_zeros(128 << 20, dtype=torch.uint8))
        starts = inputs.tensor(range(len(table) + 1))
        wrapper.plan(
            starts * nodes, starts * table.shape[1], table.flatten(),
            inputs.tensor([context + nodes] * len(table)), inputs.heads, RANK, ROTARY,
            batch.page_size, True, (DIM + ROTARY) ** -0.5, inputs.dtype, inputs.dtype,
        )  # fmt: skip
        return wrapper

    pages = [c.unflatten(0, (-1, batch.page_size)).tensor_split([RANK], -1) for c in caches]
    return lambda i: planned().run(*q, *pages[i % len(pages)])


def _prefill(heads: int, chunks: int, prefix: int, length: int) -> Case:
    def prepare() -> dict[str, Call]:
        inputs = _inputs(heads)
        batch, first = inputs.batch(chunks=[(prefix, length)] * chunks)
        calls = {OURS: _ours(inputs, batch, [first])}
        if not prefix:
            q, k, v = (inputs.normal(chunks, heads, length, DIM + r) for r in (ROTARY, ROTARY, 0))
            calls["torch, attention alone"] = lambda _: F.scaled_dot_product_attention(
                q, k, v, is_causal=True
            )
            calls["torch, expanding too"] = _torch_prefill(inputs, chunks, length)
        return calls

    tokens, pairs = chunks * length, chunks * length * (2 * prefix + length + 1) // 2
    size = 2 * (chunks * prefix + tokens) * (RANK + ROTARY) + tokens * heads * (
        3 * DIM + 2 * ROTARY
    )
    flops = 2 * heads * (pairs * (2 * DIM + ROTARY) + tokens * 2 * DIM * RANK)
    name = f"mla prefill, {heads} heads, {chunks}x{length} after {prefix}"
    return Case(name, size, flops, False, prepare)


def _torch_prefill(inputs: Inputs, chunks: int, length: int) -> Call:
    """From latents, as ours is, but without RoPE, the cache write and quantising."""
    heads = inputs.heads
    q = inputs.normal(chunks, length, heads, DIM + ROTARY)
    latent, rotary = inputs.normal(chunks, length, RANK + ROTARY).tensor_split([RANK], -1)
    up = inputs.normal(heads * 2 * DIM, RANK) * RANK**-0.5

    def call(_: int) -> Tensor:
        k, v = F.linear(latent, up).unflatten(2, (heads, -1)).chunk(2, 3)
        k = torch.cat([k, rotary[:, :, None].expand(-1, -1, heads, -1)], 3)
        return F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
        )

    return call


def _sample(mode: str, count: int) -> Case:
    def prepare() -> dict[str, Call]:
        inputs = _inputs(16)
        table, masks = inputs.sampling_table(count), inputs.token_masks(count)
        table.floats[:, state.TEMPERATURE], table.floats[:, state.TOP_P] = SAMPLINGS[mode]
        table.floats[:, state.MIN_P] = table.ints[:, state.TOP_K :] = masks.active[:] = 0
        logits = 3 * inputs.normal(count, V3.vocab_size, dtype=torch.float32)
        rows, tree = inputs.tensor(range(count)), inputs.trees(count, 1)
        contexts = inputs.integers(0, 4096, 64, count)  # so that each call has its own noise
        return {OURS: lambda i: sampling.sample(logits, rows, contexts[i % 64], tree, table, masks)}

    return Case(f"sample, {mode}, {count} rows", 4 * count * V3.vocab_size, 0, False, prepare)
