"""With enough trees, each rank samples its own share of them."""

import re

import pytest

from rorqual.runner.sampling.division import tree_shares
from tests.data import GOLDEN
from tests.golden import SURE, server_info
from tests.serving import HTTP, serve

TREE = "--speculative-num-steps 2 --speculative-eagle-topk 2 --speculative-num-draft-tokens 4"
PATTERN = "[a-f]{4}( [0-9]{3}){6}"


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_every_tree_goes_to_one_rank_and_no_rank_is_idle(ranks):
    for trees in range(200):
        shares = tree_shares(trees, ranks)
        assert bool(shares) == (ranks > 1 and trees >= 4 * ranks)
        if shares:
            assert sum(shares) == trees and min(shares) > 0
            assert not any(share % 4 for share in shares[:-1])


@pytest.mark.slow
def test_a_full_batch_gets_the_tokens_that_each_request_gets_in_a_small_one():
    """Thirteen requests make uneven shares, with grammars, thinking budgets and seeds in each."""
    kinds = [
        {"temperature": 0, "ignore_eos": True},
        {"temperature": 1.5, "top_p": 0.95, "presence_penalty": 0.5, "ignore_eos": True},
        {"temperature": 1, "regex": PATTERN, "thinking_budget": 3},
    ]
    prompts = [GOLDEN[SURE[n % 7]]["prompt_token_ids"] for n in range(13)]
    options = [kinds[n % 3] | {"sampling_seed": n, "max_new_tokens": 36} for n in range(13)]
    flags = f"--tp 2 --device cpu --disable-adaptive-speculation {TREE}"
    with serve(*flags.split()) as server:

        def generate(some):
            body = {"input_ids": prompts[some], "sampling_params": options[some]}
            response = HTTP.post(f"{server.url}/generate", json=body)
            assert response.status_code == 200, response.text
            return response.json()

        divided, whole = generate(slice(13)), generate(slice(7)) + generate(slice(7, 13))
        assert server_info(server)["restarts"] == 0
    assert [reply["output_ids"] for reply in divided] == [reply["output_ids"] for reply in whole]
    for reply in divided[2::3]:
        assert re.fullmatch(f"(?s).{{,30}}</think>{PATTERN}", reply["text"])
    drafts = [[r["meta_info"]["spec_verify_ct"] for r in rs[::3]] for rs in (divided, whole)]
    assert drafts[0] == drafts[1]
