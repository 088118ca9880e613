"""How `hopper`'s two multiplying groups take turns at the tensor cores, in Gluon.

Left alone they fall into step, and both scale their products while the tensor cores stand idle.
Each group has a named barrier, at which it waits and the other arrives. Triton uses the first few.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def take(GROUP: gl.constexpr, needed):
    _barrier("sync", GROUP, needed)


@gluon.jit
def give(GROUP: gl.constexpr, needed):
    _barrier("arrive", 1 - GROUP, needed)


@gluon.jit
def _barrier(ACTION: gl.constexpr, GROUP: gl.constexpr, needed):
    gl.inline_asm_elementwise(_assembly(ACTION, GROUP), "=r,r", [needed], gl.int32, False, 1)


@gluon.constexpr_function
def _assembly(action, group):
    step = f"@needed bar.{action} {8 + group}, 256;"
    return f"{{ .reg .pred needed; setp.ne.s32 needed, $1, 0; {step} mov.b32 $0, 0; }}"
