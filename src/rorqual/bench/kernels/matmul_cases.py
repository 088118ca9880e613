"""Norms, matmuls and experts, at the shapes of V3 under TP 8 and of V2-Lite."""

from collections.abc import Iterator, Sequence
from functools import cache

import torch
import torch.nn.functional as F

from rorqual.bench.kernels.case import OURS, Call, Case, copies_for, installed
from rorqual.ops.batch import Activation
from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.moe import kernel as moe
from rorqual.ops.runtime.launch import platform
from rorqual.ops.weights import Linear, Mlp, Moe

# Each is outputs, inputs, and whether it is FP8. With DP attention a rank has all the heads.
MATRICES = {
    "v3 qkv_a": (2112, 7168, True),
    "v3 q_b": (3072, 1536, True),
    "v3 o": (7168, 2048, True),
    "v3 q_b, all heads": (24576, 1536, True),
    "v3 o, all heads": (7168, 16384, True),
    "v3 eh_proj": (7168, 14336, False),
    "v2-lite qkv_a": (3648, 2048, False),
    "v2-lite o": (2048, 2048, False),
}
HEADS = {"v3": (16160, 7168), "v2-lite": (102400, 2048)}
# Each is hidden size, width, and whether it is FP8.
MLPS = {"v3": (7168, 2304, True), "v2-lite": (2048, 10944, False)}
# Each is as above, then routed experts, top k, groups and shared experts.
MOES = {"v3": (7168, 256, True, 256, 8, 8, 1), "v2-lite": (2048, 1408, False, 64, 6, 1, 2)}
Q_RANK = 1536
MOST_LOGITS = 512  # rows


def cases(counts: Sequence[int]) -> Iterator[Case]:
    for tokens in counts:
        if tokens <= 256:  # first, so that kernels are tuned as they overlap in a model
            yield from (_layer(model, tokens) for model in MOES)
        yield _norm(tokens)
        for name, matrix in MATRICES.items():
            yield _linear(name, tokens, *matrix)
        for model in MLPS:
            yield _mlp(model, tokens, *MLPS[model])
            yield _moe(model, tokens)
            if tokens <= MOST_LOGITS:
                yield _logits(model, tokens, *HEADS[model])


def _random(fp8: bool) -> RandomWeights:
    device = torch.device("cuda" if torch.cuda.is_available() else "meta")
    return RandomWeights(device, fp8=platform().fp8_dtype if fp8 else None)


def _input(tokens: int, feeds: Linear) -> Activation:
    random, width = _random(False), feeds.weight.shape[-1]
    return KernelOps.add_norm(random.normal(tokens, width), None, random.norm(width), feeds)[0]


@cache
def _matrices(outputs: int, inputs: int, fp8: bool) -> list[Linear]:
    return [_random(fp8).linear(outputs, inputs) for _ in range(copies_for(outputs * inputs))]


@cache
def _experts(model: str) -> list[Moe]:
    hidden, width, fp8, experts, top_k, groups, shared = MOES[model]
    random = _random(fp8)
    return [random.moe(random.router(hidden, experts, top_k, groups), width, shared) for _ in "ab"]


def _in_turn(layers: Sequence[Linear], i: int) -> Linear:
    return layers[i % len(layers)]


def _norm(tokens: int) -> Case:
    def prepare() -> dict[str, Call]:
        random = _random(True)
        x, residual = random.normal(tokens, 7168), random.normal(tokens, 7168)
        norm, feeds = random.norm(7168), random.linear(128, 7168)
        calls: dict[str, Call] = {OURS: lambda _: KernelOps.add_norm(x, residual, norm, feeds)}
        if installed("flashinfer"):
            from flashinfer.norm import fused_add_rmsnorm

            calls["FlashInfer, no FP8"] = lambda _: fused_add_rmsnorm(x, residual, norm.gain)
        return calls

    return Case(f"v3 add_norm to FP8, {tokens} tokens", 9 * tokens * 7168, 0, False, prepare)


def _linear(name: str, tokens: int, outputs: int, inputs: int, fp8: bool) -> Case:
    def prepare() -> dict[str, Call]:
        layers = _matrices(outputs, inputs, fp8)
        x = _input(tokens, layers[0])
        return {OURS: lambda i: KernelOps.linear(x, _in_turn(layers, i)), **_peers(x, layers)}

    size = (outputs + tokens) * inputs * (1 if fp8 else 2) + 2 * tokens * outputs
    title = f"{name} {outputs}x{inputs}, {tokens} tokens"
    return Case(title, size, 2 * tokens * outputs * inputs, fp8, prepare)


