"""The decoder of DeepSeek-V4 and V4.1."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
from torch import Tensor

from rorqual.config.attention import attention_shape
from rorqual.config.rope import RopeConfig
from rorqual.config.tree_shape import TreeShape
from rorqual.models.layers.builder import LayerBuilder
from rorqual.models.layers.rope import rope_table
from rorqual.models.loading.engram import EngramSource
from rorqual.models.model import Model
from rorqual.models.v4.drafts import Dspark, StreamMtp, with_streams
from rorqual.models.v4.engram import Engram
from rorqual.models.v4.layer import Connection, Layer, Streams
from rorqual.ops.batch import Activation, ForwardBatch
from rorqual.ops.engram.hashing import NgramHasher
from rorqual.ops.kv_cache import KvCache


class StreamDecoder(Model):
    def __init__(self, builder: LayerBuilder, tables: EngramSource, widest: TreeShape) -> None:
        super().__init__(builder, "embed")
        config, source, v4 = builder.config, builder.source, builder.config.v4
        assert v4
        self._is_late = v4.is_v41
        unstretched = msgspec.structs.replace(
            config, rope=RopeConfig("default", v4.window_rope_theta)
        )
        windowed = replace(builder, rope=rope_table(unstretched, len(builder.rope), source.device))
        kinds = [v4.layer(index) for index in range(config.num_hidden_layers)]
        self.layers = [
            Layer(builder if kind.ratio else windowed, f"layers.{index}", kind)
            for index, kind in enumerate(kinds)
        ]
        self.engrams = {index: Engram(builder, tables, index) for index in v4.engram_layer_ids}
        self.hasher = None
        if self.engrams:
            folded_ids = tables.folded_ids(planning=source.device.type == "meta")
            self.hasher = NgramHasher.of(v4, folded_ids)
        self.to_head = Connection.to_head(builder, "")
        self.head = builder.vocabulary("head")

        self.dspark = None
        if widest.steps and config.draft_block:
            # A step has room past a row's context for as many entries as its tree has nodes.
            self.block_drafter = self.dspark = Dspark(
                windowed, min(config.draft_block, widest.nodes)
            )
        elif widest.steps:
            self.mtp = StreamMtp(windowed)
            self.hidden_width += self.mtp.width
        self.weight_bytes = source.bytes
        shape = attention_shape(config, self.comm.rank.heads.count)
        self.cache_spec = shape.cache_spec(builder.cache_format, draft=widest.steps > 0)

    def __call__(self, tokens: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor:
        streams = Streams.of(self.embed(tokens), is_late=self._is_late)
        rows = self._engram_rows(tokens, cache, batch)
        taps, tapped = self.dspark.taps if self.dspark else [], {}

        def tap(depth: int) -> None:
            if depth in taps:
                tapped[depth] = streams.values.mean(1)

        def fetch_for(index: int) -> Callable[[], Tensor] | None:
            engram = self.engrams.get(index)
            return engram.fetch(rows) if engram and rows is not None else None

        fetching = fetch_for(0)
        for index, (layer, layer_cache) in enumerate(zip(self.layers, cache.layers)):
            tap(index)
            if fetching:
                streams = self.engrams[index](streams, fetching(), batch)
            streams = layer.attend(streams, layer_cache, batch)
            fetching = fetch_for(index + 1)  # no sooner, since a graph may end at attention
            streams = layer.feed_forward(streams, batch, tokens)
        tap(len(self.layers))
        if self.dspark:
            caches = cache.layers[len(self.layers) :]
            self.dspark.write_cache([tapped[depth] for depth in taps], caches, batch)
        normed, _ = self.to_head.read(streams)
        return with_streams(normed, streams) if self.mtp else normed

    def logits(self, hidden: Tensor, shares: tuple[int, ...] | None = None) -> Tensor:
        return super().logits(hidden[:, : self.config.hidden_size].contiguous(), shares)

    def _engram_rows(self, tokens: Tensor, cache: KvCache, batch: ForwardBatch) -> Tensor | None:
        """Of every attention group's tokens."""
        if not (hasher := self.hasher):
            return None

        def rows(batch: ForwardBatch, tokens: Tensor) -> Activation:
            return Activation(hasher.rows(tokens, cache.layers[0]["folded_id"], batch.places))

        return self.comm.gather_tokens(batch.attend(rows, tokens).values, batch.group_tokens)
