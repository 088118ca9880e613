"""Runs every op's trials."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from rorqual.config.layout import Rank
from rorqual.config.model import ModelConfig
from rorqual.config.tree_shape import TreeShape
from rorqual.ops.attention.checks import attention_trial, write_trial
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.checks.trial import Trial
from rorqual.ops.compressed.checks import compressed_trials
from rorqual.ops.matmul.checks import matrix_trials
from rorqual.ops.parcels.checks import parcel_trials
from rorqual.ops.sampling.checks import propose_trial, sample_trial
from rorqual.ops.sparse.checks import sparse_trials
from rorqual.ops.streams.checks import stream_trials
from rorqual.ops.trees.checks import tree_trials
from rorqual.protocol.plan import Bundle


class Check(NamedTuple):
    op: str
    error: float  # the worst over the op's trials
    tolerance: float
    ok: bool


def check_ops(
    model: ModelConfig,
    rank: Rank,
    device: torch.device,
    dtype: torch.dtype,
    fp8_cache: bool = False,
) -> list[Check]:
    """One check for each op that the model uses."""
    from rorqual.ops.kernel_ops import KernelOps  # needs Triton

    checks: dict[str, Check] = {}
    for trial in all_trials(Inputs(model, rank, device, dtype, fp8_cache=fp8_cache)):
        error = trial.error(KernelOps())
        check = Check(trial.op, error, trial.tolerance, error <= trial.tolerance)
        checks[trial.op] = max(
            check, checks.get(trial.op, check), key=lambda c: (not c.ok, c.error)
        )
    return list(checks.values())


def all_trials(inputs: Inputs) -> Iterator[Trial]:
    yield from matrix_trials(inputs, (1, 4, 40, 300))
    if inputs.rank.all_to_all:
        yield from parcel_trials(inputs, (1, 40, 300))
    if inputs.model.v4:
        yield from compressed_trials(inputs)
        yield from stream_trials(inputs, (1, 40))
    else:
        yield from _attention_trials(inputs)
    yield sample_trial(inputs, trees=14, nodes=3)
    yield propose_trial(inputs, trees=6, topk=3)
    yield from tree_trials(inputs, TreeShape(3, 3, 8))


def _attention_trials(inputs: Inputs) -> Iterator[Trial]:
    from rorqual.ops.runtime.launch import platform  # needs Triton

    # A server that launches no bundles must not be refused for them.
    if inputs.model.family.attention != "sparse_mla" and not platform().invariant:
        bundled = inputs.batch([9, 200, 128, 333, None, None], nodes=4, bundles=[Bundle(1, 3, 2)])
        yield attention_trial(inputs, *bundled)
    for batch, cache in (
        inputs.batch([700]),
        inputs.batch([0, 63, None, 64, 1500, 9], nodes=4),
        inputs.batch([130, 5], nodes=2, chunks=[(300, 7), (0, 200), (333, 140)]),
    ):
        yield attention_trial(inputs, batch, cache)
    if inputs.model.family.attention != "gqa":
        yield write_trial(inputs, batch, cache)
    if inputs.model.family.attention == "sparse_mla":
        yield from sparse_trials(inputs)
