"""Reading a sublayer's input from the streams, [tokens, 4, hidden], and writing its output back.

A mix is float32 [tokens, 24]: 4 weights with which the streams are read, 4 with which the output
is written, and a 4 x 4 matrix whose entry [i, j] is the share of stream i in the new stream j.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rorqual.config.v4 import STREAMS
from rorqual.ops.norm.twin import rms_norm
from rorqual.ops.weights import Norm

MIX = STREAMS * (STREAMS + 2)


@dataclass(frozen=True)
class Mixer:
    """Makes a mix from the streams themselves. The head's makes only the first 4 numbers."""

    weight: Tensor  # float32 [24 or 4, 4 * hidden]
    base: Tensor  # float32 [24 or 4]
    scale: Tensor  # float32 [3 or 1]: one for each part of the mix
    eps: float
    iterations: int  # of Sinkhorn's, which brings the matrix's rows and columns to sum to 1


def read_streams(
    streams: Tensor, mixer: Mixer | None, given: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor | None]:
    """The normed input, and the mixer's mix. The streams are read by `given`, or else by that."""
    wide = streams.float()
    mix = _mix(wide.flatten(1), mixer, norm.eps) if mixer else None
    weights = mix if given is None else given
    assert weights is not None
    return rms_norm((weights[:, :STREAMS, None] * wide).sum(1).to(streams.dtype), norm), mix


def write_streams(output: Tensor, streams: Tensor, mix: Tensor) -> Tensor:
    _, written, kept = mix.tensor_split([STREAMS, 2 * STREAMS], 1)
    carried = kept.unflatten(1, (STREAMS, STREAMS)).mT @ streams.float()
    return (written[:, :, None] * output.float()[:, None] + carried).to(streams.dtype)


def add_outputs(one: Tensor, other: Tensor) -> Tensor:
    """Of two parts of a sublayer."""
    return one + other


def _mix(flat: Tensor, mixer: Mixer, norm_eps: float) -> Tensor:
    z = F.linear(flat, mixer.weight) * torch.rsqrt(flat.square().mean(1, keepdim=True) + norm_eps)
    edges, eps = [STREAMS, 2 * STREAMS], mixer.eps
    parts = zip(z.tensor_split(edges, 1), mixer.scale, mixer.base.tensor_split(edges))
    read, *rest = (part * scale + base for part, scale, base in parts)
    if not rest:
        return read.sigmoid() + eps
    written, kept = rest
    kept = kept.unflatten(1, (STREAMS, STREAMS)).softmax(2) + eps
    kept = kept / (kept.sum(1, keepdim=True) + eps)
    for _ in range(mixer.iterations - 1):
        kept = kept / (kept.sum(2, keepdim=True) + eps)
        kept = kept / (kept.sum(1, keepdim=True) + eps)
    return torch.cat([read.sigmoid() + eps, 2 * written.sigmoid(), kept.flatten(1)], 1)
