import asyncio
import subprocess
import sys
from contextlib import aclosing

import pytest

import rorqual
from rorqual import Chat, ConfigError, Engine, EngineError, Params, RequestError
from tests.data import GOLDEN, POCKET
from tests.serving import eventually

CODE, CALL = GOLDEN["code-0"], GOLDEN["tool-call-0"]
GREEDY = Params(temperature=0, max_tokens=20)
ENDLESS = Params(ignore_eos=True)


@pytest.fixture(scope="module")
def engine():
    with Engine(POCKET, dtype="float32", max_queued_requests=4) as engine:
        yield engine


def test_text_ids_and_chats(engine):
    for prompt in (CODE["request"]["prompt"], CODE["prompt_token_ids"]):
        completion = engine.generate(prompt, GREEDY)
        assert completion.token_ids == CODE["output_token_ids"][:20]
        assert completion.finish_reason == "length" and completion.spec_accept_length >= 1
    chat = Chat(CALL["request"]["messages"], tools=CALL["request"]["tools"])
    reply = engine.generate(chat, Params(temperature=0))
    assert reply.reasoning == CALL["parsed"]["reasoning_content"]
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("add", '{"a": 8, "b": 91}')
    ]


def test_a_batch_may_be_larger_than_the_queue(engine):
    params = [Params(max_tokens=12, temperature=1.5, seed=seed) for seed in (1, 2, 1)]
    completions = engine.generate_batch(["def"] * 3, params, n=2)
    texts = [completion.text for completion in completions]
    assert [completion.index for completion in completions] == list(range(6))
    assert texts[:2] == texts[4:] and len(set(texts)) == 4


def test_a_batch_may_hold_more_tokens_than_one_call(engine, monkeypatch):
    calls, submit = [], engine._service.submit

    def counted(jobs):
        calls.append((sum(len(job.prompt) for job in jobs), len(engine._service._live)))
        return submit(jobs)

    monkeypatch.setattr("rorqual.engine.engine.MAX_PROMPT_TOKENS", 50)
    monkeypatch.setattr(engine._service, "submit", counted)
    prompts = [[5] * length for length in (40, 20, 21, 30, 45)]
    completions = engine.generate_batch(prompts, Params(max_tokens=2))
    assert [completion.prompt_token_ids for completion in completions] == prompts
    assert calls[:3] == [(40, 0), (41, 1), (30, 3)]  # no call waits for the one before it to end


def test_a_bad_prompt_late_in_a_batch_aborts_the_rest(engine):
    with pytest.raises(RequestError, match="prompt is empty"):
        engine.generate_batch(["a", "b", ""], ENDLESS)
    eventually(engine.flush_cache, 120)


def test_blocking_and_async_streams_add_up_to_the_whole(engine):
    async def both():
        deltas = [delta async for delta in engine.async_stream("def", GREEDY)]
        return deltas, await engine.async_generate("def", GREEDY)

    async_deltas, whole = asyncio.run(both())
    for deltas in (async_deltas, list(engine.stream("def", GREEDY))):
        assert len(deltas[0].token_ids) == 1
        assert "".join(delta.text for delta in deltas) == whole.text != ""


def test_walking_away_aborts_the_request(engine):
    stream = engine.stream("def", ENDLESS)
    next(stream)
    assert not engine.flush_cache()
    stream.close()
    eventually(engine.flush_cache)

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(engine.async_generate("def", ENDLESS), 0.2))
    eventually(engine.flush_cache)

    async def first_delta():
        async with aclosing(engine.async_stream("def", ENDLESS)) as stream:
            await anext(stream)
            assert not engine.flush_cache()

    asyncio.run(first_delta())
    eventually(engine.flush_cache)


def test_a_slow_async_reader_gets_fewer_deltas_and_every_token(engine):
    async def read_late():
        stream = engine.async_stream("def", Params(max_tokens=60, ignore_eos=True, temperature=0))
        first = await anext(stream)
        await asyncio.to_thread(eventually, engine.flush_cache)
        return [first, *[delta async for delta in stream]]

    deltas = asyncio.run(read_late())
    assert sum(len(delta.token_ids) for delta in deltas) == 60
    assert len(deltas) < 14


def test_an_async_stream_raises_what_its_request_is_refused_for(engine):
    async def read():
        return [delta async for delta in engine.async_stream([10**6])]

    with pytest.raises(RequestError, match="token ids"):
        asyncio.run(read())


@pytest.mark.parametrize(
    ("prompt", "params", "param"),
    [
        ("a", Params(temperature=float("nan")), "temperature"),
        ("a", Params(logit_bias={5: float("inf")}), "logit_bias"),
        ("a", Params(max_tokens="9"), "max_tokens"),
        ("a", Params(regex="\ud800"), "regex"),
        ("a", Params(json_schema={"enum": [{1}]}), "json_schema"),
        ([1.5], None, "prompt[0]"),
        (Chat([]), None, "messages"),
    ],
)
def test_python_values_are_checked_too(engine, prompt, params, param):
    with pytest.raises(RequestError) as raised:
        engine.generate(prompt, params)
    assert raised.value.param == param


def test_an_unknown_option_is_named():
    with pytest.raises(ConfigError, match="tensor_size"):
        Engine(POCKET, tensor_size=2)


def test_the_public_names_and_the_server_load_no_torch():
    code = "from rorqual import *; import rorqual.server.run, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert not hasattr(rorqual, "Service")


def test_closing_aborts_what_runs_and_refuses_more(engine):
    """This ends the module's engine, so it comes last."""

    async def interrupted():
        running = asyncio.create_task(engine.async_generate("def", ENDLESS))
        await asyncio.to_thread(eventually, lambda: not engine.flush_cache())
        stream = engine.async_stream("def", ENDLESS)
        await anext(stream)
        await asyncio.to_thread(engine.close)
        return await running, [delta async for delta in stream][-1]

    assert [end.finish_reason for end in asyncio.run(interrupted())] == ["abort", "abort"]
    with pytest.raises(EngineError, match="closed"):
        engine.generate("def")
