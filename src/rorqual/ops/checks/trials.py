"""Calls that reach every op, and how far two implementations' results may differ."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.core.layout import Rank
from rorqual.core.model_config import FP8_BLOCK, ModelConfig
from rorqual.core.plan import FAULT, NO_TOKEN, NULL_ROW
from rorqual.core.tree import PLAIN, TreeShape
from rorqual.ops.batch import Activation, Batch
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.interface import Ops
from rorqual.ops.state import Candidates, Frontier

_ROUNDING = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_FP8_ROUNDING = 4e-2  # of one quantisation that only one side makes, or makes differently


class Check(NamedTuple):
    op: str
    error: float  # the worst over the op's trials
    tolerance: float
    ok: bool


class Trial(NamedTuple):
    op: str
    run: Callable[[Ops], Sequence[Tensor]]  # works on copies; gives results and what it changed
    tolerance: float

    def error(self, ops: Ops) -> float:
        pairs = zip(self.run(ops), self.run(Ops()), strict=True)
        return max(relative_error(actual, expected) for actual, expected in pairs)


def check_ops(
    model: ModelConfig, rank: Rank, device: torch.device, dtype: torch.dtype
) -> list[Check]:
    """One check for each op that the model uses."""
    from rorqual.ops.kernels.interface import KernelOps  # needs Triton

    checks: dict[str, Check] = {}
    for trial in all_trials(Inputs(model, rank, device, dtype)):
        error = trial.error(KernelOps())
        check = Check(trial.op, error, trial.tolerance, error <= trial.tolerance)
        checks[trial.op] = max(
            check, checks.get(trial.op, check), key=lambda c: (not c.ok, c.error)
        )
    return list(checks.values())


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """For integers, the share that differ. NaN is right only where it is expected."""
    if actual.shape != expected.shape or not torch.equal(actual.isnan(), expected.isnan()):
        return float("inf")
    if not expected.is_floating_point():
        return float((actual != expected).float().mean())
    actual, expected = actual.float().nan_to_num(0), expected.float().nan_to_num(0)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def all_trials(inputs: Inputs) -> Iterator[Trial]:
    yield from matrix_trials(inputs, (1, 4, 40, 300))
    for batch, cache in (
        inputs.batch([700]),
        inputs.batch([0, 63, None, 64, 1500, 9], nodes=4),
        inputs.batch([130, 5], nodes=2, chunks=[(300, 7), (0, 200), (333, 140)]),
    ):
        yield attention_trial(inputs, batch, cache)
    if inputs.model.uses_mla:
        yield write_trial(inputs, batch, cache)
    yield sample_trial(inputs, trees=14, nodes=3)
    yield propose_trial(inputs, trees=6, topk=3)
    yield from tree_trials(inputs, TreeShape(3, 3, 8))


def matrix_trials(inputs: Inputs, token_counts: Sequence[int]) -> Iterator[Trial]:
    model, rank, hidden = inputs.model, inputs.rank, inputs.model.hidden_size
    rounding = _ROUNDING[inputs.dtype]
    product = _FP8_ROUNDING if inputs.fp8 else rounding
    norm, table = inputs.norm(hidden), inputs.normal(len(rank.heads.of(model.vocab_size)), hidden)
    down = inputs.linear(model.q_lora_rank + inputs.cache_width, hidden)
    out = inputs.linear(hidden, inputs.heads * (model.v_head_dim or model.head_dim))
    width = len(rank.world.of(model.intermediate_size, FP8_BLOCK)) or FP8_BLOCK
    mlp, moe = inputs.mlp(width), inputs.moe() if model.n_routed_experts else None

    def trial(op: str, tolerance: float, *args: object) -> Trial:
        def run(ops: Ops) -> Sequence[Tensor]:
            results = getattr(ops, op)(*args)
            results = results if isinstance(results, tuple) else [results]
            return [r.values if isinstance(r, Activation) else r for r in results]

        return Trial(op, run, tolerance)

    for tokens in token_counts:
        x, residual = inputs.normal(tokens, hidden), inputs.normal(tokens, hidden)
        mixed = Activation(inputs.normal(tokens, out.weight.shape[1]))
        yield trial("embed", 0, inputs.integers(-2, len(table) + 9, tokens), table, 3)
        yield trial("add_norm", rounding, x, residual, norm)
        yield trial("norm_linear", product, x, residual, norm, down)
        yield trial("linear", product, mixed, out)
        yield trial("mlp", 2 * product, Activation(x), mlp)
        yield trial("logits", rounding, x, table)
        if moe:
            yield trial("moe", 2 * product, Activation(x), moe, inputs.integers(0, 9, tokens) < 8)


def attention_trial(inputs: Inputs, batch: Batch, cache: Tensor) -> Trial:
    model, tokens = inputs.model, len(batch.positions)
    positions = batch.page_table.shape[1] * batch.page_size
    feeds = inputs.linear(FP8_BLOCK, inputs.heads * (model.v_head_dim or model.head_dim))
    query = inputs.heads * (model.qk_nope_head_dim + model.qk_rope_head_dim or model.head_dim)
    projected = inputs.normal(tokens, query + inputs.cache_width)
    projected[:, :query] *= 2  # so that a few keys stand out
    op = "latent_attention" if model.uses_mla else "grouped_attention"
    layer = getattr(inputs, op)(positions)

    def run(ops: Ops) -> Sequence[Tensor]:
        x, written = projected.clone(), cache.clone()
        parts = x.tensor_split([query], 1) if model.uses_mla else [x]
        mixed = getattr(ops, op)(*parts, layer, written, batch, feeds)
        return [_dequantised(mixed), written]

    return Trial(op, run, _FP8_ROUNDING if inputs.fp8 else 2 * _ROUNDING[inputs.dtype])


def write_trial(inputs: Inputs, batch: Batch, cache: Tensor) -> Trial:
    layer = inputs.latent_attention(batch.page_table.shape[1] * batch.page_size)
    kv = inputs.normal(len(batch.positions), inputs.cache_width)

    def run(ops: Ops) -> Sequence[Tensor]:
        written = cache.clone()
        ops.write_latent(kv, layer, written, batch)
        return [written, written[batch.slots]]

    return Trial("write_latent", run, _ROUNDING[inputs.dtype])


def sample_trial(inputs: Inputs, trees: int, nodes: int) -> Trial:
    table, masks = inputs.sampling_table(trees), inputs.token_masks(trees * nodes)
    logits = _logits(inputs, trees * nodes)
    logits[:, :3] += 6  # the trees' own tokens, whose penalties depend on the path
    rows, context = inputs.tensor(range(trees)).flip(0), inputs.integers(0, 200, trees)
    tree = inputs.trees(trees, nodes)
    return Trial("sample", lambda ops: [ops.sample(logits, rows, context, tree, table, masks)], 0)


def propose_trial(inputs: Inputs, trees: int, topk: int) -> Trial:
    table, logits = inputs.sampling_table(trees), _logits(inputs, trees * topk)
    rows, context = inputs.tensor(range(trees)).flip(0), inputs.integers(0, 200, trees)
    return Trial("propose", lambda ops: ops.propose(logits, rows, context, 2, topk, table), 1e-4)


def tree_trials(inputs: Inputs, shape: TreeShape, page_size: int = 4) -> Iterator[Trial]:
    """Each op starts from what the twins before it gave."""
    rows = inputs.tensor([3, NULL_ROW, 1, 4, 2, NULL_ROW])
    table = inputs.row_table([5, 0, 70, 31], shape.headroom, page_size)
    count, sampling = len(rows), inputs.sampling_table(5)
    passes = []
    for depth in range(shape.steps):
        size = (count, shape.topk if depth else 1, shape.topk)
        passes.append((inputs.integers(0, 2, *size), inputs.integers(-3, 1, *size).float()))

    def grow(ops: Ops) -> list[Tensor]:
        empty = rows.new_empty((count, shape.candidates))
        candidates = Candidates(empty, empty.float(), empty.clone())
        frontiers: list[Frontier] = []
        for depth, children in enumerate(passes, 1):
            frontiers.append(
                ops.branch(candidates, frontiers[-1] if frontiers else None, depth, *children)
            )
        return [*candidates, *(field for frontier in frontiers for field in frontier)]

    yield Trial("branch", grow, 0)
    candidates = Candidates(*grow(Ops())[:3])
    yield Trial("prune", lambda ops: ops.prune(table, rows, None, PLAIN), 0)
    yield Trial("prune", lambda ops: ops.prune(table, rows, candidates, shape), 0)
    tree = Ops.prune(table, rows, candidates, shape)
    yield Trial("place", lambda ops: ops.place(table, rows, tree.depths, 1), 0)

    def accept(sampled: Tensor, ops: Ops) -> list[Tensor]:
        after, counted = deepcopy((table, sampling))
        emitted = rows.new_empty((count, shape.longest_run))
        accepted = ops.accept(after, counted, rows, tree, sampled, emitted)
        return [*accepted, emitted, after.lengths, after.pending, counted.counts]

    sampled = inputs.integers(0, 2, count, shape.nodes)
    cut_short = sampled.clone()
    cut_short[0, 1:], cut_short[2, 0], cut_short[3, 0], cut_short[4, 1:] = [FAULT, NO_TOKEN] * 2
    yield Trial("accept", partial(accept, sampled), 0)
    yield Trial("accept", partial(accept, cut_short), 0)
    path = accept(sampled, Ops())[0]
    cache = inputs.normal(2, (table.page_table.numel() + 1) * page_size, inputs.cache_width)

    def compact(ops: Ops) -> list[Tensor]:
        moved = cache.clone()
        ops.compact(moved, table, rows, table.lengths[rows], path)
        return [moved]

    yield Trial("compact", compact, 0)


def _logits(inputs: Inputs, rows: int) -> Tensor:
    vocab = inputs.model.vocab_size
    return (2 * inputs.normal(rows, vocab + 16, dtype=torch.float32))[:, :vocab]


def _dequantised(x: Activation) -> Tensor:
    if x.quantised is None or x.scale is None:
        return x.values
    return (x.quantised.float() * x.scale.T.repeat_interleave(FP8_BLOCK, 1))[: len(x.values)]
