"""The sparse families under real servers: each mix of features gives what one plain rank gives."""

import pytest

from tests.golden import server_info, total
from tests.local import LocalEngine, fixed_tree
from tests.models.sparse import PROMPTS, SCORED, SMALL, TOKENS
from tests.serving import HTTP, serve
from tests.supervisor.faults import faults

TREE = "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6"
EVERYTHING = (
    f"{TREE} --disable-adaptive-speculation --chunked-prefill-size 20 --page-size 4 "
    "--context-length 256 --device cpu --skip-tokenizer-init --tp 2 "
    "--schedule-conservativeness 0"
)
LAYOUTS = {
    "tp": "--max-total-tokens 200",
    "dp": "--dp 2 --enable-dp-attention --max-total-tokens 120",
    "a2a": "--dp 2 --enable-dp-attention --max-total-tokens 120 --enable-eplb "
    "--eplb-rebalance-num-iterations 2",
}
CASES = [
    ("v32", "tp", "auto"),
    pytest.param("glm", "dp", "auto", marks=pytest.mark.slow),
    pytest.param("v32", "dp", "fp8_e4m3", marks=pytest.mark.slow),
    pytest.param("v32", "a2a", "auto", marks=pytest.mark.slow),
    pytest.param("glm", "a2a", "fp8_e4m3", marks=pytest.mark.slow),
    pytest.param("glm", "tp", "fp8_e4m3", marks=pytest.mark.slow),
]


def burst(server):
    """Each prompt twice, so that every pool overflows."""
    sampling = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
    body = {"input_ids": PROMPTS * 2, "sampling_params": sampling, "return_logprob": True}
    response = HTTP.post(f"{server.url}/generate", json=body)
    assert response.status_code == 200, response.text
    return [
        (reply["output_ids"], [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
        for reply in response.json()
    ]


@pytest.mark.parametrize("sparse_folder, layout, cache", CASES, indirect=["sparse_folder"])
def test_trees_preemption_and_a_killed_rank_change_nothing(
    sparse_folder, layout, cache, plain, tmp_path
):
    """Ranks that chose different positions would sum heads that saw different tokens."""
    flags = [*EVERYTHING.split(), *LAYOUTS[layout].split(), "--kv-cache-dtype", cache]
    if cache != "auto":
        engine = LocalEngine(sparse_folder, **SMALL, **fixed_tree(None), kv_cache_dtype=cache)
        plain = [engine.generate(prompt, TOKENS, **SCORED) for prompt in PROMPTS]
    with serve("--model-path", sparse_folder, *flags, env=faults("mid_stream", tmp_path)) as server:
        (tmp_path / "rank-1").write_text("SIGKILL")
        replies = burst(server)
        assert server_info(server)["restarts"] == 1
        assert total(server, "preemptions_total")
        assert total(server, "verified_tokens_total") > total(server, "verify_steps_total")
        assert bool(total(server, "expert_copies_total")) == (layout == "a2a")
    for (tokens, logprobs), expected in zip(replies, plain * 2, strict=True):
        assert tokens == expected.tokens
        if cache == "auto":  # in FP8, a value near a tie may round the other way
            assert logprobs == pytest.approx([e.logprob for e in expected.logprobs], abs=2e-3)
