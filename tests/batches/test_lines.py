import codecs
import json

import pytest

from rorqual.batches import lines
from tests.batches.client import COMPLETIONS, jsonl

BODIES = [{"prompt": "naïve 鲸 🐋"}, {"prompt": "a\u2028b\x85c\ufffd"}, {"prompt": "x\r\ny"}]
CLEAN = jsonl(BODIES).decode()
FIRST, SECOND, _ = (line + "\n" for line in CLEAN.split("\n")[:3])

SAVED_AS = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \t\n" + CLEAN.replace("\n", "\n\n")).encode(),
    "no final newline": CLEAN.rstrip("\n").encode(),
    "powershell": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "lower-case method": CLEAN.replace("POST", "post").encode(),
    "no method": CLEAN.replace('"method": "POST", ', "").encode(),
    "joined on windows": ("\ufeff" + CLEAN.replace("\n{", "\n\ufeff{") + "\x1a").encode(),
}


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(save, form):
    path = save(SAVED_AS[form])
    assert lines.check(path, COMPLETIONS) == lines.Verdict(COMPLETIONS, 3, [])
    found = [(line.custom_id, json.loads(line.body)) for line in lines.read(path)]
    assert found == [("r0", BODIES[0]), ("r1", BODIES[1]), ("r2", BODIES[2])]


BROKEN = {
    "duplicate": (FIRST + "\n" + FIRST, "duplicate_custom_id", 3, "already used on line 1"),
    "cut short": (FIRST + SECOND[:40], "invalid_json_line", 2, "truncated"),
    "nan": (jsonl([{"top_p": float("nan")}]), "invalid_json_line", 1, '"top_p": NaN}'),
    "two on a line": (FIRST.strip() + SECOND, "invalid_json_line", 1, "JSON Lines"),
    "array": (f"[{FIRST.strip()},\n{SECOND.strip()}]", "invalid_json_line", 1, "JSON Lines"),
    "indented": (json.dumps(json.loads(FIRST), indent=2), "invalid_json_line", 1, "JSON Lines"),
    "empty": ("\n\n", "empty_file", None, "no requests"),
    "no label": (FIRST + '{"body": {}}', "invalid_request", 2, "custom_id"),
    "no body": ('{"custom_id": "a", "prompt": "b"}', "invalid_request", 1, "`body`"),
    "not an object": (FIRST + "7", "invalid_request", 2, "object"),
    "method": (FIRST.replace("POST", "GET"), "invalid_method", 1, "POST"),
    "url": (FIRST + SECOND.replace("completions", "embeddings"), "url_mismatch", 2, COMPLETIONS),
    "two models": (jsonl([{"model": "a"}, {}, {"model": "b"}]), "model_mismatch", 3, '"a"'),
    "cp1252": (jsonl([{}]) + '{"custom_id": "é"}'.encode("cp1252"), "invalid_encoding", 2, "UTF-8"),
    "half a character": (FIRST.encode("utf-16") + b"{", "invalid_encoding", 2, "UTF-8"),
    "deep": ('{"custom_id": "a", "body": ' + "[" * 100_000, "invalid_json_line", 1, "JSON"),
    "endless": ("x" * (lines.MAX_LINE_CHARACTERS + 9), "line_too_long", 1, "characters"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file_is_refused_with_its_line_and_cause(save, fault):
    content, code, number, words = BROKEN[fault]
    [problem] = lines.check(save(content), COMPLETIONS).problems
    assert (problem.code, problem.line) == (code, number)
    assert words in problem.message


def test_problems_are_reported_together_up_to_a_limit(save):
    problems = lines.check(save("oops\n" * 500), COMPLETIONS).problems
    assert [problem.line for problem in problems] == list(range(1, lines.MAX_PROBLEMS + 1))


def test_without_an_endpoint_the_first_line_chooses_it(save):
    assert lines.check(save(CLEAN), None).endpoint == COMPLETIONS
    [problem] = lines.check(save('{"custom_id": "a", "body": {}}'), None).problems
    assert "url is missing" in problem.message
