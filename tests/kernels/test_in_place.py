"""Experts' results summed in place: no sum overflows, and none is further off than one in order."""

from dataclasses import replace

import pytest
import torch

from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.matmul import fp8, hopper
from rorqual.ops.matmul.quantise import with_room_to_quantise
from rorqual.ops.moe import in_place, routing
from rorqual.ops.runtime import launch
from rorqual.ops.weights import Linear

PICKS, WIDTH = 9, 256


def results(inner, down, routes):
    """Float32 [tokens, picks, outputs], with zeros for unused picks."""
    experts = routes.experts.flatten()
    x = (inner.quantised.float() * inner.scale.T.repeat_interleave(128, 1))[: len(experts)]
    out = x.new_zeros(len(experts), down.weight.shape[1])
    for expert, weight in enumerate(fp8.dequantise(down)):
        out[experts == expert] = x[experts == expert] @ weight.T
    return out.unflatten(0, routes.experts.shape)


def add_in_turn(inner, down, routes, out, **_):
    """What `hopper` does, where there is none."""
    for result in results(inner, down, routes).unbind(1)[: PICKS - routes.shared]:
        out.values.add_(result.half())


@pytest.fixture(params=[(0, WIDTH), (1, WIDTH), (1, 2 * WIDTH)], ids=["unshared", "shared", "wide"])
def step(device, monkeypatch, request):
    """Tokens of sizes from 2^-30 to 2^30. The first is padding."""
    if not launch.platform().multiplies_fp8 or launch.platform().is_amd:
        pytest.skip("needs Hopper's FP8")
    tokens, hidden = (1000, 7168) if launch.platform().has_gluon else (20, 384)
    if not launch.platform().has_gluon:
        monkeypatch.setattr(hopper, "matmul", add_in_turn)
    random = RandomWeights(device, fp8=torch.float8_e4m3fn)
    shared, width = request.param
    held = 16 - shared
    experts = random.normal(tokens, held).topk(PICKS).indices.int()
    experts[:, PICKS - shared :] = held
    experts[0], experts[::3, 4], experts[::4, -1] = -1, -1, -1
    weights = random.normal(tokens, PICKS, dtype=torch.float32).sigmoid()
    routes = routing.in_blocks(experts, weights, experts.new_zeros(16), 64, held, shared)
    down, sizes = random.linear(16, hidden, width), torch.linspace(-30, 30, tokens, device=device)
    values = random.normal(tokens * PICKS, width)
    inner = with_room_to_quantise(values, down)
    quantised, scale = fp8.quantise(values, down.weight.dtype)
    inner.quantised[: len(values)] = quantised
    inner.scale[:, : len(values)] = scale.T * sizes.exp2().repeat_interleave(PICKS)
    inner.scale[:, : len(values)].masked_fill_(experts.flatten() < 0, torch.nan)
    return inner, down, routes


def errors(inner, down, routes):
    """Each token's but the first, in place and in order, relative to its size."""
    each, weights = results(inner, down, routes), routes.weights[..., None]
    exact, in_order = (each * weights).sum(1), (each.bfloat16() * weights).sum(1).bfloat16()
    got = in_place.sum_in_place(inner, down, routes)
    assert not got[0].any()
    return [((x - exact).norm(dim=1) / exact.norm(dim=1))[1:] for x in (got, in_order)]


@pytest.mark.parametrize("outlier", [1, 1000])
def test_the_error_is_no_larger_than_in_order(step, outlier):
    inner, down, routes = step
    down.scale[:, 1] *= outlier
    ours, in_order = errors(inner, down, routes)
    assert ours.mean() <= in_order.mean()
    assert ours.max() < 2**-8


def test_the_largest_values_do_not_overflow(step):
    inner, down, routes = step
    largest = [torch.full_like(x, 448) for x in (inner.quantised, down.weight)]
    down = Linear(largest[1], torch.ones_like(down.scale))
    assert errors(inner._replace(quantised=largest[0]), down, routes)[0].max() < 2**-7


def test_a_token_of_nans_touches_no_other(step):
    inner, down, routes = step
    inner.scale[:, PICKS : 2 * PICKS] = torch.nan
    ours, _ = errors(inner, down, routes)
    assert ours[0].isnan() and ours[1:].max() < 2**-8


def test_deterministic_inference_sums_in_order():
    for invariant in (False, True):
        target = replace(launch.Platform.named("sm90"), invariant=invariant)
        assert target.sums_in_place(WIDTH, torch.bfloat16) is not invariant