def _peers(x: Activation, layers: list[Linear]) -> dict[str, Call]:
    if layers[0].scale is None:
        return {"cuBLAS": lambda i: F.linear(x.values, _in_turn(layers, i).weight)}
    if x.quantised is None or x.scale is None or platform().name != "sm90":
        return {}
    values, scale = x.quantised, x.scale.T

    def cublas(i: int) -> object:
        layer = _in_turn(layers, i)
        assert layer.scale is not None
        return torch._scaled_mm(
            values, layer.weight.T, scale, layer.scale.T, out_dtype=x.values.dtype
        )

    calls: dict[str, Call] = {"cuBLAS": cublas}
    if installed("deep_gemm"):
        from deep_gemm import fp8_gemm_nt

        out = x.values.new_empty((len(values), len(layers[0].weight)))
        pairs = [(layer.weight, layer.scale) for layer in layers]
        calls["DeepGEMM"] = lambda i: fp8_gemm_nt((values, scale), pairs[i % len(pairs)], out)
    return calls


def _mlp(model: str, tokens: int, hidden: int, width: int, fp8: bool) -> Case:
    def prepare() -> dict[str, Call]:
        ups, downs = _matrices(2 * width, hidden, fp8), _matrices(hidden, width, fp8)
        x = _input(tokens, ups[0])
        return {OURS: lambda i: KernelOps.mlp(x, Mlp(_in_turn(ups, i), _in_turn(downs, i)))}

    weights = 3 * hidden * width
    size = (weights + tokens * hidden) * (1 if fp8 else 2) + 2 * tokens * hidden
    return Case(f"{model} mlp, {tokens} tokens", size, 2 * tokens * weights, fp8, prepare)


def _moe(model: str, tokens: int) -> Case:
    hidden, width, fp8, experts, top_k, _, shared = MOES[model]

    def prepare() -> dict[str, Call]:
        layers = _experts(model)
        xs = [_input(tokens, layers[0].experts.gate_up) for _ in range(max(1, 16 // tokens))]
        live = torch.ones(tokens, dtype=torch.bool, device=xs[0].values.device)
        return {OURS: lambda i: moe.moe(xs[i // 2 % len(xs)], layers[i % 2], live)}

    hit = shared + experts * (1 - (1 - top_k / experts) ** tokens)
    size = 3 * hidden * width * hit * (1 if fp8 else 2) + 2 * hidden * (experts + 2 * tokens)
    flops = 6 * hidden * width * (top_k + shared) * tokens
    return Case(f"{model} moe with routing, {tokens} tokens", int(size), flops, fp8, prepare)


def _layer(model: str, tokens: int) -> Case:
    """All that a layer does but attend."""
    names = [name for part in ("qkv_a", "q_b", "o") if (name := f"{model} {part}") in MATRICES]

    def prepare() -> dict[str, Call]:
        down, *ups, out = (_matrices(*MATRICES[name]) for name in names)
        layers, random, hidden = _experts(model), _random(False), MOES[model][0]
        xs, mixed = random.normal(24, tokens, hidden).unbind(), _input(tokens, out[0])
        norm, q_norm = random.norm(hidden), random.norm(Q_RANK)
        live = torch.ones(tokens, dtype=torch.bool, device=random.device)

        def call(i: int) -> object:
            q, residual = KernelOps.norm_linear(xs[i % len(xs)], xs[0], norm, _in_turn(down, i))
            for up in ups:
                q, _ = KernelOps.norm_linear(q[:, :Q_RANK], None, q_norm, _in_turn(up, i))
            x, layer = KernelOps.linear(mixed, _in_turn(out, i)), layers[i % 2]
            normed, _ = KernelOps.add_norm(x, residual, norm, layer)
            return moe.moe(normed, layer, live), q

        return {OURS: call}

    parts = [_moe(model, tokens), *(_linear(name, tokens, *MATRICES[name]) for name in names)]
    size, flops = sum(part.bytes for part in parts), sum(part.flops for part in parts)
    return Case(f"{model} layer but attention, {tokens} tokens", size, flops, parts[0].fp8, prepare)


def _logits(model: str, tokens: int, vocabulary: int, hidden: int) -> Case:
    def prepare() -> dict[str, Call]:
        head = _matrices(vocabulary, hidden, False)[0]
        x = _input(tokens, head).values
        return {
            OURS: lambda _: KernelOps.logits(x, head.weight),
            "cuBLAS": lambda _: torch.mm(x, head.weight.T, out_dtype=torch.float32),
        }

    size = 2 * vocabulary * (hidden + 2 * tokens)
    flops = 2 * tokens * vocabulary * hidden
    return Case(f"{model} logits, {tokens} tokens", size, flops, False, prepare)
