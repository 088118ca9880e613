"""The mixture of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul.dispatch import gated_matmul, matmul, partial_matmuls, runs_on_hopper
from rorqual.ops.moe import few
from rorqual.ops.moe.in_place import sum_in_place
from rorqual.ops.moe.routing import Routes, route
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.weights import Linear, Mlp, Moe


def moe(x: Activation, layer: Moe, live: Tensor, token_ids: Tensor | None = None) -> Tensor:
    if x.logits is None:
        logits = partial_matmuls(x, Linear(layer.router.weight), None, torch.float32)
    else:
        logits = x.logits[None]
    down = layer.experts.down
    in_place = down.rounds_input and platform().sums_in_place(down.inputs, x.values.dtype)
    routes = route(logits, layer, live, token_ids, in_place)
    if down_and_sum := few.down_kernel(down, routes):
        return down_and_sum(few.gate_and_up(x, layer.experts, routes), down, routes)
    inner = gated_matmul(x, layer.experts, routes)
    if in_place and runs_on_hopper(inner, down, routes):
        return sum_in_place(inner, down, routes)
    return _sum_in_order(matmul(inner, down, routes), routes, len(x.values))


def run_experts(x: Activation, routes: Routes, stack: Mlp, tokens: int) -> Tensor:
    """The weighted sum of the picks of each of the first `tokens`."""
    return _sum_in_order(matmul(gated_matmul(x, stack, routes), stack.down, routes), routes, tokens)


def _sum_in_order(results: Tensor, routes: Routes, tokens: int) -> Tensor:
    hidden = results.shape[1]
    out = results.new_empty((tokens, hidden))
    grid, picks = (tokens, -(-hidden // 1024)), routes.experts.shape[1]
    launch(_combine, grid, results, routes.experts, routes.weights, out, hidden, picks)
    return out


@triton.jit
def _combine(results, experts, weights, out, hidden, PICKS: tl.constexpr, PDL: tl.constexpr):
    start_next(PDL)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    width, weight = (), ()  # both 0 for an unused pick; the routes are older than the last matmul
    for nth in tl.static_range(PICKS):
        used = tl.load(experts + token * PICKS + nth, cache_modifier=".cg") >= 0
        share = tl.load(weights + token * PICKS + nth, cache_modifier=".cg")
        width += (tl.where(used, hidden, 0),)  # type: ignore[assignment]
        weight += (tl.where(used, share, 0.0),)  # type: ignore[assignment]
    wait_for_inputs(PDL)
    total = tl.zeros((1024,), tl.float32)
    for nth in tl.static_range(PICKS):
        row = results + (token * PICKS + nth) * hidden
        total += tl.load(row + channel, channel < width[nth], 0.0).to(tl.float32) * weight[nth]
    tl.store(out + token * hidden + channel, total, channel < hidden)
