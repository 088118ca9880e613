"""Matmuls with MXFP4, or FP8 in blocks of 32. On a GPU, each token count takes another kernel."""

from dataclasses import replace

import pytest
import torch

from rorqual.ops.batch import Activation
from rorqual.ops.checks.trial import ROUNDING, call_trial
from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.matmul.fp8 import dequantise
from rorqual.ops.matmul.widen import widened_copy
from rorqual.ops.weights import Mlp
from tests.kernels.trials import assert_matches

TOLERANCE = ROUNDING[torch.bfloat16]


@pytest.mark.parametrize("fp4", [True, False])
def test_every_code_is_widened_exactly_at_any_scale(device, fp4):
    layer = RandomWeights(device).widened(40, 544, fp4=fp4)
    codes = layer.weight.view(torch.uint8)
    codes.copy_(torch.arange(codes.numel()).view_as(codes) % 256)
    exponents = torch.linspace(-100, 100, layer.scale.numel()).round().view_as(layer.scale)
    layer.scale.copy_(exponents + 127 if fp4 else exponents.exp2())
    if not fp4:
        codes.masked_fill_(codes & 0x7F == 0x7F, 0)  # no weight is NaN
    assert torch.equal(widened_copy(layer, torch.bfloat16).float(), dequantise(layer))


@pytest.mark.parametrize("tokens", [1, 11, 40, 600])
def test_the_shared_expert_of_a_rank_matches_its_twin(gpu, tokens):
    random = RandomWeights(gpu)
    mlp = Mlp(random.widened(576, 5120, fp4=False), random.widened(5120, 288, fp4=False), 1)
    assert_matches(call_trial("mlp", TOLERANCE, Activation(random.normal(tokens, 5120)), mlp))


@pytest.mark.parametrize("tokens", [1, 13, 30, 60, 500])
def test_the_routed_experts_of_a_rank_match_their_twin(gpu, tokens):
    """Some experts are far busier than others, so that blocks are filled to every degree."""
    random, experts = RandomWeights(gpu), 24
    stack = Mlp(*(random.widened(experts, *s, fp4=True) for s in ((576, 5120), (5120, 288))), 1)
    bias = torch.linspace(0, 0.6, experts, device=gpu)
    router = replace(random.router(5120, experts, 6), bias=bias, sigmoid=True)
    layer = replace(random.moe(router, 8, 0), experts=stack)
    x, live = Activation(random.normal(tokens, 5120)), torch.arange(tokens, device=gpu) != 7
    assert_matches(call_trial("moe", 2 * TOLERANCE, x, layer, live))
