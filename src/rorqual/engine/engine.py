"""The public Engine: a Service on a thread of its own, usable from any thread or event loop."""

import asyncio
import atexit
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator, Sequence
from concurrent.futures import Future
from os import PathLike, fspath
from threading import Thread
from typing import Any, Self, TypeVar

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.engine.courier import Courier
from rorqual.engine.generation import Generation
from rorqual.engine.intake import MAX_PROMPT_LOGPROBS, MAX_PROMPT_TOKENS
from rorqual.engine.params import Chat, Choices, Job, Params, Prompt, checked
from rorqual.engine.reply import Completion
from rorqual.engine.service import Service
from rorqual.errors import ConfigError, EngineError, RequestError

T = TypeVar("T")
_Steps = AsyncGenerator[list[Completion], None]
_MOST_UNREAD, _READER_POLL_SECONDS = 8, 0.02


class Engine:
    """Loads a model and returns once it is ready. `options` are the server's flags, in snake case.

    A prompt is text, token ids or a `Chat`. Bad input raises RequestError, and a request that the
    engine fails raises EngineError.
    """

    def __init__(self, model_path: str | PathLike[str], **options: Any) -> None:
        config = Config.of(model_path=fspath(model_path), **options)
        if config.node_rank:
            raise ConfigError("an Engine runs on node 0; start the others with `rorqual serve`")
        self._service = Service(Deployment.resolve(config))
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="rorqual-engine", daemon=True)
        self._thread.start()
        self._courier = Courier[list[Completion]]()
        self._closed = False
        atexit.register(self._service.backend.close)
        try:
            self._wait(self._service.__aenter__())
            self._wait(self._service.ready())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Aborts what is running and stops the workers."""
        if self._closed:
            return
        self._closed = True
        asyncio.run_coroutine_threadsafe(self._leave(), self._loop).result()
        atexit.unregister(self._service.backend.close)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def generate(self, prompt: Prompt, params: Params | None = None) -> Completion:
        return _unless_failed(self.generate_batch([prompt], params)[0])

    def generate_batch(
        self, prompts: Sequence[Prompt], params: Params | Sequence[Params] | None = None, n: int = 1
    ) -> list[Completion]:
        """`n` completions of each prompt, in order. `params` is for all prompts, or one each.

        One that the engine fails has the `finish_reason` "error", so that the rest are not lost.
        """
        return self._wait(self._results(_jobs(prompts, params, n)))

    def stream(self, prompt: Prompt, params: Params | None = None) -> Generator[Completion]:
        """Yields what is new. Closing the generator aborts the request."""
        steps = self._steps(_jobs([prompt], params, 1))
        try:
            while deltas := self._wait(_next(steps)):
                yield from map(_unless_failed, deltas)
        finally:
            self._abort(steps)

    async def async_generate(self, prompt: Prompt, params: Params | None = None) -> Completion:
        return _unless_failed((await self.async_generate_batch([prompt], params))[0])

    async def async_generate_batch(
        self, prompts: Sequence[Prompt], params: Params | Sequence[Params] | None = None, n: int = 1
    ) -> list[Completion]:
        return await self._await(self._results(_jobs(prompts, params, n)))

    async def async_stream(
        self, prompt: Prompt, params: Params | None = None
    ) -> AsyncGenerator[Completion]:
        steps, unread = self._steps(_jobs([prompt], params, 1)), asyncio.Queue[list[Completion]]()
        sending = self._start(self._send(steps, asyncio.get_running_loop(), unread))
        try:
            while deltas := await unread.get():
                for delta in deltas:
                    yield _unless_failed(delta)
            await asyncio.wrap_future(sending)
        finally:
            sending.cancel()

    def flush_cache(self) -> bool:
        """Empties the prefix cache. False if requests are running."""
        return self._service.backend.flush_cache()

    async def _results(self, jobs: list[Job]) -> list[Completion]:
        """The batch goes in as calls that each fit the limits, as fast as the queue allows."""
        room = self._service.config.max_queued_requests
        results: list[Completion] = []
        running: deque[tuple[Generation, int]] = deque()

        async def collect_oldest() -> int:
            generation, size = running.popleft()
            for result in await generation.results():
                result.index = len(results)
                results.append(result.completion())
            return size

        try:
            for call in _calls(jobs, room // 2, self._service.check_running().max_length):
                size = sum(job.n for job in call)
                while running and size > room:
                    room += await collect_oldest()
                running.append((await self._service.submit(call), size))
                room -= size
            while running:
                await collect_oldest()
        finally:
            for generation, _ in running:
                generation.abort()
        return results

    async def _steps(self, jobs: list[Job]) -> _Steps:
        with await self._service.submit(jobs) as generation:
            async for deltas in generation:
                yield [delta.completion() for delta in deltas]

    async def _send(
        self,
        steps: _Steps,
        loop: asyncio.AbstractEventLoop,
        unread: asyncio.Queue[list[Completion]],
    ) -> None:
        """An empty list comes last. While the reader is behind, tokens gather in one delta."""
        try:
            async for deltas in steps:
                if deltas:
                    self._courier.send(loop, unread, deltas)
                while unread.qsize() >= _MOST_UNREAD and not self._closed:
                    await asyncio.sleep(_READER_POLL_SECONDS)
        finally:
            self._courier.send(loop, unread, [])
            await steps.aclose()

    async def _leave(self) -> None:
        await self._service.__aexit__()
        callers = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*callers, return_exceptions=True)
        await self._loop.shutdown_asyncgens()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._closed:
            work.close()
            raise EngineError("the engine is closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # so that Ctrl-C aborts the requests

    async def _await(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self._start(work))

    def _abort(self, steps: _Steps) -> None:
        if not self._closed:
            self._start(steps.aclose())


def _jobs(prompts: Sequence[Prompt], params: Params | Sequence[Params] | None, n: int) -> list[Job]:
    if isinstance(prompts, str):
        raise RequestError("prompts must be a list of prompts, not one string", "prompts")
    if isinstance(params, Sequence):
        each = [checked(one, Params) for one in params]
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(each)} params for {len(prompts)} prompts", "params")
    else:
        each = [checked(params or {}, Params)] * len(prompts)
    n = checked(n, Choices, "n")
    return [Job(_checked_prompt(prompt), one, n) for prompt, one in zip(prompts, each)]


def _calls(jobs: list[Job], most_sequences: int, max_length: int) -> Iterator[list[Job]]:
    """Text is not tokenised yet, so it counts as the most tokens that it could have."""
    limits = (most_sequences, MAX_PROMPT_TOKENS, MAX_PROMPT_LOGPROBS)
    call: list[Job] = []
    used = [0, 0, 0]
    for job in jobs:
        prompt, params = job.prompt, job.params
        tokens = len(prompt) if isinstance(prompt, list) else max_length
        if isinstance(prompt, str):  # a token for each byte, and a few special ones
            tokens = min(4 * len(prompt) + 8, max_length)
        scores = 1 + (params.logprobs or 0) + len(params.logprob_token_ids)
        needs = [job.n, job.n * tokens, job.n * tokens * scores * bool(params.prompt_logprobs_from)]
        if call and any(had + need > limit for had, need, limit in zip(used, needs, limits)):
            yield call
            call, used = [], [0, 0, 0]
        call.append(job)
        used = [had + need for had, need in zip(used, needs)]
    if call:
        yield call


def _checked_prompt(prompt: Prompt) -> Prompt:
    if isinstance(prompt, Chat):
        return checked(prompt, Chat)
    return prompt if isinstance(prompt, str) else checked(prompt, list[int], "prompt")


async def _next(steps: _Steps) -> list[Completion]:
    return await anext(steps, [])


def _unless_failed(completion: Completion) -> Completion:
    if completion.finish_reason == "error":
        raise EngineError(completion.error)
    return completion
