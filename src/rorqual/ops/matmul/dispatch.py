"""Matmuls, dense or by expert: picks a kernel for each, and finishes what it leaves."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.batch import Activation
from rorqual.ops.matmul import portable, portable_short
from rorqual.ops.matmul.quantise import quantise_groups, swiglu, takes_fp8, with_room_to_quantise
from rorqual.ops.matmul.tiles import MatmulShape, Tile, bucket, portable_tile, tile_for
from rorqual.ops.matmul.widen import widened_copy
from rorqual.ops.matmul.widened_tiles import widened_tile
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import launch, platform, start_next, wait_for_inputs
from rorqual.ops.weights import Linear, Mlp


def matmul(
    x: Activation, layer: Linear, routes: Routes | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A row for each token, or with `routes` for each pick. An unused pick's holds anything."""
    dtype = dtype or x.values.dtype
    parts = partial_matmuls(x, layer, routes, dtype)
    if parts.shape[0] == 1:
        return parts[0]
    out = parts.new_empty(parts.shape[1:], dtype=dtype)
    _finish(parts, Activation(out), layer)
    return out


def partial_matmuls(
    x: Activation, layer: Linear, routes: Routes | None, dtype: torch.dtype
) -> Tensor:
    """[splits, rows, outputs], to be summed. Float32 if there are several splits."""
    tile = _tile(x, layer, routes, gated=False, widened=dtype != x.values.dtype)
    return _run(quantised_for(x, layer), layer, routes, tile, dtype)


def gated_matmul(
    x: Activation, weights: Mlp, routes: Routes | None = None, quantise: bool = True
) -> Activation:
    """silu(gate(x)) * up(x), ready for the down projection unless `quantise` is off."""
    layer, down = weights.gate_up, weights.down
    x, tile = quantised_for(x, layer), _tile(x, layer, routes, gated=True)
    values = x.values.new_empty((_rows(x, routes), down.inputs))
    out = with_room_to_quantise(values, down if quantise else None)
    if tile.kernel == "hopper" and not weights.limit:
        from rorqual.ops.matmul import hopper

        hopper.matmul(x, layer, routes, out, gated=True)
    elif tile.kernel in ("widened", "fp4"):
        _run_widening(x.values, layer, routes, tile, values, weights.limit)
    elif tile.kernel == "portable" and tile.splits == 1 and out.quantised is None:
        portable.matmul(x, layer, routes, tile, values[None], gated=True, limit=weights.limit)
    else:
        parts = _run(x, layer, routes, tile, values.dtype)
        _finish(parts, out, down, gated=True, limit=weights.limit)
    return out


def runs_on_hopper(x: Activation, layer: Linear, routes: Routes) -> bool:
    return _tile(x, layer, routes, gated=False).kernel == "hopper"


def _rows(x: Activation, routes: Routes | None) -> int:
    return routes.experts.numel() if routes else x.values.shape[0]


def _tile(
    x: Activation, layer: Linear, routes: Routes | None, gated: bool, widened: bool = False
) -> Tile:
    outputs, inputs = layer.weight.shape[-2], layer.inputs
    if routes:
        work = (bucket(routes.experts.shape[0]), routes.block, routes.expected_blocks)
    else:
        work = (bucket(x.values.shape[0]), 0, 0)
    if layer.is_widened:  # it reaches the tensor cores in the input's type
        problem = MatmulShape(x.values.itemsize * 8, outputs, inputs, gated, *work)
        return widened_tile(problem, layer, x.values.dtype, platform())
    problem = MatmulShape(layer.weight.itemsize * 8, outputs, inputs, gated, *work)
    tile = tile_for(problem, platform())
    if tile.kernel == "torch":
        suits = not (widened and platform().is_amd)  # not every ROCm build can widen a matmul
    else:
        suits = tile.kernel == "portable" or (layer.bias is None and layer.block_rows == FP8_BLOCK)
    return tile if suits else portable_tile(problem, platform())


