import json

from rorqual.cli.main import main


def test_each_size_is_timed(capsys):
    words = "bench collectives --device cpu --hidden-size 64 --tokens 1 8 --json"
    assert main(words.split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ranks"] == 2
    assert [(row["tokens"], row["bytes"]) for row in report["rows"]] == [(1, 128), (8, 1024)]
    assert all(row["plain_us"] > 0 and row["symmetric_us"] is None for row in report["rows"])


def test_a_bad_size_is_refused(capsys):
    assert main(["bench", "collectives", "--tokens", "0"]) == 1
    assert "--tokens must be above 0" in capsys.readouterr().err
