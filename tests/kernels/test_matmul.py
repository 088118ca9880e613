"""Norms, matmuls and experts against their twins."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from rorqual.config.layout import Shard
from rorqual.ops.batch import Activation
from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.interface import Ops
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.matmul import dispatch, fp8, portable_short, tiles
from rorqual.ops.matmul import kernel as linear
from rorqual.ops.matmul import twin as twin_matmul
from rorqual.ops.matmul.tiles import Tile
from rorqual.ops.moe import kernel as moe
from rorqual.ops.moe import routing
from rorqual.ops.moe import twin as twin_moe
from rorqual.ops.runtime import launch, work_queue

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN")

FORMATS = ["fp8", "bfloat16", "float16", "float32"]
# Relative to the result's size. An FP8 value on a rounding boundary may fall either way.
TOLERANCE = {"fp8": 2e-2, "bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5}


def weights_in(form, device):
    if form == "fp8":
        return RandomWeights(device, fp8=launch.platform().fp8_dtype)
    return RandomWeights(device, getattr(torch, form))


def assert_rows_close(got, wanted, tolerance):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    error, size = (got.float() - wanted.float()).norm(dim=-1), wanted.float().norm(dim=-1)
    assert error.norm() <= tolerance * size.norm()
    assert (error <= 4 * tolerance * size).all()


def all_live(x):
    return torch.ones(len(x), dtype=torch.bool, device=x.device)


@contextmanager
def pretending(name):
    """Takes another platform's code paths on this one."""
    other = replace(launch.platform(), name=name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_own_platform", lambda: other)
        yield


def test_embedding_gives_zeros_for_ids_held_elsewhere(device):
    table = torch.randn(10, 1100, device=device)
    tokens = torch.tensor([-1, 4, 5, 14, 15, 9], dtype=torch.int32, device=device)
    assert torch.equal(KernelOps.embed(tokens, table, 5), Ops.embed(tokens, table, 5))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("with_residual", [False, True])
def test_add_norm_of_a_column_slice(device, form, with_residual):
    random = weights_in(form, device)
    width = 384 if form == "fp8" else 200
    x, norm, feeds = random.normal(3, 500)[:, :width], random.norm(width), random.linear(8, width)
    residual = random.normal(3, width) if with_residual else None
    normed, total = KernelOps.add_norm(x, residual, norm, feeds)
    wanted, wanted_total = Ops.add_norm(x, residual, norm)
    assert torch.equal(total, wanted_total)
    assert_rows_close(normed.values, wanted.values, TOLERANCE[form] / 4)
    got, _ = KernelOps.norm_linear(x, residual, norm, feeds)
    assert_rows_close(got, twin_matmul.linear(wanted, feeds), 2 * TOLERANCE[form])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("shape", [(1, 40, 1664), (19, 200, 256), (150, 136, 384)])
def test_linear_with_ragged_edges_and_a_bias(device, form, shape):
    random, (tokens, outputs, inputs) = weights_in(form, device), shape
    inputs -= 0 if form == "fp8" else 13
    layer = replace(random.linear(outputs, inputs), bias=random.normal(outputs))
    x = Activation(random.normal(tokens, inputs))
    assert_rows_close(KernelOps.linear(x, layer), twin_matmul.linear(x, layer), TOLERANCE[form])


@pytest.mark.parametrize("tokens", [1, 20])
def test_fp8_experts_whose_width_ends_in_half_a_tile(device, tokens):
    random = weights_in("fp8", device)
    layer = random.moe(random.router(640, 4, 2), 640, 1)
    x = Activation(random.normal(tokens, 640))
    got, wanted = (ops.moe(x, layer, all_live(x.values)) for ops in (moe, twin_moe))
    assert_rows_close(got, wanted, TOLERANCE["fp8"])


@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("block_rows", [128, 32])
def test_fp8_with_narrow_blocks_and_scales_that_are_powers_of_two(device, tokens, block_rows):
    random = weights_in("fp8", device)
    layer = replace(random.linear(320, 256, block_rows=block_rows), power_of_two_scales=True)
    x = Activation(random.normal(tokens, 256))
    assert_rows_close(KernelOps.linear(x, layer), twin_matmul.linear(x, layer), 4e-3)


@pytest.mark.parametrize("tokens", [2, 70])
def test_without_fp8_arithmetic_every_weight_byte_is_decoded(device, tokens):
    if launch.platform().is_amd:
        pytest.skip("an NVIDIA path")
    random = weights_in("fp8", device)
    layer = random.linear(256, 256)
    bits = torch.arange(256, device=device).to(torch.uint8)
    layer.weight.view(torch.uint8).diagonal().copy_(bits.masked_fill(bits & 0x7F == 0x7F, 0))
    x = random.normal(tokens, 256)
    with pretending("sm80"):
        got = KernelOps.linear(Activation(x), layer)
    assert_rows_close(got, (x.float() @ fp8.dequantise(layer).T).to(x), 2e-3)


def test_fnuz_weights_take_fnuz_activations(device):
    if device.type == "cuda" and launch.platform().name != "gfx942":
        pytest.skip("needs an MI300 or the interpreter")
    random = RandomWeights(device, fp8=torch.float8_e4m3fnuz)
    x, weights = Activation(random.normal(5, 256)), random.mlp(256, 128)
    assert_rows_close(KernelOps.mlp(x, weights), twin_matmul.mlp(x, weights), TOLERANCE["fp8"])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("tokens", "hidden"), [(3, 1536), (20, 128), (200, 256)])
