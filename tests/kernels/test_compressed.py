"""The kernels of DeepSeek-V4 and V4.1."""

from dataclasses import replace

import pytest
import torch

from rorqual.bench.kernels import v4_cases
from rorqual.bench.kernels.case import OURS
from rorqual.config.cache import Rounding
from rorqual.config.deployment import Deployment
from rorqual.config.layout import AllToAll, Layout
from rorqual.config.model import ModelConfig
from rorqual.config.options import Config
from rorqual.config.v4 import LayerKind
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.checks.suite import check_ops
from rorqual.ops.compressed import choose, formats
from rorqual.ops.compressed.checks import Step, compressed_trials
from rorqual.ops.compressed.types import Encoding, Entries
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.matmul.checks import matrix_trials
from rorqual.ops.parcels.checks import parcel_trials
from rorqual.ops.runtime import launch
from rorqual.ops.runtime.platform import Platform
from rorqual.ops.streams.checks import stream_trials
from rorqual.parallel.comm import Comm
from rorqual.runner.startup.warmup import trace_warmup
from tests.data import FIXTURES
from tests.kernels.trials import assert_matches, changed, inputs_for
from tests.local import LocalEngine, fixed_tree
from tests.models.test_v4 import errors
from tests.models.v4 import SMALL, small_config, write_checkpoint

V41, V4 = small_config("v41"), small_config("v4")
REAL = {
    name: FIXTURES / "models" / f"DeepSeek-{name}" for name in ("V4.1-Flash", "V4-Flash", "V4-Pro")
}
both = pytest.mark.parametrize("model", [V41, V4], ids=["v41", "v4"])
slow = pytest.mark.slow


@pytest.fixture
def small_workspace(monkeypatch):
    """So that a step's tokens are scored in several turns."""
    monkeypatch.setattr(choose, "WORKSPACE_FLOATS", 5 * 1024)


@pytest.mark.parametrize(
    "model, kinds",
    [(V41, [1, 4, 6]), (V4, [1, 2])],
    ids=["v41", "v4"],
)
def test_a_mixed_step_matches_the_twins(device, small_workspace, model, kinds):
    step = Step(inputs_for(model, device, torch.bfloat16), [126], nodes=2, chunks=[(61, 3)])
    for layer in kinds:
        for trial in step.trials(model.v4.layer(layer)):
            assert_matches(trial)


@both
def test_streams_and_four_bit_experts_match_the_twins(device, model):
    inputs = inputs_for(model, device, torch.bfloat16)
    for trial in (*stream_trials(inputs, [2]), *matrix_trials(inputs, [2])):
        assert_matches(trial)


@slow
@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_trial_matches(device, small_workspace, model, dtype):
    inputs = inputs_for(model, device, dtype)
    for trial in (
        *compressed_trials(inputs),
        *stream_trials(inputs, [33]),
        *matrix_trials(inputs, [20]),
    ):
        assert_matches(trial)


@slow
def test_a_rank_s_288_channels_of_an_expert_need_no_whole_tiles(device):
    model = changed(V41, moe_intermediate_size=288, intermediate_size=288, hidden_size=1056)
    inputs = inputs_for(model, device, torch.bfloat16)
    for trial in (*matrix_trials(inputs, [2]), *stream_trials(inputs, [2])):
        assert_matches(trial)


@slow
def test_four_bit_experts_take_parcels_in_bfloat16(device):
    rank = Layout(2, 2, 2, all_to_all=AllToAll(0, redundant=1)).rank(1)
    for trial in parcel_trials(Inputs(V41, rank, device, torch.bfloat16), [3]):
        assert_matches(trial)


@pytest.mark.parametrize("processors", [1, 5, 64])
def test_attention_is_the_same_however_it_is_split(device, monkeypatch, processors):
    platform = replace(launch.platform(), processors=processors)
    monkeypatch.setattr(launch, "_own_platform", lambda: platform)
    step = Step(inputs_for(changed(V41, index_topk=70), device), [200], nodes=2)
    assert_matches(step.attention_trial(LayerKind(1, is_sparse=True)))


@pytest.mark.parametrize(
    "rounding", [Rounding(8, 32), Rounding(8, 64, 64), Rounding(4, 16, 0, True), Rounding(4, 32)]
)
def test_ties_and_zeros_round_to_the_twin_s_values_and_nan_stays(device, rounding):
    x = torch.arange(-256, 256, device=device).float().repeat(3, 1) % 49 / 4 - 6
    x[1], x[2, 7] = 0, torch.nan
    no_turn = torch.tensor([[1.0] * 32 + [0.0] * 32], device=device)
    plane = torch.zeros(3, rounding.entry_bytes(512), dtype=torch.uint8, device=device)
    slots = torch.arange(3, dtype=torch.int32, device=device)
    entries = Entries(plane, Encoding(512, None, no_turn, rounding), 1)
    KernelOps.write_entries(x, entries, slots * 0, slots)
    expected = formats.unpack(formats.pack(x, rounding, torch.uint8), rounding, 512)
    actual = formats.unpack(plane, rounding, 512)
    assert expected[2].isnan().any()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@slow
@pytest.mark.parametrize("family", ["v41", "v4"])
def test_the_whole_model_on_the_kernels_gives_the_oracle_s_logits(
    device, small_workspace, family, tmp_path
):
    options = SMALL | fixed_tree(None) | {"chunked_prefill_size": 21, "dtype": "float32"}
    engine = LocalEngine(write_checkpoint(family, tmp_path), device=device.type, **options)
    engine.runner.model.ops.__class__ = KernelOps
    engine.poison_cache()
    assert errors(engine, family, 56).max() < 1e-3


@slow
@pytest.mark.parametrize("name", ["V4.1-Flash", "V4-Flash"])
def test_one_rank_s_warm_up_compiles_and_fits(name):
    """With few tokens in a step, since larger ones differ mostly in the matmuls' tiles."""
    few = {"max_running_requests": 2, "chunked_prefill_size": 256, "disable_cuda_graph": True}
    config = Config.of(model_path=str(REAL[name]), tp_size=8, **few)
    deployment, platform = Deployment.resolve(config, weights=False), Platform.named("sm90")
    with launch.compile_only(platform) as report:
        trace_warmup(deployment, Comm.unconnected(deployment.layout.rank(7)), KernelOps(), platform)
    assert {"attend_window_hopper", "_matmul_widened", "_score_entries", "_pool"} < {
        row.name for row in report
    }
    assert [row for row in report if row.error] == []


def test_the_benchmark_s_cases_launch_the_kernels_for_hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(launch._Variants, "builder", lambda *_: None)
    monkeypatch.setattr(launch, "_check", lambda kernel, *_: kernel.__name__)
    monkeypatch.setattr(v4_cases, "_experts", v4_cases._experts.__wrapped__)
    monkeypatch.setattr(v4_cases, "copies_for", lambda _: 1)
    with launch.compile_only(Platform.named("sm90")) as names:
        for case in v4_cases.cases([1, 8192]):
            case.prepare()[OURS](0)
    assert {"_matmul_widened", "_matmul_fp4", "_widen", "attend_window_hopper"} < set(names)


@pytest.mark.parametrize("name", REAL)
def test_every_check_passes_at_full_size(gpu, name):
    checks = check_ops(ModelConfig.load(REAL[name]), Layout(8).rank(7), gpu, torch.bfloat16)
    print(*checks, sep="\n")
    assert [check for check in checks if not check.ok] == []
