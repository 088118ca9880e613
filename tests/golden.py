"""Checks on a running pocket-r1 server."""

import pytest

from tests.data import GOLDEN
from tests.serving import HTTP

# The model is sure of every token of these, so they hold in FP8 too.
SURE = ["chat-0", "chat-2", "chat-3", "chat-4", "chat-7", "math-0", "math-2", "tool-call-0"]
CLOSE_CALLS = ["code-3", "code-4"]


def server_info(server):
    return HTTP.get(f"{server.url}/server_info").json()


def total(server, stat):
    return sum(group[stat] for group in server_info(server)["internal_states"])


def check_golden(server, names=None, *, exact=True, exact_drafts=False):
    """Sends the rows at once. `exact` needs float32, and `exact_drafts` a chain of three too."""
    rows = [GOLDEN[name] for name in names or SURE + CLOSE_CALLS * exact]
    body = {
        "input_ids": [row["prompt_token_ids"] for row in rows],
        "sampling_params": [
            {"temperature": 0, "max_new_tokens": len(row["output_token_ids"])} for row in rows
        ],
        "return_logprob": True,
    }
    response = HTTP.post(f"{server.url}/generate", json=body)
    assert response.status_code == 200, response.text
    for row, reply in zip(rows, response.json(), strict=True):
        meta = reply["meta_info"]
        assert reply["output_ids"] == row["output_token_ids"], (row["id"], meta["finish_reason"])
        logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
        assert logprobs == pytest.approx(row["logprobs"], abs=0.002 if exact else 0.1), row["id"]
        if exact_drafts:
            assert meta["spec_verify_ct"] == row["mtp"]["verify_steps"][2], row["id"]
