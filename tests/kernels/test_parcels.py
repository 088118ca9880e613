"""The kernels at either end of an all-to-all exchange."""

import pytest
import torch

from rorqual.config.layout import AllToAll, Layout
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.parcels.checks import parcel_trials, random_spread
from rorqual.ops.runtime import launch
from rorqual.ops.runtime.platform import Platform
from tests.kernels.trials import POCKET_R1, V3, assert_matches, changed

SMALL = changed(POCKET_R1, moe_intermediate_size=128)
ODD = changed(POCKET_R1, fp8=False, hidden_size=72, moe_intermediate_size=40, n_shared_experts=2)


def inputs_for(model, device, ranks, by_pick, platform=None, redundant=2):
    rank = Layout(ranks, ranks, ranks, all_to_all=AllToAll(0, by_pick, redundant)).rank(1)
    return Inputs(model, rank, device, torch.bfloat16, platform)


@pytest.mark.parametrize(
    ("model", "ranks", "by_pick", "tokens", "redundant"),
    [(SMALL, 3, False, 6, 2), (SMALL, 8, True, 1, 0), (ODD, 8, False, 3, 0), (ODD, 3, True, 3, 9)],
)
def test_the_kernels_match_their_twins(device, model, ranks, by_pick, tokens, redundant):
    inputs = inputs_for(model, device, ranks, by_pick, redundant=redundant)
    for trial in parcel_trials(inputs, [tokens]):
        assert_matches(trial)


def test_a_rank_that_gets_no_parcel_returns_no_result(device):
    layer = random_spread(inputs_for(SMALL, device, 8, by_pick=False))
    x = layer.local.router.weight[:1]
    picks = KernelOps.pick_experts(x, layer.local, torch.zeros(1, dtype=torch.bool, device=device))
    parcels, places = KernelOps.pack(x, *picks, layer)
    results = KernelOps.run_parcels(parcels[:0], layer, 2)
    assert results.shape == (0, SMALL.hidden_size)
    assert torch.equal(KernelOps.sum_results(results, places), torch.zeros_like(x))


@pytest.mark.parametrize("by_pick", [False, True])
def test_they_match_at_v3s_width(gpu, by_pick):
    for trial in parcel_trials(inputs_for(V3, gpu, 32, by_pick), [1, 40, 300]):
        assert_matches(trial)


def compiled(target, steps, by_pick=False):
    """Each step is a rank's tokens, and how many parcels reach it."""
    platform, ops = Platform.named(target), KernelOps()
    inputs = inputs_for(V3, torch.device("meta"), 8, by_pick, platform)
    layer = random_spread(inputs)
    with launch.compile_only(platform) as report:
        for tokens, arrived in steps:
            x, live = inputs.normal(tokens, V3.hidden_size), inputs.integers(0, 9, tokens) < 8
            parcels, places = ops.pack(x, *ops.pick_experts(x, layer.local, live), layer)
            arriving = parcels.new_empty(arrived, parcels.shape[1])
            ops.sum_results(ops.run_parcels(arriving, layer, 8 * len(parcels)), places)
    return report


@pytest.mark.slow
@pytest.mark.parametrize("by_pick", [False, True])
@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942", "gfx950"])
def test_they_compile_and_fit(target, by_pick, monkeypatch):
    monkeypatch.setattr(launch, "_invariant", by_pick)
    report = compiled(target, [(1, 8), (512, 2000)], by_pick)
    assert {"_pack", "_unpack_values", "_unpack_picks"} < {row.name for row in report}
    assert [row for row in report if row.error] == []


@pytest.mark.slow
def test_the_routing_calls_for_no_other_kernels():
    others = [(4, arrived) for arrived in (0, 1, 7, 16)]
    assert len(compiled("sm90", [(4, 32), *others])) == len(compiled("sm90", [(4, 32)]))