def test_mlp(device, form, tokens, hidden):
    random = weights_in(form, device)
    weights = random.mlp(hidden, 128 if form == "fp8" else 24 if tokens == 3 else 144)
    x = Activation(random.normal(tokens, hidden))
    assert_rows_close(KernelOps.mlp(x, weights), twin_matmul.mlp(x, weights), TOLERANCE[form])


@pytest.mark.parametrize("tokens", [0, 3, 200])
def test_logits_are_float32(device, tokens):
    random = RandomWeights(device)
    x, head = random.normal(tokens, 256), random.normal(101, 256)
    assert_rows_close(KernelOps.logits(x, head), twin_matmul.logits(x, head), 1e-5)


def routers(random):
    v3 = random.router(64, 256, 8, groups=8)
    grouped = replace(random.router(64, 160, 6), groups=8, top_groups=3, scale=16.0)
    return {
        "biased": replace(v3, bias=torch.randn_like(v3.bias) / 4 - 1),
        "grouped": grouped,
        "greedy": random.router(64, 64, 6),
        "odd": replace(random.router(64, 15, 2), groups=3, top_groups=2, normalise=True),
    }


@pytest.mark.parametrize("method", ["biased", "grouped", "greedy", "odd"])
def test_routing_on_one_rank_of_several(device, method):
    random = RandomWeights(device, torch.float32)
    layer = random.moe(routers(random)[method], 8, 2, Shard(1, 2))
    x, live = random.normal(9, 64), torch.arange(9, device=device) != 3
    routes = routing.route((x @ layer.router.weight.T)[None], layer, live)
    experts, weights = twin_moe.route(x, layer, live)
    assert torch.equal(routes.experts, experts)
    torch.testing.assert_close(routes.weights, weights)


@pytest.mark.parametrize("method", ["biased", "grouped", "greedy", "odd"])
def test_routing_picks_distinct_real_experts_whatever_the_logits(device, method):
    random = RandomWeights(device, torch.float32)
    layer = random.moe(routers(random)[method], 8, 0)
    logits = random.normal(5, len(layer.held))
    logits[0], logits[1], logits[2], logits[3, ::3], logits[4] = (
        torch.nan,
        -torch.inf,
        0,
        -torch.nan,
        1e30,
    )
    for picks in routing.route(logits[None], layer, all_live(logits)).experts.tolist():
        assert len(set(picks) & set(layer.held)) == layer.router.top_k


@pytest.mark.parametrize("form", ["fp8", "bfloat16", "float32"])
@pytest.mark.parametrize(("tokens", "part"), [(1, Shard()), (7, Shard(1, 2)), (40, Shard(0, 2))])
def test_moe_with_padding_and_a_token_of_nans(device, form, tokens, part):
    random = weights_in(form, device)
    layer = random.moe(random.router(128, 8, 2, groups=2), 128 if form == "fp8" else 40, 1, part)
    x, live = random.normal(tokens, 128), torch.arange(tokens, device=device) % 5 != 4
    wanted = twin_moe.moe(Activation(x), layer, live)
    x[2:3], x[~live] = torch.nan, torch.nan
    got, others = moe.moe(Activation(x), layer, live), torch.arange(tokens) != 2
    assert_rows_close(got[others], wanted[others], TOLERANCE[form])


@pytest.mark.parametrize(
    ("block", "width"), [(64, 256), pytest.param(128, 128, marks=pytest.mark.slow)]
)
def test_short_rows_in_a_run_that_is_cut_short(device, monkeypatch, block, width):
    untuned = replace(launch.platform(), tuned=False)
    monkeypatch.setattr(launch, "_own_platform", lambda: untuned)
    monkeypatch.setattr(routing, "block_for", lambda *_: block)
    monkeypatch.setattr(portable_short, "RUN_OUTPUTS", 256)
    random = weights_in("fp8", device)
    layer = random.moe(random.router(384, 2, 1), width, 1)
    x, live = Activation(random.normal(80, 384)), torch.arange(80, device=device) != 3
    assert_rows_close(moe.moe(x, layer, live), twin_moe.moe(x, layer, live), TOLERANCE["fp8"])
    tile = tiles.choices(untuned)[tiles.MatmulShape(8, 384, width, False, 128, block, 3)]
    assert tile.kernel == ("short" if untuned.multiplies_fp8 else "portable")


