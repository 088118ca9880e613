"""Finding a format's markers in a reply, however its tokens split them.

A marker may be one token, plain text (the distills have no tokens for DeepSeek's markers), or both
(`</｜DSML｜invoke>`). Where the tokenizer has a token for part of one, only that token counts, and
text that spells it out stays text. To tell the two apart in one string, each such token is stood
in for by a lone surrogate, which decoded text never holds.
"""

import re
from collections.abc import Mapping

from rorqual.text.tokenizer import Tokenizer

Found = tuple[str, str | None]  # text, and the marker that follows it

_SURROGATES = 0xD800


class Markers:
    """`spellings` gives, for each way to write a marker, the marker that it stands for."""

    def __init__(self, spellings: Mapping[str, str], tokenizer: Tokenizer) -> None:
        stand_ins: dict[str, str] = {}
        self.meanings: dict[str, str] = {}
        for spelling, marker in spellings.items():
            parts = tokenizer.split_at_markers(spelling)
            for position in range(1, len(parts), 2):
                unused = chr(_SURROGATES + len(stand_ins))
                parts[position] = stand_ins.setdefault(parts[position], unused)
            self.meanings["".join(parts)] = marker
        self.tokens = {tokenizer.marker_ids[token]: (token, c) for token, c in stand_ins.items()}
        self.restoring = {ord(c): token for token, c in stand_ins.items()}
        self.pattern = re.compile(f"({'|'.join(map(re.escape, self.meanings))})")
        self.starts = {m[:length] for m in self.meanings for length in range(1, len(m))}
        self.initials = {marker[0] for marker in self.meanings}
        self.longest = max(map(len, self.meanings))


class MarkerScanner:
    """Holds back what may be the start of a marker."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._held = ""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def feed(self, token: int, text: str) -> list[Found]:
        markers = self._markers
        if token in markers.tokens:
            spelling, stand_in = markers.tokens[token]
            if text.endswith(spelling):  # a stop string may have cut it
                text = text.removesuffix(spelling) + stand_in
        elif not self._held and markers.initials.isdisjoint(text):
            return [(text, None)]
        *parts, rest = markers.pattern.split(self._held + text)
        found: list[Found] = [
            (before.translate(markers.restoring), markers.meanings[marker])
            for before, marker in zip(parts[::2], parts[1::2])
        ]
        tails = range(max(len(rest) - markers.longest, 0), len(rest))
        cut = next((start for start in tails if rest[start:] in markers.starts), len(rest))
        self._held = rest[cut:]
        return [*found, (rest[:cut].translate(markers.restoring), None)]

    def flush(self) -> str:
        """What was held, unless a token shows that it is a marker left unfinished."""
        held, self._held = self._held, ""
        return held if self._markers.restoring.keys().isdisjoint(map(ord, held)) else ""
