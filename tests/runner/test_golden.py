"""pocket-r1 in float32 against transformers' recorded answers."""

import pytest

from rorqual.protocol.request import LogprobQuery
from tests.data import GOLDEN
from tests.local import LocalEngine, fixed_tree, pad_as_graphs_do

ROWS = list(GOLDEN.values())
SLOW = pytest.mark.slow
SOME_THEN_THE_REST = pytest.mark.parametrize(
    "rows",
    [ROWS[::7], pytest.param([row for i, row in enumerate(ROWS) if i % 7], marks=SLOW)],
    ids=["some", "the rest"],
)


def submit(engine, row):
    return engine.submit(
        row["prompt_token_ids"], row["request"]["max_tokens"], logprobs=LogprobQuery()
    )


def check(engine, rows):
    replies = engine.finish([submit(engine, row) for row in rows])
    for row, reply in zip(rows, replies):
        assert reply.tokens == row["output_token_ids"], row["id"]
        assert reply.finish.reason == row["finish_reason"]
        assert [entry.logprob for entry in reply.logprobs] == pytest.approx(
            row["logprobs"], abs=0.002
        )
    return replies


@SOME_THEN_THE_REST
def test_alone(rows):
    engine = LocalEngine(disable_radix_cache=True, **fixed_tree(None))
    for row in rows:
        check(engine, [row])


@SOME_THEN_THE_REST
def test_batched_and_then_cached(rows):
    engine = LocalEngine(**fixed_tree(None))
    check(engine, rows)
    reused = [reply.cached_tokens for reply in check(engine, rows)]
    assert reused == [(len(row["prompt_token_ids"]) - 1) // 16 * 16 for row in rows]


@SOME_THEN_THE_REST
def test_chunked(rows):
    check(LocalEngine(chunked_prefill_size=61, page_size=1, **fixed_tree(None)), rows)


def test_chunks_and_trees_padded_as_in_graphs():
    engine = LocalEngine(chunked_prefill_size=40, max_running_requests=3, **fixed_tree("2/2/4"))
    check(
        pad_as_graphs_do(engine),
        [GOLDEN[name] for name in ("chat-0", "math-0", "code-0", "code-1")],
    )


@pytest.mark.parametrize("shape, cache", [(None, True), ("2/4/4", False)])
@SOME_THEN_THE_REST
def test_preempted(shape, cache, rows):
    """Every request is preempted, the short of memory and the rest by force."""
    longest = max(len(row["prompt_token_ids"]) + row["request"]["max_tokens"] for row in rows)
    engine = LocalEngine(
        max_total_tokens=longest + 32,
        page_size=8,
        disable_radix_cache=not cache,
        **fixed_tree(shape),
    )
    [group], plan = engine.scheduler.groups, engine.scheduler.plan

    def preempt_and_plan():
        for sequence in list(group.rows.holders.values()):
            if not sequence.preemptions and len(sequence.tokens) > len(sequence.request.prompt) + 2:
                engine.scheduler.queue.preempt(sequence)
        return plan()

    engine.scheduler.plan = preempt_and_plan
    assert all(reply.preemptions for reply in check(engine, rows))


@pytest.mark.parametrize("steps", [*(pytest.param(n, marks=SLOW) for n in (1, 2)), 3])
@SOME_THEN_THE_REST
def test_verify_counts(steps, rows):
    replies = check(LocalEngine(**fixed_tree(f"{steps}/1/{steps + 1}")), rows)
    expected = [row["mtp"]["verify_steps"][steps - 1] for row in rows]
    assert [reply.verify_steps for reply in replies] == expected


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("chunk", [16, pytest.param(-1, marks=SLOW)])
def test_one_prompt_twice(cache, chunk):
    engine = LocalEngine(disable_radix_cache=not cache, chunked_prefill_size=chunk)
    [first], [second] = (check(engine, [GOLDEN["math-0"]]) for _ in range(2))
    assert (first.cached_tokens, bool(second.cached_tokens)) == (0, cache)


@pytest.mark.parametrize("chunk, start, padded", [(2048, 1, True), (7, 1, False), (7, 30, False)])
def test_prompt_logprobs(chunk, start, padded, monkeypatch):
    monkeypatch.setattr("rorqual.runner.sampling.logprobs.LOGITS_AT_ONCE", 5 * 1664)
    engine, row = LocalEngine(chunked_prefill_size=chunk, page_size=4), GOLDEN["code-0"]
    if padded:
        pad_as_graphs_do(engine)
    tokens = row["prompt_token_ids"] + row["output_token_ids"]
    engine.generate(tokens, 0)  # the cache must not hide the tokens to be scored
    query = LogprobQuery(top=2, token_ids=(tokens[-1], 5), prompt_from=start)
    reply = engine.generate(tokens, 0, logprobs=query)

    assert (reply.tokens, reply.finish.reason) == ([], "length")
    assert len(reply.prompt_logprobs) == len(tokens) - start
    scored = reply.prompt_logprobs[-40:]
    assert [entry.logprob for entry in scored] == pytest.approx(row["logprobs"][-40:], abs=0.002)
    assert [entry.top[0] for entry in scored] == [
        (t, e.logprob) for t, e in zip(tokens[-40:], scored)
    ]
    assert scored[-1].asked[0] == scored[-1].logprob
