"""Products compile for every target, and never again once warmed up."""

import re

import pytest
import torch

from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.moe import kernel as moe
from rorqual.ops.runtime.launch import compile_only, platform
from rorqual.ops.runtime.platform import Platform
from tests.kernels.test_machine_code import UNTUNED, assert_sound

META = torch.device("meta")


def run_layer(random, tokens):
    x, norm = random.normal(tokens, 7168), random.norm(7168)
    layer = random.moe(random.router(7168, 256, 8, groups=8), 256, 1)
    KernelOps.norm_linear(x, x, norm, random.linear(2112, 7168))
    normed, _ = KernelOps.add_norm(x, x, norm, layer.experts.gate_up)
    moe.moe(normed, layer, torch.empty(tokens, dtype=torch.bool, device=META))


def compiled(target, counts):
    with compile_only(Platform.named(target)) as report:
        for tokens in counts:
            run_layer(RandomWeights(META, fp8=platform().fp8_dtype), tokens)
    return report


@pytest.mark.parametrize(
    "target",
    [
        "sm90",
        "gfx942",
        *(pytest.param(target, marks=pytest.mark.slow) for target in ("sm80", "sm100", "gfx950")),
    ],
)
def test_a_v3_layer_compiles_and_fits(target):
    report = compiled(target, [1, 4096])
    assert len(report) > 10
    assert [row for row in report if row.error] == []
    if target in UNTUNED:
        assert_sound(report, target, "_matmul_portable")


@pytest.mark.parametrize(("warmed", "met"), [(32, [17, 31]), (4096, [2049, 3001])])
def test_counts_up_to_a_power_of_two_need_no_other_kernels(warmed, met):
    assert len(compiled("sm90", [warmed, *met])) == len(compiled("sm90", [warmed]))


def test_weights_that_are_read_once_are_copied_with_a_hint():
    hinted = {}
    for row in compiled("sm90", [8, 4096]):
        if copies := re.findall(r"cp\.async\.bulk\.tensor\S*", row.kernel.asm["ptx"]):
            share = sum(copy.endswith(".L2::cache_hint") for copy in copies) / len(copies)
            hinted.setdefault(row.name, set()).add(share)
    assert hinted == {
        "_matmul_resident": {1},
        "_gate_up_hopper": {1},
        "_down_hopper": {1},
        "_matmul_hopper": {0, 0.5},  # a dense matrix, and experts with one block or several
    }
