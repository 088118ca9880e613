"""Random weights for timing and testing single ops. A matmul keeps its input's spread."""

import math
from dataclasses import dataclass, replace

import torch

from rorqual.config.layout import Shard
from rorqual.config.model import FP8_BLOCK
from rorqual.ops.matmul.fp4 import MX_BLOCK
from rorqual.ops.weights import Linear, Mlp, Moe, Norm, Router


@dataclass(frozen=True)
class RandomWeights:
    device: torch.device
    dtype: torch.dtype = torch.bfloat16  # of activations
    fp8: torch.dtype | None = None
    generator: torch.Generator | None = None

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return empty.normal_(generator=self.generator)

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.normal(width) / 8, 1e-6)

    def linear(self, *shape: int, block_rows: int = FP8_BLOCK) -> Linear:
        *stack, outputs, inputs = shape
        if self.fp8 is None:
            return Linear(self.normal(*shape).mul_(inputs**-0.5))
        blocks = (*stack, -(-outputs // block_rows), inputs // FP8_BLOCK)
        scale = (self.normal(*blocks, dtype=torch.float32) / 4).exp() * inputs**-0.5 / 16
        weight = torch.empty(shape, dtype=self.fp8, device=self.device)
        # One matrix at a time, since a whole stack in bfloat16 may not fit.
        for matrix in () if weight.is_meta else weight.view(-1, outputs, inputs):
            matrix.copy_(self.normal(outputs, inputs).mul_(16))
        return Linear(weight, scale, None, block_rows)

    def widened(self, *shape: int, fp4: bool) -> Linear:
        """In MXFP4, or in FP8 with blocks of 32 x 32."""
        *stack, outputs, inputs = shape
        rows = 1 if fp4 else MX_BLOCK
        exponents = self.normal(
            *stack, -(-outputs // rows), inputs // MX_BLOCK, dtype=torch.float32
        )
        exponents = (exponents / 2 - math.log2((3 if fp4 else 16) * inputs**0.5)).round()
        if not fp4:
            weight = replace(self, fp8=torch.float8_e4m3fn).linear(*shape).weight
            return Linear(weight, exponents.exp2(), None, rows, True, MX_BLOCK)
        codes = torch.empty((*stack, outputs, inputs // 2), dtype=torch.uint8, device=self.device)
        codes.random_(256, generator=self.generator)
        return Linear(codes, (exponents + 127).to(torch.uint8), None, rows, block_columns=MX_BLOCK)

    def mlp(self, hidden: int, width: int, *stack: int) -> Mlp:
        return Mlp(self.linear(*stack, 2 * width, hidden), self.linear(*stack, hidden, width))

    def router(self, hidden: int, experts: int, top_k: int, groups: int = 1) -> Router:
        """With groups it routes as V3 does, and without as V2-Lite does."""
        weight = self.normal(experts, hidden).mul_(hidden**-0.5)
        if groups == 1:
            return Router(weight, None, False, top_k, 1, 1, False, 1.0)
        bias = torch.zeros(experts, device=self.device)
        return Router(weight, bias, True, top_k, groups, groups // 2, True, 2.5)

    def moe(self, router: Router, width: int, shared: int, part: Shard = Shard()) -> Moe:  # noqa: B008
        experts, hidden = router.weight.shape
        held = part.of(experts)
        return Moe(router, self.mlp(hidden, width, len(held) + shared), held, shared, part)
