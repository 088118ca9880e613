"""The test model and its recorded answers."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
POCKET = FIXTURES / "pocket-r1"
POCKET_NEXTN = FIXTURES / "pocket-r1-nextn"
SHAPES = FIXTURES / "shapes"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rows(name):
    text = (FIXTURES / "pocket-r1-data" / f"{name}.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


GOLDEN = {row["id"]: row for row in rows("golden")}
