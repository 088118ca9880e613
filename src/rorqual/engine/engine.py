"""The public Engine: a Service on a thread of its own, usable from any thread or event loop."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Sequence
from concurrent.futures import Future
from os import PathLike, fspath
from threading import Thread
from typing import Any, Self, TypeVar

from rorqual.core.config import Config
from rorqual.core.deployment import Deployment
from rorqual.core.errors import ConfigError, EngineError, RequestError
from rorqual.engine.choice import Completion
from rorqual.engine.params import Chat, Choices, Job, Params, Prompt, checked
from rorqual.engine.service import Generation, Service

T = TypeVar("T")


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
        thread = Thread(target=self._loop.run_forever, name="rorqual-engine", daemon=True)
        thread.start()
        self._closer = weakref.finalize(self, _shut_down, self._service, self._loop, thread)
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
        self._closer()

    def generate(self, prompt: Prompt, params: Params | None = None) -> Completion:
        return self.generate_batch([prompt], params)[0]

    def generate_batch(
        self, prompts: Sequence[Prompt], params: Params | Sequence[Params] | None = None, n: int = 1
    ) -> list[Completion]:
        """`n` completions of each prompt, in order. `params` is for all prompts, or one each."""
        return self._wait(self._results(_jobs(prompts, params, n)))

    def stream(self, prompt: Prompt, params: Params | None = None) -> Generator[Completion]:
        """Yields what is new. Closing the generator aborts the request."""
        generation = self._wait(self._service.submit(_jobs([prompt], params, 1)))
        try:
            while deltas := self._wait(_next_deltas(generation)):
                yield from map(_unless_failed, deltas)
        finally:
            self._abort(generation)

    async def async_generate(self, prompt: Prompt, params: Params | None = None) -> Completion:
        return (await self.async_generate_batch([prompt], params))[0]

    async def async_generate_batch(
        self, prompts: Sequence[Prompt], params: Params | Sequence[Params] | None = None, n: int = 1
    ) -> list[Completion]:
        return await self._await(self._results(_jobs(prompts, params, n)))

    async def async_stream(
        self, prompt: Prompt, params: Params | None = None
    ) -> AsyncGenerator[Completion]:
        generation = await self._await(self._service.submit(_jobs([prompt], params, 1)))
        try:
            while deltas := await self._await(_next_deltas(generation)):
                for delta in deltas:
                    yield _unless_failed(delta)
        finally:
            self._abort(generation)

    def flush_cache(self) -> bool:
        """Empties the prefix cache. False if requests are running."""
        return self._service.backend.flush_cache()

    async def _results(self, jobs: list[Job]) -> list[Completion]:
        """A batch that is larger than the queue goes in as several calls."""
        results: list[Completion] = []
        size = max(self._service.config.max_queued_requests // jobs[0].n, 1) if jobs else 1
        for start in range(0, len(jobs), size):
            generation = await self._service.submit(jobs[start : start + size])
            for result in await generation.results():
                result.index = len(results)
                results.append(_unless_failed(result))
        return results

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if not self._closer.alive:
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

    def _abort(self, generation: Generation) -> None:
        with contextlib.suppress(RuntimeError):  # closing the engine has aborted it already
            self._loop.call_soon_threadsafe(generation.abort)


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


def _checked_prompt(prompt: Prompt) -> Prompt:
    if isinstance(prompt, Chat):
        return checked(prompt, Chat)
    return prompt if isinstance(prompt, str) else checked(prompt, list[int], "prompt")


async def _next_deltas(generation: Generation) -> list[Completion]:
    return await anext(generation, [])


def _unless_failed(completion: Completion) -> Completion:
    if completion.finish_reason == "error":
        raise EngineError(completion.error)
    return completion


def _shut_down(service: Service, loop: asyncio.AbstractEventLoop, thread: Thread) -> None:
    async def leave() -> None:
        await service.__aexit__()
        callers = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.gather(*callers, return_exceptions=True)

    asyncio.run_coroutine_threadsafe(leave(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
