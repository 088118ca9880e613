"""A few tokens' small experts, in two kernels with nothing between them."""

from collections.abc import Callable

from torch import Tensor

from rorqual.config.model import FP8_BLOCK
from rorqual.ops.batch import Activation
from rorqual.ops.matmul.dispatch import gated_matmul
from rorqual.ops.matmul.quantise import takes_fp8
from rorqual.ops.moe import gemv, portable_down
from rorqual.ops.moe.routing import Routes
from rorqual.ops.runtime.launch import platform
from rorqual.ops.weights import Linear, Mlp

DownAndSum = Callable[[Tensor, Linear, Routes], Tensor]


def gate_and_up(x: Activation, stack: Mlp, routes: Routes) -> Tensor:
    if gemv.suits_gate_and_up(stack.gate_up, routes):
        return gemv.gate_and_up(x, stack, routes)
    if platform().has_gluon:
        from rorqual.ops.moe import hopper_few  # late: see `Platform.has_gluon`

        if hopper_few.suits_gate_and_up(stack.gate_up):
            return hopper_few.gate_and_up(x, stack, routes)
    return gated_matmul(x, stack, routes, quantise=False).values


def down_kernel(down: Linear, routes: Routes) -> DownAndSum | None:
    """If one suits. A program of it holds some rows of all of a token's down projections."""
    tokens, picks = routes.experts.shape
    if routes.order is not None or not tokens or platform().invariant:
        return None
    if not takes_fp8(down):
        return gemv.down_and_sum if gemv.suits_down(down, routes) else None
    is_even = down.block_rows == FP8_BLOCK and down.weight.shape[-2] % FP8_BLOCK == 0
    if not (is_even and down.inputs in (128, 256, 512)):
        return None
    if platform().has_gluon:
        from rorqual.ops.moe import hopper_few

        return hopper_few.down_and_sum if picks <= hopper_few.MOST_PICKS else None
    fits = tokens <= portable_down.MOST_TOKENS and picks <= portable_down.MOST_PICKS
    return portable_down.down_and_sum if fits else None
