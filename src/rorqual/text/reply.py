"""Reading a reply a token at a time: its text, its stops, and a chat's reasoning and calls."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec

from rorqual.text.calls.format import CallFormat, CallReader, Schemas
from rorqual.text.markers import Markers, MarkerScanner
from rorqual.text.reasoning import END, START, Thinking
from rorqual.text.stop_patterns import StopPatterns
from rorqual.text.stops import Piece, Stops
from rorqual.text.tokenizer import Detokenizer, Tokenizer

_NO_TOKEN = -1


class ToolCall(msgspec.Struct):
    """In a stream, only a call's first delta has `id` and `name`, and `arguments` is a fragment."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # a JSON object


class Sink(Protocol):
    def reason(self, text: str) -> None: ...

    def say(self, text: str) -> None: ...

    def open_call(self, name: str, call_id: str | None) -> None: ...

    def arguments(self, text: str) -> None: ...


class Tools(NamedTuple):
    """The calls that a reply may hold."""

    format: CallFormat
    markers: Markers
    schemas: Schemas
    past_calls: int


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """How a job's replies are read."""

    thinking: Thinking = Thinking()
    tools: Tools | None = None
    separate_reasoning: bool = False
    verbatim: bool = False  # the answer keeps its leading white space, which a grammar may demand
    stop: list[str] = []
    stop_patterns: StopPatterns | None = None
    keep_stop: bool = False
    skip_special_tokens: bool = True


class ReplyReader:
    """Tokens in, and text, reasoning and calls out.

    Where reasoning is kept apart, a stop is looked for in the answer's text, after the parser, so
    it cuts neither reasoning nor a call. A stop that names a marker can only mean the text as the
    model writes it, and is looked for before the parser, as all stops are in any other reply.
    """

    def __init__(self, tokenizer: Tokenizer, reading: Reading, sink: Sink) -> None:
        self.matched: str | None = None
        tools, strings, patterns = reading.tools, reading.stop, reading.stop_patterns
        hidden = tokenizer.special_ids if reading.skip_special_tokens else frozenset()
        if tools:
            hidden = hidden.difference(tools.markers.tokens)
        self._detokenizer = Detokenizer(tokenizer, hidden)
        self._marker_ids = {reading.thinking.end_id, reading.thinking.exit_id}
        self._marker_ids.update(tools.markers.tokens if tools else ())

        self._answer: _StoppingSink | None = None
        if reading.separate_reasoning:
            markers = (END, *(tools.format.markers if tools else ()))
            late = [stop for stop in strings if not any(marker in stop for marker in markers)]
            if late or patterns:
                stops = Stops(late, patterns, keep=reading.keep_stop)
                sink = self._answer = _StoppingSink(stops, sink)
            strings, patterns = [stop for stop in strings if stop not in late], None
        self._stops = (
            Stops(strings, patterns, keep=reading.keep_stop) if strings or patterns else None
        )

        self._parser = _Parser(reading, sink) if reading.separate_reasoning or tools else None
        self._show: Callable[[int, str], None] = (
            self._parser.feed if self._parser else lambda _, text: sink.say(text)
        )

    def feed(self, token: int, *, armed: bool = True) -> None:
        """A stop counts only if it ends while `armed`. After a match, only `finish` may follow."""
        text = self._detokenizer.feed(token)
        if self._answer:
            self._answer.armed = armed
        if self._stops:
            self._show_all(self._stops.feed(token, text, armed=armed))
            self.matched = self._stops.matched
        else:
            self._show(token, text)
        if self._answer:
            self.matched = self._answer.stops.matched or self.matched

    def feed_plain(self, tokens: list[int]) -> bool:
        """Takes tokens after the first all at once, which is much quicker, unless it might matter
        where each of them ends. Then it takes none, and returns False."""
        if not self._marker_ids.isdisjoint(tokens):
            return False
        if (text := self._detokenizer.feed_if(tokens, self._is_plain)) is None:
            return False
        self._show(_NO_TOKEN, text)
        return True

    def finish(self, *, cut_short: bool) -> None:
        """Shows what was held back, in which a stop may yet be found."""
        if not self.matched:
            held = self._stops.flush() if self._stops else []
            rest = self._detokenizer.flush()
            self._show_all([*held, (_NO_TOKEN, rest)] if rest else held)
        if self._parser:
            self._parser.finish(cut_short=cut_short)
        if self._answer:
            self._answer.flush()
            self.matched = self._answer.stops.matched or self.matched

    def _is_plain(self, text: str) -> bool:
        if START in text or (self._stops and not self._stops.ignores(text)):
            return False
        if self._answer and self._parser and self._parser.thinking.phase != "reasoning":
            return self._answer.stops.ignores(text) and not self._parser.is_holding
        return True

    def _show_all(self, pieces: list[Piece]) -> None:
        for token, text in pieces:
            self._show(token, text)


