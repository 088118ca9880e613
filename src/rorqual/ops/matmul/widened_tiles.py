"""How a matmul is cut up if its weights are MXFP4, or FP8 in blocks of 32.

The rules for Hopper were fitted to one --tp 8 rank of V4.1-Flash, on an H100 and an H200.
"""

import torch

from rorqual.ops.matmul.tiles import (
    MOST_SPLITS,
    SMALLEST_BLOCK,
    MatmulShape,
    Tile,
    portable_tile,
    programs,
)
from rorqual.ops.matmul.widen import scales_fit_bfloat16, widens_in_pairs
from rorqual.ops.runtime.platform import Platform
from rorqual.ops.weights import Linear

_COPIED_FROM = 256  # tokens, from which a dense matrix is widened whole for cuBLAS or hipBLAS
_SHORT, _LONG = 512, 2048  # inputs


def widened_tile(
    problem: MatmulShape, layer: Linear, dtype: torch.dtype, platform: Platform
) -> Tile:
    """`problem` has the input's bits, since that is how the weights reach the tensor cores."""
    portable = portable_tile(problem, platform)
    if platform.invariant or platform.name == "cpu":
        return portable
    if not problem.block and problem.tokens >= _COPIED_FROM:
        return Tile("torch")
    if not (platform.has_gluon and widens_in_pairs(dtype) and scales_fit_bfloat16(layer)):
        return portable
    if (problem.block or problem.tokens) <= SMALLEST_BLOCK:
        return _for_few_tokens(problem, 32 if layer.is_fp4 else 16)
    if not problem.block:
        return _for_some_tokens(problem, platform)
    if not layer.is_fp4:
        return portable
    if problem.inputs <= _SHORT and problem.block == 128:
        return Tile("fp4", problem.block, 128, 64, 1, 8, 4)
    return Tile("fp4", problem.block, 64, 64, 1, 4, 3)


def _for_some_tokens(problem: MatmulShape, platform: Platform) -> Tile:
    """Each of `widened`'s programs reads whole tokens, which costs too much if they are long."""
    if problem.inputs <= _SHORT:
        return Tile("widened", 32, 64, 64, 1, 2, 5)
    if problem.inputs < _LONG:
        return Tile("widened", 32, 32, 256, 1, 4, 4)
    warps = 4 if problem.outputs <= 1024 else 8
    tile = Tile("portable", 64, 16 * warps, 128, 1, warps, 4)
    splits = min(platform.processors // programs(problem, tile), problem.inputs // 512, MOST_SPLITS)
    return tile._replace(splits=max(splits, 1))


def _for_few_tokens(problem: MatmulShape, run: int) -> Tile:
    """A thread reads `run` channels at once. `stages` is how many steps ahead it reads them."""
    tokens = 8 if problem.block else max(problem.tokens, 8)
    if problem.inputs <= _SHORT:
        warps = 4 if problem.block else 1
        return Tile("widened", tokens, 32 * warps, 64, 1, warps, 5)
    if problem.outputs > 8192:
        return Tile("widened", tokens, 16, 8 * 4 * run, 1, 8, 4)
    warps = 4 if problem.inputs < _LONG or problem.blocks > 32 else 8
    return Tile("widened", tokens, 16, warps * 4 * run, 1, warps, 5 if problem.block else 10)
