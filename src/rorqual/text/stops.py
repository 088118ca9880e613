"""Stop strings and patterns, found as the tokens arrive."""

from collections import deque
from collections.abc import Sequence

from rorqual.text.stop_patterns import StopPatterns

Piece = tuple[int, str]  # a token and its text

_CONTEXT = 256  # characters before a match that a pattern can look back at


class Stops:
    """Holds back the tokens whose text may turn out to be part of a stop."""

    def __init__(
        self, strings: Sequence[str], patterns: StopPatterns | None = None, *, keep: bool = False
    ) -> None:
        self.matched: str | None = None
        self._strings = strings
        self._initials = {string[0] for string in strings}
        self._longest = max(map(len, strings), default=0)
        self._patterns = patterns
        self._keep = keep
        self._held: deque[Piece] = deque()
        self._text = ""  # of the held pieces
        self._context = ""  # the last of what was released
        self._unarmed = 0  # how much of the held text came too early to end a match

    def feed(self, token: int, text: str, *, armed: bool = True) -> list[Piece]:
        """The pieces that are now safe to show. After a match, nothing more may be fed."""
        seen = len(self._text)
        self._held.append((token, text))
        self._text += text
        if not self._patterns and self._initials.isdisjoint(self._text):
            return self.flush()
        if not armed:
            self._unarmed = len(self._text)
        matches = self._string_matches(seen) if armed else []
        safe = self._earliest_prefix()
        if self._patterns:
            offset = len(self._context)
            searched = self._context + self._text
            found, undecided = self._patterns.search(searched, offset, offset + self._unarmed)
            matches += [(found[0] - offset, found[1] - offset)] if found else []
            safe = min(safe, undecided - offset)
        if not matches:
            return self._release(safe)
        # The one that ends first, so that the way the text was tokenized makes no difference.
        end, start = min(matches)
        self.matched = self._text[start:end]
        return self._cut(end if self._keep else start)

    def ignores(self, text: str) -> bool:
        """Whether it would be shown at once, however it was fed."""
        return not (self._patterns or self._held) and self._initials.isdisjoint(text)

    def flush(self) -> list[Piece]:
        held = list(self._held)
        self._held.clear()
        self._text, self._context, self._unarmed = "", "", 0
        return held

    def _string_matches(self, seen: int) -> list[tuple[int, int]]:
        starts = ((self._text.find(s, max(seen - len(s) + 1, 0)), s) for s in self._strings)
        return [(start + len(string), start) for start, string in starts if start >= 0]

    def _earliest_prefix(self) -> int:
        text = self._text
        for start in range(max(len(text) - self._longest, 0), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(string.startswith(tail) for string in self._strings):
                    return start
        return len(text)

    def _release(self, safe: int) -> list[Piece]:
        released, size = [], 0
        while self._held and size + len(self._held[0][1]) <= safe:
            released.append(self._held.popleft())
            size += len(released[-1][1])
        self._context = (self._context + self._text[:size])[-_CONTEXT:]
        self._text, self._unarmed = self._text[size:], max(self._unarmed - size, 0)
        return released

    def _cut(self, end: int) -> list[Piece]:
        pieces = []
        for token, text in self.flush():
            pieces.append((token, text[: max(end, 0)]))
            end -= len(text)
        return pieces