class _StoppingSink:
    """Passes everything on, up to the first stop in the answer's text."""

    def __init__(self, stops: Stops, sink: Sink) -> None:
        self.stops = stops
        self.armed = True
        self._sink = sink

    def reason(self, text: str) -> None:
        self._sink.reason(text)

    def say(self, text: str) -> None:
        if text and not self.stops.matched:
            for _, safe in self.stops.feed(_NO_TOKEN, text, armed=self.armed):
                self._sink.say(safe)

    def open_call(self, name: str, call_id: str | None) -> None:
        if not self.stops.matched:
            self.flush()
            self._sink.open_call(name, call_id)

    def arguments(self, text: str) -> None:
        if not self.stops.matched:
            self._sink.arguments(text)

    def flush(self) -> None:
        for _, held in self.stops.flush():
            self._sink.say(held)


class _Parser:
    """Splits a chat reply into reasoning, text and calls. It is its call readers' sink."""

    def __init__(self, reading: Reading, sink: Sink) -> None:
        self.say, self.arguments = sink.say, sink.arguments
        self._sink = sink
        self.thinking = reading.thinking
        self._tools = reading.tools
        self._scanner = MarkerScanner(reading.tools.markers) if reading.tools else None
        self._separate = reading.separate_reasoning
        self._verbatim = reading.verbatim
        self._trimming = self._separate and self.thinking.phase == "reasoning"  # leading space
        self._gap: list[str] = []  # trailing white space, dropped if a marker follows
        self._stray_end: int | None = None  # the `</think>` that a call came before
        self._call: CallReader | None = None
        self._calls = 0
        self._calling = False  # from the first marker of a call on

    @property
    def is_holding(self) -> bool:
        """Whether it may yet show text that it has been fed."""
        return bool(any(self._gap) or self._call or (self._scanner and self._scanner.is_holding))

    def feed(self, token: int, text: str) -> None:
        before = after = self.thinking
        if before.phase == "undecided" or token in (before.end_id, before.exit_id):
            after = self.thinking = before.after(token)
        if token == before.exit_id and before.phase == "reasoning":
            self._stray_end, self._gap = before.end_id, []
            self._answer(token, text)
        elif "reasoning" not in (before.phase, after.phase):
            self._answer(token, text)
        elif before.phase != after.phase:
            self._reason(self._held() + (_without_marker(text) if self._separate else text))
            self._gap = []
            self._trimming = self._separate and (after.phase == "reasoning" or not self._verbatim)
        elif self._scanner:  # it holds the "<" that may come before the token that opens a call
            for thought, marker in self._scanner.feed(token, text):
                self._reason(thought + (marker or ""))
        else:
            self._reason(text)

    def finish(self, *, cut_short: bool) -> None:
        if self.thinking.phase == "reasoning":
            return self._reason(self._held())
        if not (cut_short and self._calling):  # there, what is held is the start of a marker
            self._text(self._held())
        self._end_call(cut_short=cut_short)
        if not self._calling:
            self.say("".join(self._gap))

    def open_call(self, name: str) -> None:
        assert self._tools
        call_id = self._tools.format.call_id(name, self._tools.past_calls + self._calls)
        self._sink.open_call(name, call_id)
        self._calls += 1

    def _held(self) -> str:
        return self._scanner.flush() if self._scanner else ""

    def _reason(self, text: str) -> None:
        if not self._separate:
            self.say(text)
        elif text != START:  # a model may open reasoning that its prompt has opened already
            self._sink.reason(self._trimmed(text))

    def _answer(self, token: int, text: str) -> None:
        if not (self._scanner and self._tools):
            return self.say(self._started(text))
        if token == self._stray_end and not self._call:
            self._stray_end = None
            return None
        form = self._tools.format
        for plain, marker in self._scanner.feed(token, text):
            self._text(plain)
            if marker is None:
                continue
            if marker not in form.inner:
                self._end_call(cut_short=False)
                self._gap, self._calling = [], True
                if marker == form.call[0]:
                    self._call = form.reader(self, self._tools.schemas)
            elif self._call:
                self._call.marker(marker)
            else:
                self._text(marker)

    def _text(self, text: str) -> None:
        if self._call:
            self._call.text(text)
        else:
            self.say(self._trimmed(text))

    def _end_call(self, *, cut_short: bool) -> None:
        call, self._call = self._call, None
        if call:
            call.end(cut_short=cut_short)

    def _started(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        return text

    def _trimmed(self, text: str) -> str:
        text = self._started(text)
        kept = text.rstrip()
        if not kept:
            self._gap.append(text)
            return ""
        gap, self._gap = self._gap, [text[len(kept) :]]
        return "".join(gap) + kept


def _without_marker(text: str) -> str:
    return text.removesuffix(START).removesuffix(END)
