"""Every kind of cache through the split, both tiers and all-to-all at once, with a rank killed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cache_kinds import CONTEXT, KINDS, ask, plain_answers
from tests.golden import server_info, total
from tests.serving import HTTP, eventually
from tests.split.pair import serve_pair
from tests.supervisor.faults import faults

pytest.importorskip("nixl_cu13")
pytestmark = pytest.mark.slow

TP, DP = ["--tp", 2], ["--tp", 2, "--dp", 2, "--enable-dp-attention"]
BALANCED = ["--enable-eplb", "--eplb-rebalance-num-iterations", 4]
DRAFTS = (
    "--speculative-num-steps 2 --speculative-eagle-topk 2 --speculative-num-draft-tokens 4 "
    "--disable-adaptive-speculation"
)
CROWDED = (
    f"--max-total-tokens {CONTEXT} --chunked-prefill-size 100 "
    "--enable-hierarchical-cache --hicache-ratio 16 --hicache-storage-backend file "
    "--hicache-storage-min-tokens 1 --hicache-storage-timeout 60"
)


def one_preempting_another(server, prompt, crawl):
    """Each takes most of one pool. While the note `crawl` exists, steps are slow."""

    def one(salt, priority):
        return ask(server, [prompt], cache_salt=salt, priority=priority, data_parallel_rank=0)[0]

    with ThreadPoolExecutor() as pool:
        before = total(server, "generated_tokens_total"), total(server, "preemptions_total")
        crawl.touch()
        first = pool.submit(one, "first", 0)
        eventually(lambda: total(server, "generated_tokens_total") > before[0])
        second = pool.submit(one, "second", 1)
        eventually(lambda: total(server, "preemptions_total") > before[1] or first.done())
        crawl.unlink()
    assert total(server, "preemptions_total") > before[1]
    return first.result(), second.result()


# tests/stores/test_cache_kinds.py has every model with either cache type, on one rank.
@pytest.mark.parametrize("name", ["mla-fp8", "gqa", "v32", "glm-fp8", "v4", "v4-fp8", "v41"])
def test_they_change_nothing(name, tmp_path):
    kind = KINDS[name]
    flags = kind.flags(tmp_path / "model")
    prompts, expected = zip(*plain_answers(*flags))
    flags += [*CROWDED.split(), "--hicache-storage-path", tmp_path / "pages"]
    flags += [] if kind.dense else [*DRAFTS.split(), *BALANCED]
    layouts = {"prefill": TP, "decode": TP if kind.dense else DP}  # GQA needs the same KV heads

    def check(server):
        for answer, plain in zip(ask(server, prompts), expected, strict=True):
            answer.check(plain, kind)

    with serve_pair(*flags, **layouts, env=faults("mid_stream", tmp_path)) as pair:
        check(pair)
        assert total(pair, "received_tokens_total") >= 256
        assert not total(pair.prefill, "generated_tokens_total")

        HTTP.post(f"{pair.url}/flush_cache?timeout=60").raise_for_status()
        (tmp_path / "rank-1").write_text("SIGKILL")
        check(pair.decode)
        assert total(pair, "storage_hit_tokens_total") >= 256

        for answer in one_preempting_another(pair.decode, prompts[0], tmp_path / "crawl"):
            answer.check(expected[0], kind)

        eventually(lambda: total(pair, "used_tokens") == total(pair.prefill, "used_tokens") == 0)
        assert [server_info(side)["restarts"] for side in (pair.prefill, pair.decode)] == [0, 1]
        drafted = total(pair, "verified_tokens_total") > total(pair, "verify_steps_total")
        assert drafted == bool(total(pair, "expert_copies_total")) == (not kind.dense)
