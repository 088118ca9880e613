"""Reading a batch's input, which is JSON Lines as people really save it."""

import hashlib
import io
import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from rorqual.batches.objects import ENDPOINTS, Problem

MAX_LINE_CHARACTERS = 32 << 20
MAX_PROBLEMS = 100
_PADDING = " \t\n\xa0\ufeff\x1a"  # joining files leaves BOMs inside, and Ctrl-Z at the end
_JSON_LINES = "JSON Lines is needed: one whole request on each line"


class Line(NamedTuple):
    number: int  # as an editor counts them, blank ones included
    custom_id: str
    url: str | None
    body: bytes  # not looked into, so that an invalid one fails alone


class InputError(Exception):
    def __init__(self, code: str, message: str, number: int, param: str | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(code, f"Line {number}: {message}", param, number)


class _Envelope(msgspec.Struct):
    custom_id: str
    body: msgspec.Raw
    method: str | None = None
    url: str | None = None


class _Body(msgspec.Struct):
    model: str | None = None


@dataclass
class Verdict:
    endpoint: str | None
    total: int = 0
    problems: list[Problem] = field(default_factory=list)


def texts(path: Path) -> Generator[tuple[int, str], None, None]:
    """Each line that is not blank. Undecodable bytes come out as lone surrogates."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        number = 0
        with io.TextIOWrapper(raw, encoding, errors) as file:
            try:
                while text := file.readline(MAX_LINE_CHARACTERS + 1):
                    number += 1
                    if len(text) > MAX_LINE_CHARACTERS:
                        yield number, text
                        return
                    if text := text.strip(_PADDING):
                        yield number, text
            except UnicodeDecodeError:  # cut in the middle of a character
                yield number + 1, "\udcff"


def read(path: Path) -> Generator[Line, None, None]:
    """The lines of a file that has passed `check`."""
    for number, text in texts(path):
        yield _parse(number, text)


def check(path: Path, endpoint: str | None) -> Verdict:
    """Finds what rules the whole file out. With no `endpoint`, the first line chooses it."""
    verdict = Verdict(endpoint)
    first_seen: dict[bytes, int] = {}  # by digest, since a label can be of any length
    model = None
    for number, text in texts(path):
        if not verdict.total and (shape := _wrong_shape(text)):
            error = InputError("invalid_json_line", f"{shape}, but {_JSON_LINES}", number)
            return Verdict(endpoint, 0, [error.problem])
        verdict.total += 1
        try:
            line = _parse(number, text)
            _check_label(line, first_seen)
            verdict.endpoint = _check_url(line, verdict.endpoint)
            model = _check_model(line, model)
        except InputError as error:
            verdict.problems.append(error.problem)
            if len(verdict.problems) == MAX_PROBLEMS:
                break
    if not verdict.total:
        verdict.problems.append(Problem("empty_file", "The file has no requests"))
    return verdict


def _wrong_shape(first_line: str) -> str | None:
    if first_line.startswith("["):
        return "the file holds a JSON array"
    if first_line == "{":
        return "a request is spread over several lines"
    return None


def _parse(number: int, text: str) -> Line:
    if len(text) > MAX_LINE_CHARACTERS:
        message = f"over {MAX_LINE_CHARACTERS:,} characters long; the rest was not checked"
        raise InputError("line_too_long", message, number)
    try:
        envelope = msgspec.json.decode(text.encode(), type=_Envelope)
    except UnicodeEncodeError:
        message = "not UTF-8 or UTF-16 text; save the file as UTF-8"
        raise InputError("invalid_encoding", message, number) from None
    except msgspec.ValidationError as error:
        message = f'{error}; a request is {{"custom_id", "method", "url", "body"}}'
        raise InputError("invalid_request", message, number) from None
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"{error}{_excerpt(text, error)}; {_JSON_LINES}"
        raise InputError("invalid_json_line", message, number) from None
    if envelope.method is not None and envelope.method.strip().upper() != "POST":
        message = f"method must be POST, not {_quote(envelope.method)}"
        raise InputError("invalid_method", message, number, "method")
    return Line(number, envelope.custom_id, envelope.url, bytes(envelope.body))


def _check_label(line: Line, first_seen: dict[bytes, int]) -> None:
    digest = hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest()
    first = first_seen.setdefault(digest, line.number)
    if first != line.number:
        message = f"custom_id {_quote(line.custom_id)} is already used on line {first}"
        raise InputError("duplicate_custom_id", message, line.number, "custom_id")


def _check_url(line: Line, endpoint: str | None) -> str:
    url = endpoint if line.url is None else line.url.strip()
    allowed = (endpoint,) if endpoint else ENDPOINTS
    if url is None or url not in allowed:
        found = "missing" if url is None else _quote(url)
        message = f"url is {found}, but this batch takes {' or '.join(allowed)}"
        raise InputError("url_mismatch", message, line.number, "url")
    return url


def _check_model(line: Line, model: str | None) -> str | None:
    try:
        named = msgspec.json.decode(line.body, type=_Body).model
    except msgspec.DecodeError:
        return model
    if model and named and named != model:
        message = f"model is {_quote(named)}, but earlier lines name {_quote(model)}"
        raise InputError("model_mismatch", message, line.number, "body.model")
    return model or named


def _excerpt(text: str, error: Exception) -> str:
    if not (where := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    start = max(int(where[1]) - 20, 0)
    return f" near `{text.encode()[start : start + 40].decode(errors='ignore')}`"


def _quote(text: str) -> str:
    return json.dumps(text if len(text) <= 80 else text[:80] + "…", ensure_ascii=False)