@pytest.mark.parametrize("tokens", [1, 4, 16, 32, 64, 128, 500, 1000, 3000])
@pytest.mark.parametrize("model", ["v3", "v2-lite"])
def test_a_layer_at_full_size(gpu, model, tokens):
    form, hidden = ("fp8", 7168) if model == "v3" else ("bfloat16", 2048)
    random = weights_in(form, gpu)
    x, residual, norm = (
        random.normal(tokens, hidden),
        random.normal(tokens, hidden),
        random.norm(hidden),
    )
    for outputs in (2112, 3648):
        layer = random.linear(outputs, hidden)
        got, wanted = (
            ops.norm_linear(x, residual, norm, layer)[0] for ops in (linear, twin_matmul)
        )
        assert_rows_close(got, wanted, TOLERANCE[form])
    dense = random.mlp(hidden, 2304 if model == "v3" else 10944)
    normed, _ = KernelOps.add_norm(x, residual, norm, dense.gate_up)
    assert_rows_close(
        KernelOps.mlp(normed, dense), twin_matmul.mlp(normed, dense), 2 * TOLERANCE[form]
    )

    if model == "v3":
        experts = random.moe(random.router(hidden, 256, 8, groups=8), 256, 1)
    else:
        experts = random.moe(random.router(hidden, 64, 6), 1408, 2)
    got, wanted = (ops.moe(normed, experts, all_live(x)) for ops in (moe, twin_moe))
    down = experts.experts.down
    if not (down.rounds_input and launch.platform().sums_in_place(down.inputs, x.dtype)):
        assert torch.equal(got, moe.moe(normed, experts, all_live(x)))
    # Where two experts all but tie, the order of summation decides between them.
    logits = KernelOps.logits(normed.values, experts.router.weight)
    ours = routing.route(logits[None], experts, all_live(x)).experts.sort().values
    same = (ours == twin_moe.route(normed.values, experts, all_live(x))[0].sort().values).all(1)
    assert same.float().mean() > 0.99
    assert_rows_close(got[same], wanted[same], 2 * TOLERANCE[form])


@pytest.fixture
def on_hopper(gpu, monkeypatch):
    """Every matmul takes the persistent kernel, which must leave its count of claims at zero."""
    if not launch.platform().has_gluon:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(dispatch, "tile_for", lambda *_: Tile("hopper"))
    monkeypatch.setattr(routing, "block_for", lambda *_: 128)
    yield gpu
    assert work_queue.claims(torch.empty(0, device=gpu).device).item() == 0


@pytest.mark.parametrize("form", ["fp8", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "shape",
    [(129, 16, 128), (200, 1344, 256), (4160, 2688, 384), (4161, 2448, 1152)],
    ids=["two jobs", "a run cut short", "many runs", "many tiles"],
)
def test_hoppers_jobs_cover_a_product(on_hopper, form, shape):
    random, (tokens, outputs, inputs) = weights_in(form, on_hopper), shape
    x, layer = Activation(random.normal(tokens, inputs)), random.linear(outputs, inputs)
    assert_rows_close(KernelOps.linear(x, layer), twin_matmul.linear(x, layer), TOLERANCE[form])


@pytest.mark.parametrize("form", ["fp8", "bfloat16", "float16"])
@pytest.mark.parametrize("live_tokens", [0, 1, 200, 3000])
def test_hoppers_experts_with_blocks_from_none_to_full(on_hopper, form, live_tokens):
    random = weights_in(form, on_hopper)
    layer = random.moe(random.router(1280, 16, 2), 256, 1)
    x, live = Activation(random.normal(3000, 1280)), torch.arange(3000).cuda() < live_tokens
    got, wanted = (ops.moe(x, layer, live) for ops in (moe, twin_moe))
    assert_rows_close(got, wanted, 2 * TOLERANCE[form])
    if form != "fp8":  # which is summed in place, in any order
        assert torch.equal(got, moe.moe(x, layer, live))


@pytest.mark.parametrize("form", ["fp8", "bfloat16"])
def test_hoppers_silu_takes_gates_that_overflow_its_exponential(on_hopper, form):
    random = weights_in(form, on_hopper)
    x, weights = Activation(200 * random.normal(128, 256)), random.mlp(256, 256)
    assert_rows_close(KernelOps.mlp(x, weights), twin_matmul.mlp(x, weights), TOLERANCE[form])
