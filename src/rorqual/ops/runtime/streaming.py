"""Copies of weights that a step reads once, which should be the first to leave the L2 cache.

They would otherwise push out the results that the next kernel is about to read. Before Triton 3.9,
Gluon cannot ask for that, so such a copy follows a comment, and gets its hint in the assembly.
"""

import re
from typing import Any

from triton import knobs
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.runtime.async_copies import copy_tile

_MARK = gl.constexpr("// read once")
_MARKED_COPY = re.compile(
    rf"{_MARK.value}(.*?)((?:@\S+ )?cp\.async\.bulk\.tensor\S*) ([^;]*);", re.DOTALL
)
_HINTED_COPY = (
    r"\1{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
    r"\2.L2::cache_hint \3, policy; }"
)


@gluon.jit
def stream_tile(descriptor, corner, barrier, shared):
    """As `copy_tile`."""
    gl.inline_asm_elementwise(_MARK, "=r", [], gl.int32, False, 1)
    copy_tile(descriptor, corner, barrier, shared)


def _add_hints(_: object = None, stages: Any = None, *__: object) -> tuple[str, int]:
    """Triton calls this with a kernel's stages, and from 3.7 also without, for a cache key."""
    if stages and (make_ptx := stages.get("ptx")):
        stages["ptx"] = lambda *source: _MARKED_COPY.sub(_HINTED_COPY, make_ptx(*source))
    return "", 0


knobs.runtime.add_stages_inspection_hook = _add_hints
