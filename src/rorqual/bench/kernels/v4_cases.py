"""V4.1-Flash's own kernels, at the shapes of one --tp 8 rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import torch

from rorqual.bench.kernels.case import OURS, Call, Case, copies_for
from rorqual.config.attention import CompressedShape
from rorqual.config.layout import Layout
from rorqual.config.model import ModelConfig
from rorqual.config.rope import RopeConfig
from rorqual.config.v4 import STREAMS, LayerKind, V4Config
from rorqual.ops.batch import Activation
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.compressed.checks import Step
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.runtime.launch import platform
from rorqual.ops.streams.checks import random_mixer
from rorqual.ops.streams.twin import MIX
from rorqual.ops.weights import Moe

HIDDEN, WINDOW = 5120, 128
V41 = ModelConfig(
    architecture="DeepseekV41ForCausalLM",
    vocab_size=16160, hidden_size=HIDDEN, intermediate_size=288, num_hidden_layers=1,
    num_attention_heads=8, num_key_value_heads=1, head_dim=512, qk_rope_head_dim=64,
    rope=RopeConfig(), fp8=True, power_of_two_scales=True,
    n_routed_experts=384, num_experts_per_tok=6, moe_intermediate_size=288,
    scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True,
    index_n_heads=32, index_head_dim=128, index_topk=512,
    v4=V4Config(
        is_v41=True, window_rope_theta=10_000, sliding_window=WINDOW, o_groups=1, o_lora_rank=1024,
        swiglu_limit=10, expert_dtype="fp4", compress_ratios=(1,),
    ),
)  # fmt: skip
SELECTING = LayerKind(ratio=1, compresses=True, is_sparse=True, selects=True)
MATRICES = {"wq_a and wkv": (1792, HIDDEN), "wo_b": (HIDDEN, 1024), "engram": (25600, 6144)}
# Each is rows, their context, and their tokens. More than one is a chunk.
STEPS = [(1, 4096, 1), (1, 1 << 19, 1), (64, 4096, 1), (1, 0, 8192)]


def cases(counts: Sequence[int]) -> Iterator[Case]:
    for tokens in counts:
        yield from (_linear(name, tokens, *shape) for name, shape in MATRICES.items())
        yield from (_moe(tokens), _streams(tokens))
    for step in STEPS:
        yield _choose(*step)
    yield from (_attend(*step) for step in STEPS if step[1] <= 4096)


def _inputs() -> Inputs:
    device = torch.device("cuda" if torch.cuda.is_available() else "meta")
    return Inputs(V41, Layout().rank(0), device, torch.bfloat16, platform())


def _case(name: str, size: float, flops: int, prepare: Callable[[Inputs], Call]) -> Case:
    """Widened weights and entries are multiplied in bfloat16, so the floor is at its rate."""
    return Case(f"v4.1 {name}", round(size), flops, False, lambda: {OURS: prepare(_inputs())})


def _linear(name: str, tokens: int, outputs: int, width: int) -> Case:
    def prepare(inputs: Inputs) -> Call:
        layers = [inputs.linear(outputs, width) for _ in range(copies_for(outputs * width))]
        x = Activation(inputs.normal(tokens, width))
        return lambda i: KernelOps.linear(x, layers[i % len(layers)])

    size, title = outputs * width + 2 * tokens * (outputs + width), f"{name} {outputs}x{width}"
    return _case(f"{title}, {tokens} tokens", size, 2 * tokens * outputs * width, prepare)


@cache
def _experts() -> Moe:
    return _inputs().moe()


def _moe(tokens: int) -> Case:
    """Each call has its own router, so that it meets other experts than the last."""
    experts, picks = V41.n_routed_experts, V41.num_experts_per_tok
    expert, router = 3 * HIDDEN * V41.moe_intermediate_size, 2 * experts * HIDDEN
    size = experts * (1 - (1 - picks / experts) ** tokens) * expert * 17 / 32 + router

    def prepare(inputs: Inputs) -> Call:
        layer, x = _experts(), Activation(inputs.normal(tokens, HIDDEN))
        live = inputs.tensor([True] * tokens, torch.bool)
        layers = [
            replace(layer, router=replace(layer.router, weight=layer.router.weight.roll(shift, 0)))
            for shift in range(copies_for(round(size)))
        ]
        return lambda i: KernelOps.moe(x, layers[i % len(layers)], live)

    flops = tokens * (2 * picks * expert + router)
    return _case(f"moe with routing, {tokens} tokens", size, flops, prepare)


def _streams(tokens: int) -> Case:
    """What lies between two sublayers. The least is to read and write each stream once."""
    weights = 4 * MIX * STREAMS * HIDDEN

    def prepare(inputs: Inputs) -> Call:
        streams, output = inputs.normal(tokens, STREAMS, HIDDEN), inputs.normal(tokens, HIDDEN)
        mix, norm = inputs.normal(tokens, MIX, dtype=torch.float32), inputs.norm(HIDDEN)
        mixers = [random_mixer(inputs, MIX) for _ in range(copies_for(weights))]

        def call(i: int) -> object:
            written = KernelOps.write_streams(output, streams, mix)
            return KernelOps.read_streams(written, mixers[i % len(mixers)], mix, norm)

        return call

    size = weights + tokens * 4 * (STREAMS + 1) * HIDDEN
    return _case(f"hyper-connection, {tokens} tokens", size, tokens * weights // 2, prepare)


def _step(inputs: Inputs, rows: int, context: int, tokens: int) -> Step:
    if tokens == 1:
        return Step(inputs, [context] * rows)
    return Step(inputs, [], chunks=[(context, tokens)] * rows)


def _choose(rows: int, context: int, tokens: int) -> Case:
    """The whole op: encoding, scores and the top-k. The floor is that of the scores."""
    heads, dim = V41.index_n_heads, V41.index_head_dim
    size = rows * (context + tokens) * CompressedShape.INDEX_ROUNDING.entry_bytes(dim)

    def prepare(inputs: Inputs) -> Call:
        step = _step(inputs, rows, context, tokens)
        calls = [step.choose_arguments(SELECTING) for _ in range(min(copies_for(size), 8))]
        return lambda i: KernelOps.choose_entries(*calls[i % len(calls)])

    flops = rows * tokens * (2 * context + tokens + 1) * heads * dim
    return _case(f"choose entries, {rows}x{context}, {tokens} tokens", size, flops, prepare)


def _attend(rows: int, context: int, tokens: int) -> Case:
    """Its entries stay in the L2 cache, as they do for the layers that share them."""
    shape, seen = CompressedShape(V41, 1), WINDOW + V41.index_topk
    entry_bytes = WINDOW * shape.window_rounding.entry_bytes(
        V41.head_dim
    ) + V41.index_topk * shape.compressed_rounding.entry_bytes(V41.head_dim)
    size = rows * (entry_bytes + 4 * tokens * shape.heads * V41.head_dim)

    def prepare(inputs: Inputs) -> Call:
        arguments = _step(inputs, rows, context, tokens).attention_arguments(SELECTING)
        return lambda _: KernelOps.window_attention(*arguments)

    flops = 2 * rows * tokens * seen * shape.heads * shape.decode_channels
    return _case(f"attention, {rows}x{context}, {tokens} tokens", size, flops, prepare)
