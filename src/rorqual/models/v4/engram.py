"""Engram: before some layers, the n-grams that end at a token add what tables say of them."""

from collections.abc import Callable

from torch import Tensor

from rorqual.config.v4 import STREAMS
from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.loading.engram import EngramSource
from rorqual.models.loading.sources import WeightSlice
from rorqual.models.v4.layer import Streams
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.runtime.side_stream import start_beside


class Engram:
    """Each rank looks up the rows that it holds, for every attention group's tokens."""

    def __init__(self, builder: LayerBuilder, tables: EngramSource, layer: int) -> None:
        config, source, name = builder.config, builder.source, f"layers.{layer}.engram"
        v4, hidden = config.v4, config.hidden_size
        assert v4
        self.ops, self.comm, self.eps = builder.ops, builder.comm, config.rms_norm_eps
        self.dtype = source.dtype
        self.table = tables.table(layer, planning=source.device.type == "meta")
        first = v4.engram_layer_ids.index(layer) * v4.engram_rows
        self.columns = slice(first, first + v4.engram_rows)
        shape = ((STREAMS + 1) * hidden, v4.engram_rows * v4.engram_head_dim)
        self.projection = source.linear(WeightSlice.of(f"{name}.wkv", *shape))
        self.gains = (
            source.array(f"{name}.q_weight", STREAMS, hidden),
            source.array(f"{name}.k_weight", STREAMS, hidden),
        )

    def fetch(self, rows: Tensor) -> Callable[[], Tensor]:
        """Starts to bring the rows across the bus, and gives a function that waits for them."""
        ours = rows[:, self.columns]
        return start_beside(
            lambda: self.ops.engram_lookup(ours, self.table, self.dtype), rows.device
        )

    def __call__(self, streams: Streams, fetched: Tensor, batch: ForwardBatch) -> Streams:
        embedded = Activation(self.comm.sum_tokens(fetched, batch.group_tokens))
        keys_value = self.ops.linear(embedded, self.projection)
        values = self.ops.engram_update(streams.values, keys_value, self.gains, self.eps)
        return streams._replace(values=values)
