"""Trials of the ops that read weights: embedding, norms, matmuls and experts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.checks.trial import FP8_ROUNDING, ROUNDING, Trial, call_trial
from rorqual.ops.interface import Ops
from rorqual.ops.weights import Moe, Norm


def matrix_trials(inputs: Inputs, token_counts: Sequence[int]) -> Iterator[Trial]:
    model, rank, hidden = inputs.model, inputs.rank, inputs.model.hidden_size
    rounding = ROUNDING[inputs.dtype]
    matmul = FP8_ROUNDING if inputs.fp8 else rounding
    norm, table = inputs.norm(hidden), inputs.normal(len(rank.heads.of(model.vocab_size)), hidden)
    down = inputs.linear(model.q_lora_rank + inputs.entry.channels, hidden)
    out = inputs.linear(hidden, inputs.heads * (model.v_head_dim or model.head_dim))
    block = model.family.fp8_block
    width = len(rank.world.of(model.intermediate_size, block)) or block
    mlp, moe = inputs.mlp(width), inputs.moe() if model.n_routed_experts else None

    for tokens in token_counts:
        x, residual = inputs.normal(tokens, hidden), inputs.normal(tokens, hidden)
        mixed = Activation(inputs.normal(tokens, out.weight.shape[1]))
        yield call_trial("embed", 0, inputs.integers(-2, len(table) + 9, tokens), table, 3)
        yield call_trial("add_norm", rounding, x, residual, norm)
        yield call_trial("norm_linear", matmul, x, residual, norm, down)
        yield call_trial("linear", matmul, mixed, out)
        yield call_trial("mlp", 2 * matmul, Activation(x), mlp)
        yield call_trial("logits", rounding, x, table)
        if moe:
            live = inputs.integers(0, 9, tokens) < 8
            yield call_trial("moe", 2 * matmul, Activation(x), moe, live)
            if tokens == 1 and not model.v4:  # its norm also applies the router
                yield Trial("moe", partial(_normed_moe, x, norm, moe, live), 2 * matmul)
            if model.v4 and model.v4.num_hash_layers:
                choices = inputs.normal(9, model.n_routed_experts).topk(moe.router.top_k).indices
                fixed = replace(moe, router=replace(moe.router, bias=None, by_token=choices.int()))
                ids = inputs.integers(0, len(choices), tokens)
                yield call_trial("moe", 2 * matmul, Activation(x), fixed, live, ids)


def _normed_moe(x: Tensor, norm: Norm, layer: Moe, live: Tensor, ops: Ops) -> list[Tensor]:
    return [ops.moe(ops.add_norm(x, None, norm, layer)[0], layer, live)]
