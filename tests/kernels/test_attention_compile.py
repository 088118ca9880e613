"""Attention, sampling and trees compile for every target, and never again once warmed up."""

import subprocess

import pytest
import torch
from triton import knobs

from rorqual.bench.kernels import attention_cases
from rorqual.bench.kernels.case import OURS
from rorqual.ops.attention.checks import attention_trial
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.runtime import launch
from rorqual.ops.runtime.platform import Platform
from tests.kernels.trials import V3, V3_SHARD, dense, inputs_for

QWEN3 = dense("Qwen3", 32, 8, 128)
MIXED = {"contexts": [5], "chunks": [(9, 1), (0, 200)]}


def compiled(target, model, steps, fp8_cache=False):
    platform = Platform.named(target)
    inputs = inputs_for(model, torch.device("meta"), torch.bfloat16, platform, fp8_cache)
    with launch.compile_only(platform) as report:
        for step in steps:
            attention_trial(inputs, *inputs.batch(**step)).run(KernelOps())
    return report


@pytest.fixture
def only_counting(monkeypatch):
    monkeypatch.setattr(launch, "_check", lambda kernel, *_: kernel.__name__)


# The doctor's tests compile MLA, the sampler and the trees for every target.
@pytest.mark.parametrize("target", ["sm80", "gfx942"])
def test_grouped_attention_compiles_and_fits(target):
    report = compiled(target, QWEN3, [MIXED])
    assert len(report) == 8
    assert [row for row in report if row.error] == []


@pytest.mark.parametrize("target", ["sm90", "sm100"])
@pytest.mark.parametrize("model", [V3_SHARD, V3, QWEN3], ids=["v3-shard", "v3", "qwen3"])
def test_no_length_or_count_needs_a_kernel_that_warming_up_missed(only_counting, target, model):
    warm_up = [{"contexts": [0] * trees} for trees in (1, 2, 4, 8, 16, 32)]
    warm_up += [{"chunks": [(0, 1)]}, {"contexts": [0], "chunks": [(1, 1)]}]
    traffic = [{"contexts": [100_000] * trees} for trees in (1, 3, 17)]
    traffic += [
        {"contexts": [7] * 3, "chunks": [(500, 3), (0, 64), (77, 999)]},
        {"contexts": [7] * 19, "chunks": [(131_072, 8192), (50_000, 65)]},
    ]
    assert compiled(target, model, warm_up + traffic) == compiled(target, model, warm_up)


def test_hopper_overlaps_the_products_of_portable_flash_attention(monkeypatch):
    """Where it cannot, the assembler waits after each, and only says so in a note."""
    check = launch._check
    monkeypatch.setattr(launch, "_check", lambda k, *a: k.__name__ == "_flash" and check(k, *a))
    (flash,) = filter(None, compiled("sm90", QWEN3, [{"chunks": [(0, 200)]}]))
    command = [knobs.nvidia.cuobjdump.path, "-sass", flash.kernel.metadata_group["_flash.cubin"]]
    code = subprocess.check_output(command, text=True)
    assert 0 < 4 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA")


def test_every_benchmark_case_launches(only_counting):
    with launch.compile_only(Platform.named("sm90")) as report:
        for case in attention_cases.cases():
            if "128x" not in case.name:  # slow to set up, and no different
                case.prepare()[OURS](0)
    assert {"_absorb", "_gather", "_summarise"} < set(report)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize(("invariant", "fp8_cache"), [(False, True), (True, False), (True, True)])
def test_the_fp8_cache_and_fixed_splits_compile_and_fit(target, invariant, fp8_cache):
    launch.keep_batch_invariant(invariant)
    try:
        report = compiled(target, V3_SHARD, [MIXED], fp8_cache)
    finally:
        launch.keep_batch_invariant(False)
    assert report
    assert [row for row in report if row.error] == []
