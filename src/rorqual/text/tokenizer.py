"""Text to token ids, and back."""

import codecs
import re
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import filterfalse
from pathlib import Path

from rorqual.config.checkpoint import locate
from rorqual.config.deployment import Deployment
from rorqual.errors import RequestError
from rorqual.text.tokenizer_files import (
    load_backend,
    named_tokens,
    read_optional_json,
    read_settings,
)

_LOOKS_LIKE_MARKUP = re.compile("<.+>|｜.+｜")


class Tokenizer:
    """`vocab_size` is the model's, which may have rows that no token uses."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.folder = folder
        self.vocab_size = vocab_size
        self.settings = read_settings(folder)
        self.backend = load_backend(folder, self.settings)
        self.named_tokens = named_tokens(self.settings)

        added = {i: token for i, token in self.backend.added.items() if i < vocab_size}
        self.added_ids = {token.content: i for i, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        # Parsers and grammars know these by id, so text that only spells one out stays text.
        self.marker_ids = {
            token: i
            for token, i in self.added_ids.items()
            if i in self.special_ids or _LOOKS_LIKE_MARKUP.fullmatch(token)
        }
        longest_first = sorted(self.marker_ids, key=len, reverse=True)
        self._markers = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        self.token_bytes = [b""] * vocab_size
        self.has_spare_tokens = len(added) < len(self.backend.added)  # that the model lacks
        for i, spelling in self.backend.spellings():
            if i < vocab_size:
                self.token_bytes[i] = spelling
            else:
                self.has_spare_tokens = True
        for token, i in self.added_ids.items():
            self.token_bytes[i] = token.encode()
        self.longest_token = max(map(len, self.token_bytes))

        # The settings have the say on BOS and EOS; where they are silent, tokenizer.json does.
        before, after = self.backend.around
        bos, eos = self.named_id("bos_token"), self.named_id("eos_token")
        if bos is not None and (wanted := self.settings.get("add_bos_token")) is not None:
            before = [bos] * bool(wanted) + [i for i in before if i != bos]
        if self.settings.get("add_eos_token") is False:
            after = [i for i in after if i != eos]
        self._before, self._after = before, after

    @classmethod
    def of(cls, deployment: Deployment) -> "Tokenizer | None":
        config = deployment.config
        if config.skip_tokenizer_init:
            return None
        folder = deployment.folder
        if config.tokenizer_path and config.tokenizer_path != config.model_path:
            folder = locate(config.tokenizer_path, cache=config.download_dir)
        return cls(folder, deployment.model.vocab_size)

    def named_id(self, name: str) -> int | None:
        return self.added_ids.get(self.named_tokens.get(name, ""))

    def encode(self, text: str) -> list[int]:
        """Adds nothing, as suits text from a chat template."""
        try:
            return self.backend.encode(text)
        except (TypeError, UnicodeError):
            raise RequestError("the prompt is not valid Unicode", "prompt") from None

    def encode_plain(self, text: str) -> list[int]:
        before, after = self.around(ids := self.encode(text))
        return [*before, *ids, *after]

    def around(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """What goes before and after a plain prompt. One that spells out its BOS gets no second."""
        has_start = list(ids[: len(self._before)]) == self._before
        return [] if has_start else self._before, self._after

    def split_at_markers(self, text: str) -> list[str]:
        """Plain text at the even positions, and markers at the odd ones."""
        return self._markers.split(text)

    def decode(self, ids: Iterable[int], hidden: Container[int] = ()) -> str:
        spelled = (self.token_bytes[i] for i in ids if i not in hidden)
        return b"".join(spelled).decode(errors="replace")


class Detokenizer:
    """Text a token at a time. A character that spans tokens comes out with its last byte."""

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int] = ()) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden = hidden
        self._partial = b""

    def feed(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._partial + self._token_bytes[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def feed_if(self, tokens: list[int], fits: Callable[[str], bool]) -> str | None:
        """Several tokens' text at once. Unless that `fits`, gives None and has taken nothing."""
        shown = filterfalse(self._hidden.__contains__, tokens)
        data = self._partial + b"".join(map(self._token_bytes.__getitem__, shown))
        text, used = codecs.utf_8_decode(data, "replace", False)
        if not fits(text):
            return None
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


def eos_ids(deployment: Deployment, tokenizer: Tokenizer | None) -> list[int]:
    """Every token that ends a reply, whichever of the checkpoint's files names it."""
    listed = read_optional_json(deployment.folder / "generation_config.json").get("eos_token_id")
    ids = [
        tokenizer.named_id("eos_token") if tokenizer else None,
        *(listed if isinstance(listed, list) else [listed]),
        *deployment.model.eos_token_ids,
    ]
    valid = (i for i in ids if type(i) is int and 0 <= i < deployment.model.vocab_size)
    return list(dict.fromkeys(valid))
