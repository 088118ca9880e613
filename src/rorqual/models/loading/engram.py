"""What Engram needs of a checkpoint beside its weights: the tables, and the folded token ids.

The tables are far too large for a device. The ranks share out their rows, so a replica holds one
copy. A CPU maps its rows from the files. A GPU reads them across the bus, from pinned memory.
"""

import math
import mmap
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from rorqual.config.layout import Shard
from rorqual.config.model import ModelConfig
from rorqual.config.shards import StoredTensor, stored_tensors
from rorqual.config.v4 import V4Config
from rorqual.errors import ConfigError
from rorqual.models.loading.files import BLOCK_BYTES, ShardFiles
from rorqual.ops.engram.twin import EngramTable
from rorqual.ops.matmul.fp4 import MX_BLOCK
from rorqual.ops.runtime.pinning import pin_in_place

_THREADS = 8
_DUMMY_BYTES = {"F8_E4M3": 0x38, "F8_E8M0": 0x7F}  # both mean 1


def fold_ids(tokenizer: Tokenizer) -> list[int]:
    """Numbers the tokens' texts in order, without their case, accents and outer space."""
    plain = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip, numbers, folded = normalizers.Strip(), dict[str, int](), []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # part of a character
            key = tokenizer.id_to_token(token) or text
        elif (key := plain.normalize_str(text)) != " ":
            key = strip.normalize_str(key) or text
        folded.append(numbers.setdefault(key, len(numbers)))
    return folded


@dataclass(frozen=True)
class EngramSource:
    """Like a `Source`, it is asked twice. The first time, `planning`, it only checks."""

    model: ModelConfig
    folder: Path | None  # None for dummy weights
    device: torch.device
    part: Shard
    progress: Callable[[str], None]

    def folded_ids(self, *, planning: bool) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(self.model.vocab_size, dtype=torch.int32, device=self.device)
        return torch.tensor(self._folded, dtype=torch.int32).to("meta" if planning else self.device)

    def table(self, layer: int, *, planning: bool) -> EngramTable:
        config = self._config
        total = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
        rows, width, name = self.part.of(total), config.engram_head_dim, f"layers.{layer}.engram"
        values, scales = (
            self._rows(f"{name}.embed.{suffix}", dtype, (total, columns), rows, planning)
            for suffix, dtype, columns in (
                ("weight", "F8_E4M3", width),
                ("scale", "F8_E8M0", width // MX_BLOCK),
            )
        )
        return EngramTable(values, scales, rows.start)

    @property
    def _config(self) -> V4Config:
        assert self.model.v4
        return self.model.v4

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        return stored_tensors(self.folder) if self.folder else {}

    @cached_property
    def _folded(self) -> list[int]:
        vocabulary, expected = self.model.vocab_size, self._config.engram_compressed_vocab_size
        if not self.folder:
            return [token % expected for token in range(vocabulary)]
        path = self.folder / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # it raises no narrower kind
            raise ConfigError(f"Engram hashes tokens by their text in {path}: {error}") from None
        folded = fold_ids(tokenizer)
        if (found := len(set(folded))) != expected:
            raise ConfigError(
                f"{path} folds to {found} tokens, and engram_compressed_vocab_size is {expected}"
            )
        pad = folded[self._config.engram_pad_token_id]
        return folded + [pad] * (vocabulary - len(folded))

    def _rows(
        self, name: str, dtype: str, whole: tuple[int, int], rows: range, planning: bool
    ) -> Tensor:
        shape, stored = (len(rows), whole[1]), None
        if self.folder and self.device.type != "meta":
            stored = self._stored.get(name)
            if not stored or (stored.dtype, stored.shape) != (dtype, whole):
                raise ConfigError(f"{self.folder} must hold {name}, as {dtype} {list(whole)}")
            stored = stored._replace(offset=stored.offset + rows.start * whole[1])
        if planning:
            return torch.empty(shape, dtype=torch.uint8, device="meta")
        if stored and self.device.type == "cpu":
            return _mapped(stored, shape)
        return self._copied(name, stored, shape, _DUMMY_BYTES[dtype])

    def _copied(
        self, name: str, stored: StoredTensor | None, shape: tuple[int, int], dummy: int
    ) -> Tensor:
        size = math.prod(shape)
        if size > (free := psutil.virtual_memory().available):
            raise ConfigError(
                f"this rank's rows of {name} take {size / 2**30:.1f} GiB of host memory, "
                f"and {free / 2**30:.1f} GiB are free"
            )
        memory = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)

        def fill(start: int) -> None:
            block = memory[start : start + BLOCK_BYTES]
            if stored:
                files.read_into(block.data, stored.path, stored.offset + start)
            else:
                block.fill(dummy)

        starts = range(0, size, BLOCK_BYTES)
        with (
            ShardFiles([stored.path] if stored else []) as files,
            ThreadPoolExecutor(_THREADS) as pool,
        ):
            for done, _ in enumerate(pool.map(fill, starts), 1):
                if done % 16 == 0:
                    self.progress(f"loading Engram's tables {done}/{len(starts)}")
        if self.device.type == "cuda":
            pin_in_place(memory)
        return torch.from_numpy(memory).view(shape)


def _mapped(stored: StoredTensor, shape: tuple[int, int]) -> Tensor:
    skipped = stored.offset % mmap.ALLOCATIONGRANULARITY
    size, start = skipped + math.prod(shape), stored.offset - skipped
    with stored.path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
    memory.madvise(mmap.MADV_RANDOM)
    with warnings.catch_warnings(action="ignore"):  # that the tensor must not be written to
        return torch.frombuffer(memory, dtype=torch.uint8, offset=skipped).view(shape)
