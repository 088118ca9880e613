"""The mixture of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.kernels.launch import launch, start_next, wait_for_inputs
from rorqual.ops.kernels.products import gated_product, partial_products, product
from rorqual.ops.kernels.routing import route
from rorqual.ops.weights import Linear, Moe


def moe(x: Activation, layer: Moe, live: Tensor) -> Tensor:
    tokens, hidden = x.values.shape
    router = Linear(layer.router.weight)
    routes = route(partial_products(x, router, None, torch.float32), layer, live)
    results = product(gated_product(x, layer.experts, routes), layer.experts.down, routes)
    out = x.values.new_empty((tokens, hidden))
    channels = 512 if tokens <= 128 else 1024
    launch(
        _combine, (tokens, -(-hidden // channels)), results, routes.experts, routes.weights, out,
        hidden, routes.experts.shape[1], channels,
    )  # fmt: skip
    return out


@triton.jit
def _combine(
    results, experts, weights, out, hidden,
    PICKS: tl.constexpr, CHANNELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((CHANNELS,), tl.float32)
    for nth in tl.static_range(PICKS):
        pick = token * PICKS + nth
        used = tl.load(experts + pick) >= 0
        result = tl.load(results + pick * hidden + channel, used & (channel < hidden), 0.0)
        total += result.to(tl.float32) * tl.load(weights + pick, used, 0.0)
    tl.store(out + token * hidden + channel, total, channel < hidden)
