"""The portable matmul for FP8 experts with short rows, as in a down projection cut over many ranks.

One tile of these is too little work to hide the wait for its loads. So a program keeps its block
of tokens, and works through a run of tiles while the next ones' weights arrive.
"""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Activation
from rorqual.ops.matmul.tiles import Tile
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import launch, wait_for_inputs
from rorqual.ops.weights import Linear

RUN_OUTPUTS = 1024


def matmul(x: Activation, layer: Linear, routes: Routes, tile: Tile, out: Tensor) -> None:
    """Fills `out`, which is [picks, outputs]. The routes are sorted."""
    assert x.quantised is not None and routes.order is not None
    outputs, inputs = layer.weight.shape[-2:]
    launch(
        _matmul_short, (-(-outputs // RUN_OUTPUTS) * len(routes.order),),
        x.quantised, x.scale, layer.weight, layer.scale, out, routes.order, routes.blocks,
        outputs, len(x.quantised), routes.experts.numel() // len(x.values),
        inputs // 128, tile.tokens, tile.outputs, RUN_OUTPUTS, tile.stages,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows_per_x"])
def _matmul_short(
    x, x_scale, weight, weight_scale, out, order, blocks, outputs, x_scale_stride, rows_per_x,
    GROUPS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, RUN: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    runs = tl.cdiv(outputs, RUN)
    block, start = tl.program_id(0) // runs, tl.program_id(0) % runs * RUN
    wait_for_inputs(PDL)
    expert, filled = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1)
    row = tl.load(order + block * TOKENS + tl.arange(0, TOKENS))
    if filled == 0:
        return
    used, x_row = tl.arange(0, TOKENS) < filled, (row // rows_per_x).to(tl.int64)
    channel, nth = tl.arange(0, 128)[None, :], tl.arange(0, OUTPUTS)
    values, scales = (), ()
    for group in tl.static_range(GROUPS):
        line = x + (x_row[:, None] * GROUPS + group) * 128
        values += (tl.load(line + channel, used[:, None], 0.0),)  # type: ignore[assignment]
        by_token = tl.load(x_scale + group * x_scale_stride + x_row, used, 0.0)
        scales += (by_token,)  # type: ignore[assignment]
    weight += expert.to(tl.int64) * outputs * GROUPS * 128
    weight_scale += expert * (outputs // 128) * GROUPS
    out += row.to(tl.int64)[:, None] * outputs + nth[None, :]
    for first in tl.range(start, tl.minimum(start + RUN, outputs), OUTPUTS, num_stages=STAGES):
        total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
        for group in tl.static_range(GROUPS):
            b = tl.load(weight + ((first + nth[:, None]) * GROUPS + group) * 128 + channel)
            scale = tl.load(weight_scale + first // 128 * GROUPS + group) * scales[group]
            total += tl.dot(values[group], b.T) * scale[:, None]
        tl.store(out + tl.multiple_of(first, OUTPUTS), total, used[:, None])
