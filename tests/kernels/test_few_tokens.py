"""The fused kernels for one token or a few, against the twins."""

from dataclasses import replace

import pytest
import torch

from rorqual.config.layout import Shard
from rorqual.ops.attention.checks import dequantised
from rorqual.ops.batch import Activation
from rorqual.ops.interface import Ops
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.matmul import fp8, gemv
from rorqual.ops.runtime import launch
from rorqual.ops.runtime.platform import Platform
from rorqual.ops.weights import Mlp
from tests.kernels.test_matmul import FORMATS, TOLERANCE, all_live, assert_rows_close, weights_in
from tests.kernels.trials import V2_LITE, V3_SHARD, inputs_for

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")


def check_moe(random, layer, tokens, tolerance, live=None):
    """As a layer runs it, with the norm that feeds it."""
    hidden = layer.router.weight.shape[1]
    x, residual, norm = (
        random.normal(tokens, hidden),
        random.normal(tokens, hidden),
        random.norm(hidden),
    )
    live = all_live(x) if live is None else live
    normed, _ = KernelOps.add_norm(x, residual, norm, layer)
    wanted = Ops.moe(Activation(normed.values), layer, live)
    assert_rows_close(KernelOps.moe(normed, layer, live), wanted, tolerance)
    return wanted


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("with_residual", [False, True])
def test_a_lone_token_is_normed_and_multiplied_at_once(device, form, with_residual):
    random = weights_in(form, device)
    x, norm = random.normal(1, 500)[:, :384], random.norm(384)
    layer = replace(random.linear(48, 384, block_rows=32), power_of_two_scales=with_residual)
    residual = random.normal(1, 384) if with_residual else None
    assert gemv.suits(x, layer)
    (got, total), (wanted, wanted_total) = (
        ops.norm_linear(x, residual, norm, layer) for ops in (KernelOps, Ops)
    )
    assert torch.equal(total, wanted_total)
    assert_rows_close(got, wanted, TOLERANCE[form] / 2)


@pytest.mark.parametrize(("tokens", "width"), [(1, 384), (3, 2176)])
def test_a_norm_works_ahead_for_the_experts(device, tokens, width):
    """A lone token's also applies the router. A wide row is shared among programs."""
    random = weights_in("fp8", device)
    layer = random.moe(random.router(width, 16, 2), 128, 0, Shard(0, 16))
    x, residual, norm = (
        random.normal(tokens, width),
        random.normal(tokens, width),
        random.norm(width),
    )
    (got, total), (wanted, wanted_total) = (
        ops.add_norm(x, residual, norm, layer) for ops in (KernelOps, Ops)
    )
    assert torch.equal(total, wanted_total)
    assert_rows_close(got.values, wanted.values, 2e-3)
    small, scale = fp8.quantise(got.values, layer.experts.gate_up.weight.dtype)
    if got.quantised is not None:  # an A100 has no use for it
        assert_rows_close(dequantised(got), dequantised(Activation(x, small, scale.T)), 2e-3)
    if tokens == 1:
        assert_rows_close(got.logits, got.values.float() @ layer.router.weight.float().T, 1e-5)


@pytest.mark.parametrize("form", ["bfloat16", "float16"])
def test_a_lone_token_s_16_bit_experts_where_some_are_held_elsewhere(device, form):
    random = weights_in(form, device)
    layer = random.moe(random.router(48, 4, 3), 48, 2, Shard(0, 2))
    layer = replace(layer, experts=replace(layer.experts, limit=0.5))
    assert check_moe(random, layer, 1, TOLERANCE[form]).any()
    assert not check_moe(random, layer, 1, 0, torch.tensor([False], device=device)).any()


@pytest.mark.parametrize(("width", "block_rows"), [(128, 128), (256, 64)])
def test_fp8_experts_whose_tokens_share_some_and_lack_others(device, width, block_rows):
    """Scales for fewer rows leave gate and up to the usual kernel."""
    random = weights_in("fp8", device)
    layer = random.moe(random.router(256, 4, 3), width, 1, Shard(0, 2))
    gate_up = random.linear(3, 2 * width, 256, block_rows=block_rows)
    down = replace(layer.experts.down, power_of_two_scales=width == 256)
    layer = replace(layer, experts=Mlp(gate_up, down, limit=0.5))
    wanted = check_moe(random, layer, 2, TOLERANCE["fp8"])
    assert wanted.any(1).all()
    check_moe(random, layer, 2, TOLERANCE["fp8"], torch.tensor([False, True], device=device))


@pytest.mark.parametrize(
    ("tokens", "hidden", "width"),
    [
        (1, 7168, 256),
        (2, 7168, 256),
        (2, 1024, 128),
        (1, 1152, 512),
        (4, 6144, 256),
        (5, 7168, 256),
        (8, 1152, 128),
        (16, 2048, 512),
    ],
)
@pytest.mark.parametrize("tuned", [True, False])
def test_fp8_experts_of_a_few_tokens(gpu, monkeypatch, tuned, tokens, hidden, width):
    forced = replace(launch.platform(), tuned=tuned)
    monkeypatch.setattr(launch, "_own_platform", lambda: forced)
    random = weights_in("fp8", gpu)
    layer = random.moe(random.router(hidden, 32, 8), width, 1, Shard(0, 2))
    live = torch.arange(tokens, device=gpu) != 3
    check_moe(random, layer, tokens, TOLERANCE["fp8"], live)
    assert not check_moe(random, layer, tokens, 0, torch.zeros_like(live)).any()


def test_a_lone_token_of_v2_lite(gpu):
    random = weights_in("bfloat16", gpu)
    check_moe(random, random.moe(random.router(2048, 16, 6), 1408, 2), 1, TOLERANCE["bfloat16"])


@pytest.mark.parametrize(
    ("model", "tuned", "down"),
    [
        (V3_SHARD, True, "_down_hopper"),
        (V3_SHARD, False, "_down_portable"),
        (V2_LITE, True, "_down_and_sum"),
    ],
    ids=["v3", "v3-portable", "v2-lite"],
)
def test_a_lone_token_takes_four_kernels_from_norm_to_sum(model, tuned, down):
    platform, meta = replace(Platform.named("sm90"), tuned=tuned), torch.device("meta")
    inputs = inputs_for(model, meta, torch.bfloat16, platform)
    layer, x, norm = (
        inputs.moe(),
        inputs.normal(1, model.hidden_size),
        inputs.norm(model.hidden_size),
    )
    with launch.compile_only(platform) as report:
        KernelOps.moe(KernelOps.add_norm(x, x, norm, layer)[0], layer, all_live(x))
    assert [(row.name, row.error) for row in report] == [
        (name, None) for name in ("_norm_gemv", "_choose", "_gate_and_up", down)
    ]
