"""`rorqual batch`."""

import contextlib
import json
import subprocess
import sys

import pytest

from rorqual.batches.store import Store
from rorqual.cli.main import main
from tests.batches.client import jsonl, until
from tests.data import GOLDEN, POCKET

ROWS = [GOLDEN["code-0"], GOLDEN["code-1"]] * 3


def arguments(source, output):
    flags = ["--model", POCKET, "--dtype", "float32", "--max-running-requests", 2]
    return list(map(str, ["batch", source, "-o", output, *flags]))


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.slow
def test_a_killed_run_resumes(tmp_path, capsys):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    content = jsonl([*(row["request"] for row in ROWS), {"prompt": []}]).decode()
    source.write_text(content, encoding="utf-16")
    progress = tmp_path / "out.jsonl.progress"

    def saved():
        with contextlib.closing(Store(progress)) as store:
            results = (line for batch in store.batches(None, 1) for line in store.results(batch.id))
            return [json.loads(result.json) for result in results if result.ok]

    process = subprocess.Popen([sys.executable, "-m", "rorqual", *arguments(source, output)])
    try:
        until(lambda: process.poll() is not None or saved())
        assert main(arguments(source, output)) == 1
        assert "another `rorqual batch`" in capsys.readouterr().err
    finally:
        process.kill()
        process.wait()
    before = saved()
    assert 0 < len(before) < len(ROWS)

    other = tmp_path / "other.jsonl"
    other.write_bytes(jsonl([{"prompt": "a"}]))
    assert main(arguments(other, output)) == 1
    assert "another input" in capsys.readouterr().err
    assert main([*arguments(source, output), "--load-format", "dummy"]) == 1
    assert "another model" in capsys.readouterr().err

    assert main(arguments(source, output)) == 0
    assert "6 of 7 requests completed" in capsys.readouterr().err
    lines = read(output)
    texts = [line["response"]["body"]["choices"][0]["text"] for line in lines]
    assert texts == [row["output_text"] for row in ROWS]
    assert all(line in lines for line in before)  # ids and all, so none was run again
    assert [line["custom_id"] for line in read(tmp_path / "out.errors.jsonl")] == ["r6"]
    assert not progress.exists()


@pytest.mark.parametrize(
    ("source", "output", "words"),
    [
        ("in.jsonl", "out.jsonl", 'Line 2: custom_id "r0" is already used on line 1'),
        ("in.jsonl", "in.jsonl", "would be overwritten"),
        ("in.jsonl", "missing/out.jsonl", "existing folder"),
        ("missing.jsonl", "out.jsonl", "No such file"),
        (".", "out.jsonl", "not a file"),
    ],
)
def test_a_mistake_is_reported_before_the_model_loads(tmp_path, capsys, source, output, words):
    content = jsonl([{"prompt": "a"}]) * 2
    (tmp_path / "in.jsonl").write_bytes(content)
    assert main(arguments(tmp_path / source, tmp_path / output)) == 1
    assert words in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"in.jsonl": content}