def quantised_for(x: Activation, layer: Linear) -> Activation:
    """`x` with its FP8 form, if the layer reads one."""
    if x.quantised is None and takes_fp8(layer):
        x = with_room_to_quantise(x.values, layer)
        _finish(x.values[None], x, layer)
    return x


def _run(
    x: Activation, layer: Linear, routes: Routes | None, tile: Tile, dtype: torch.dtype
) -> Tensor:
    if tile.kernel == "torch":
        weight = widened_copy(layer, x.values.dtype) if layer.is_widened else layer.weight
        if dtype == x.values.dtype:
            return F.linear(x.values, weight, layer.bias)[None]
        return torch.mm(x.values, weight.T, out_dtype=dtype)[None]
    shape = (tile.splits, _rows(x, routes), layer.weight.shape[-2])
    out = x.values.new_empty(shape, dtype=dtype if tile.splits == 1 else torch.float32)
    if tile.kernel == "hopper":
        from rorqual.ops.matmul import hopper  # late: see `Platform.has_gluon`

        hopper.matmul(x, layer, routes, Activation(out[0]), gated=False)
    elif tile.kernel == "resident":
        from rorqual.ops.matmul import hopper_resident

        hopper_resident.matmul(x, layer, routes, tile, out)
    elif tile.kernel == "short":
        assert routes is not None
        portable_short.matmul(x, layer, routes, tile, out[0])
    elif tile.kernel in ("widened", "fp4"):
        _run_widening(x.values, layer, routes, tile, out[0], None)
    else:
        portable.matmul(x, layer, routes, tile, out, gated=False)
    return out


def _run_widening(
    x: Tensor, layer: Linear, routes: Routes | None, tile: Tile, out: Tensor, limit: float | None
) -> None:
    """With a `limit`, which may be 0 for none, it is gated."""
    from rorqual.ops.matmul import hopper_fp4, hopper_widened

    (hopper_fp4 if tile.kernel == "fp4" else hopper_widened).matmul(
        x, layer, routes, tile, out, limit
    )


def _finish(
    parts: Tensor, out: Activation, feeds: Linear, gated: bool = False, limit: float = 0
) -> None:
    """Sums the splits, gates them, and writes `out`: only its FP8 form, if it has one."""
    rows, width = out.values.shape
    at_once = 4 if parts.shape[0] > 1 else 16
    launch(
        _finish_kernel, (-(-rows // at_once), -(-width // 128)),
        parts, out.values, out.quantised, out.scale, rows, width, parts.stride(1),
        0 if out.quantised is None else out.quantised.shape[0],
        parts.shape[0], gated, feeds.power_of_two_scales, at_once, float(limit),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _finish_kernel(
    parts, values, quantised, scales, rows, width, stride, scale_stride,
    SPLITS: tl.constexpr, GATED: tl.constexpr, POWER_OF_TWO: tl.constexpr, ROWS: tl.constexpr,
    LIMIT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next(PDL)
    wait_for_inputs(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    inside = (row < rows)[:, None] & (column < width)
    total, up = tl.zeros((ROWS, 128), tl.float32), tl.zeros((ROWS, 128), tl.float32)
    for split in tl.static_range(SPLITS):
        part = parts + (split * rows + row)[:, None] * stride + column
        total += tl.load(part, inside, 0.0).to(tl.float32)
        if GATED:
            up += tl.load(part + width, inside, 0.0).to(tl.float32)
    result = total.to(values.dtype.element_ty)
    if GATED:
        result = swiglu(result, up.to(result.dtype), LIMIT)
    at = row[:, None] * width + column
    if quantised is None:
        tl.store(values + at, result, inside)
    else:
        small, scale = quantise_groups(result, quantised.dtype.element_ty, POWER_OF_TWO)
        tl.store(quantised + at, small, inside)
        tl.store(scales + tl.program_id(1) * scale_stride + row, scale, row < rows)
