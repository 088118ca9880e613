"""Bringing weights into the L2 cache while the memory would be idle, from Hopper on."""

import triton
import triton.language as tl
from torch import Tensor


def first_bytes(weight: Tensor, most: int) -> tuple[Tensor, int]:
    """The arguments of `prefetch`, for up to `most` bytes of a contiguous tensor."""
    return weight, min(weight.nbytes, most) // 16 * 16 if weight.data_ptr() % 16 == 0 else 0


def all_or_none(weight: Tensor, most: int) -> tuple[Tensor, int]:
    """The same, but with nothing to fetch if the tensor has more."""
    return first_bytes(weight, most if weight.nbytes <= most else 0)


@triton.jit
def prefetch(data, size, PDL: tl.constexpr):
    """Starts to bring `size` bytes into the L2 cache. Both it and `data` are multiples of 16.

    The first programs of a grid of up to two dimensions, which start early, each take a share.
    """
    if PDL:
        parts = tl.minimum(tl.num_programs(0) * tl.num_programs(1), 128)
        part = tl.minimum(tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), parts)
        each = tl.minimum(tl.cdiv(size, 128 * parts) * 128, 1 << 18)
        start, length = data.to(tl.int64) + part * each, tl.minimum(each, size - part * each)
        tl.inline_asm_elementwise(
            """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;
            setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2; }""",
            "=&r,l,r", [start, tl.where(part < parts, length, 0)], tl.int32, False, 1,
        )  # fmt: skip
