"""The sizes of each kind of attention: what one rank holds, caches and computes in a layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from rorqual.config.cache import CacheFormat, CacheSpec, Plane, Rounding
from rorqual.config.families import AttentionKind
from rorqual.config.model import ModelConfig
from rorqual.config.v4 import KEPT_STATES, V4Config


@dataclass(frozen=True)
class AttentionShape(ABC):
    model: ModelConfig
    ranks: int  # that share the heads

    @property
    def heads(self) -> int:
        return self.model.num_attention_heads // self.ranks

    @property
    @abstractmethod
    def kv_heads(self) -> int:
        """Those in the cache."""

    @property
    @abstractmethod
    def rotary_dim(self) -> int: ...

    @property
    @abstractmethod
    def value_dim(self) -> int: ...

    @property
    @abstractmethod
    def weights(self) -> int:
        """How many numbers the projections hold."""

    @property
    @abstractmethod
    def decode_channels(self) -> int:
        """The products that one head makes with one key and its value, as they are cached."""

    @property
    @abstractmethod
    def prefill_channels(self) -> int:
        """The same, where each head has keys and values of its own."""

    @abstractmethod
    def planes(self, cache: CacheFormat, layer: int) -> tuple[Plane, ...]:
        """What a layer caches, attention's own plane first. MTP's layer follows the last."""

    @property
    def top_k(self) -> int | None:
        """The most tokens of its context that a token attends to, if it chooses among them."""
        return None

    def keys_seen(self, context: float) -> float:
        return min(context, self.top_k or context)

    def cache_spec(self, cache: CacheFormat, *, draft: bool = False) -> CacheSpec:
        layers = range(self.model.num_hidden_layers + draft * self.model.draft_layers)
        return CacheSpec(tuple(self.planes(cache, layer) for layer in layers))


class GqaShape(AttentionShape):
    @property
    def kv_heads(self) -> int:
        return max(1, self.model.num_key_value_heads // self.ranks)

    @property
    def rotary_dim(self) -> int:
        return self.model.head_dim

    @property
    def value_dim(self) -> int:
        return self.model.head_dim

    @property
    def weights(self) -> int:
        return 2 * self.model.hidden_size * (self.heads + self.kv_heads) * self.model.head_dim

    @property
    def decode_channels(self) -> int:
        return 2 * self.model.head_dim

    @property
    def prefill_channels(self) -> int:
        return self.decode_channels

    def planes(self, cache: CacheFormat, layer: int) -> tuple[Plane, ...]:
        return (cache.key_value(self.kv_heads, self.model.head_dim),)


class MlaShape(AttentionShape):
    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def rotary_dim(self) -> int:
        return self.model.qk_rope_head_dim

    @property
    def value_dim(self) -> int:
        return self.model.v_head_dim

    @property
    def weights(self) -> int:
        model, heads, nope = self.model, self.heads, self.model.qk_nope_head_dim
        return (
            model.hidden_size * (model.q_lora_rank + model.kv_lora_rank + self.rotary_dim)
            + (model.q_lora_rank or model.hidden_size) * heads * (nope + self.rotary_dim)
            + model.kv_lora_rank * heads * (nope + self.value_dim)
            + heads * self.value_dim * model.hidden_size
        )

    @property
    def decode_channels(self) -> int:
        return 2 * self.model.kv_lora_rank + self.rotary_dim

    @property
    def prefill_channels(self) -> int:
        return self.model.qk_nope_head_dim + self.rotary_dim + self.value_dim

    def planes(self, cache: CacheFormat, layer: int) -> tuple[Plane, ...]:
        return (cache.latent(self.model.kv_lora_rank, self.rotary_dim),)


class SparseMlaShape(MlaShape):
    @property
    def top_k(self) -> int:
        return self.model.index_topk

    def planes(self, cache: CacheFormat, layer: int) -> tuple[Plane, ...]:
        """Index keys are in FP8, as the models were trained, unless everything is in float32."""
        if not self.model.has_indexer(layer):
            return super().planes(cache, layer)
        stored = "float32" if cache.dtype == "float32" else "uint8"
        keys = Plane("index_key", self.model.index_head_dim, stored)
        return (*super().planes(cache, layer), keys, Plane("index_scale", 1, "float32"))


class CompressedShape(AttentionShape):
    """V4's and V4.1's: an entry is both key and value, for every head."""

    INDEX_ROUNDING = Rounding(4, 32)

    @property
    def v4(self) -> V4Config:
        assert self.model.v4
        return self.model.v4

    @property
    def kv_heads(self) -> int:
        return 1

    @property
    def rotary_dim(self) -> int:
        return self.model.qk_rope_head_dim

    @property
    def value_dim(self) -> int:
        return self.model.head_dim

    @property
    def weights(self) -> int:
        model, channels = self.model, self.heads * self.model.head_dim
        groups = self.v4.o_groups // self.ranks
        return (
            model.hidden_size * (model.q_lora_rank + model.head_dim)
            + channels * (model.q_lora_rank + self.v4.o_lora_rank)
            + groups * self.v4.o_lora_rank * model.hidden_size
        )

    @property
    def decode_channels(self) -> int:
        return 2 * self.model.head_dim

    @property
    def prefill_channels(self) -> int:
        return self.decode_channels

    @property
    def window_rounding(self) -> Rounding:
        return Rounding(8, 32) if self.v4.is_v41 else Rounding(8, 64, tail=self.rotary_dim)

    @property
    def compressed_rounding(self) -> Rounding:
        return Rounding(4, 16, e4m3_scales=True) if self.v4.is_v41 else self.window_rounding

    def planes(self, cache: CacheFormat, layer: int) -> tuple[Plane, ...]:
        model, v4, kind = self.model, self.v4, self.v4.layer(layer)
        window = v4.sliding_window
        near = cache.trained("window", model.head_dim, self.window_rounding)
        planes = [near._replace(window=window)]
        if layer == 0 and v4.engram_layer_ids:
            planes.append(Plane("folded_id", 1, "int32", window))
        if not kind.compresses:
            return tuple(planes)

        entries = [("compressed", model.head_dim, self.compressed_rounding)]
        if kind.is_sparse:
            entries.append(("index_key", model.index_head_dim, self.INDEX_ROUNDING))
        planes += [cache.trained(*entry)._replace(stride=kind.ratio) for entry in entries]
        if kind.ratio > 1:  # V4.1's index keys come from its entries, and have no compressor
            stride, states = v4.page_unit // KEPT_STATES, 2 * (1 + kind.overlaps)
            for name, channels, _ in entries[:1] if v4.is_v41 else entries:
                planes.append(Plane(f"{name}_state", states * channels, "float32", window, stride))
        return tuple(planes)


_SHAPES: dict[AttentionKind, type[AttentionShape]] = {
    "gqa": GqaShape,
    "mla": MlaShape,
    "sparse_mla": SparseMlaShape,
    "compressed": CompressedShape,
}


def attention_shape(model: ModelConfig, ranks: int = 1) -> AttentionShape:
    return _SHAPES[model.family.attention](model, ranks)
