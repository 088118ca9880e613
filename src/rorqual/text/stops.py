"""Stop strings, found as the tokens arrive."""

from collections.abc import Sequence

Piece = tuple[int, str]  # a token and its text


class Stops:
    """Holds back the tokens whose text may turn out to be part of a stop string."""

    def __init__(self, strings: Sequence[str], *, keep: bool = False) -> None:
        self.matched: str | None = None
        self._strings = strings
        self._initials = {string[0] for string in strings}
        self._keep = keep
        self._held: list[Piece] = []
        self._text = ""  # of the held pieces

    def feed(self, token: int, text: str, *, armed: bool = True) -> list[Piece]:
        """The pieces that are now safe to show. After a match, nothing more may be fed."""
        seen = len(self._text)
        self._held.append((token, text))
        self._text += text
        if self._initials.isdisjoint(self._text):
            return self.flush()
        if armed and (match := self._first_match(seen)):
            end, start, self.matched = match
            return self._cut(end if self._keep else start)
        return self._release(self._earliest_prefix())

    def flush(self) -> list[Piece]:
        held, self._held, self._text = self._held, [], ""
        return held

    def _first_match(self, seen: int) -> tuple[int, int, str] | None:
        """The one that ends first, so that the way the text was tokenized makes no difference."""
        starts = ((self._text.find(s, max(seen - len(s) + 1, 0)), s) for s in self._strings)
        return min(((start + len(s), start, s) for start, s in starts if start >= 0), default=None)

    def _earliest_prefix(self) -> int:
        for start, character in enumerate(self._text):
            if character in self._initials:
                tail = self._text[start:]
                if any(string.startswith(tail) for string in self._strings):
                    return start
        return len(self._text)

    def _release(self, safe: int) -> list[Piece]:
        released = []
        while self._held and (size := len(self._held[0][1])) <= safe:
            released.append(self._held.pop(0))
            self._text = self._text[size:]
            safe -= size
        return released

    def _cut(self, end: int) -> list[Piece]:
        pieces = []
        for token, text in self.flush():
            pieces.append((token, text[: max(end, 0)]))
            end -= len(text)
        return pieces
