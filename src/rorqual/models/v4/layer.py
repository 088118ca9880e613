"""A layer: attention and experts, each between hyper-connections."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.config.v4 import STREAMS, LayerKind
from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.v4.attention import Attention
from rorqual.models.v4.experts import experts
from rorqual.ops.batch import ForwardBatch
from rorqual.ops.kv_cache import LayerCache
from rorqual.ops.streams.twin import MIX, Mixer


class Streams(NamedTuple):
    values: Tensor  # [tokens, 4, hidden]
    late_mix: Tensor | None = None  # in V4.1 a sublayer reads by the mix of the one before

    @classmethod
    def of(cls, embedded: Tensor, *, is_late: bool) -> "Streams":
        values = embedded[:, None].repeat(1, STREAMS, 1)
        if not is_late:
            return cls(values)
        first_only = embedded.new_zeros((len(embedded), MIX), dtype=torch.float32)
        first_only[:, 0].fill_(1)
        return cls(values, first_only)


class Connection:
    """The way from the streams into a sublayer or the head, and back."""

    def __init__(self, builder: LayerBuilder, name: str | None, norm: str, size: int = MIX) -> None:
        """Without a `name` it makes no mix."""
        self.ops, self.norm, self.mixer = builder.ops, builder.norm(norm), None
        if name:
            v4, width = builder.config.v4, STREAMS * builder.config.hidden_size
            assert v4
            shapes = {"fn": (size, width), "base": (size,), "scale": (3 if size == MIX else 1,)}
            weight, base, scale = (
                builder.source.array(f"{name}_{part}", *shape, dtype=torch.float32)
                for part, shape in shapes.items()
            )
            self.mixer = Mixer(weight, base, scale, v4.hc_eps, v4.hc_sinkhorn_iters)

    @classmethod
    def to_head(cls, builder: LayerBuilder, prefix: str) -> "Connection":
        assert builder.config.v4
        name = None if builder.config.v4.is_v41 else f"{prefix}hc_head"
        return cls(builder, name, f"{prefix}norm", STREAMS)

    def read(self, streams: Streams) -> tuple[Tensor, Tensor | None]:
        return self.ops.read_streams(streams.values, self.mixer, streams.late_mix, self.norm)

    def write(self, output: Tensor, streams: Streams, mix: Tensor | None) -> Streams:
        assert mix is not None
        values = self.ops.write_streams(output, streams.values, mix)
        return Streams(values, None if streams.late_mix is None else mix)


class Layer:
    def __init__(self, builder: LayerBuilder, name: str, kind: LayerKind, block: int = 0) -> None:
        self.comm, self._routes_by_token = builder.comm, kind.routes_by_token
        self.around_attention = Connection(builder, f"{name}.hc_attn", f"{name}.attn_norm")
        self.attention = Attention(builder, f"{name}.attn", kind, block)
        self.around_experts = Connection(builder, f"{name}.hc_ffn", f"{name}.ffn_norm")
        self.experts = experts(builder, f"{name}.ffn", kind)

    def __call__(self, streams: Streams, cache: LayerCache, batch: ForwardBatch) -> Streams:
        return self.feed_forward(self.attend(streams, cache, batch), batch)

    def attend(self, streams: Streams, cache: LayerCache, batch: ForwardBatch) -> Streams:
        x, mix = self.around_attention.read(streams)
        x = self.comm.heads.all_reduce(self.attention(x, cache, batch))
        return self.around_attention.write(x, streams, mix)

    def feed_forward(
        self, streams: Streams, batch: ForwardBatch, tokens: Tensor | None = None
    ) -> Streams:
        x, mix = self.around_experts.read(streams)
        x = self.experts(x, tokens if self._routes_by_token else None, batch)
        return self.around_experts.write(x, streams, mix)
