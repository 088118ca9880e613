"""Generation on one event loop: the core of the server, of batches and of the public Engine."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from msgspec.structs import replace

from rorqual.config.deployment import Deployment
from rorqual.engine.budget import Budget
from rorqual.engine.choice import Choice
from rorqual.engine.generation import Generation, Tally
from rorqual.engine.intake import Intake, Prepared, needs_grammar
from rorqual.engine.metrics import Metrics
from rorqual.engine.params import Chat, Job, Params, Prompt
from rorqual.engine.split import role_of
from rorqual.engine.work import INLINE_SIZE, LARGE_SIZE, Lane, Work
from rorqual.errors import EngineError, OverloadedError, RequestError
from rorqual.protocol.plan import Capacity
from rorqual.protocol.request import Output, Request
from rorqual.supervisor.backend import Backend, Status
from rorqual.supervisor.cluster import Cluster

log = logging.getLogger(__name__)

_ITEM_SIZE = 64  # characters that take as long to prepare as one sequence, or one field of a chat


class Service:
    """Entering it starts the workers, and leaving it stops them."""

    def __init__(self, deployment: Deployment, backend: Backend | None = None) -> None:
        self.deployment = deployment
        self.config = deployment.config
        self.model_name = self.config.served_model_name or self.config.model_path
        self.intake = Intake(deployment)
        self.backend = backend or Cluster(deployment)
        self.metrics = Metrics(self.config, self.model_name, self.status)
        self.work = Work()
        self.budget = Budget(self.config.request_memory_mb << 20)
        self.created = int(time.time())
        self.heard_at = 0.0  # when the workers last reported a step
        self.busy = asyncio.Event()

        self._role = role_of(self.config, self.backend, self.abort)
        self._ids = itertools.count(1)
        self._seeds = random.Random(self.config.random_seed)
        self._live: dict[int, tuple[Choice, Generation]] = {}
        self._delivered = deque[list[Output]]()  # by step, until the loop gets to them
        self._queued: set[int] = set()  # online, and not heard from yet
        self._arriving = 0  # online calls being read, and sequences being prepared
        self._probe_id: int | None = None
        self._serving = False

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()

        def deliver(outputs: list[Output]) -> None:
            self._delivered.append(outputs)
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is waiting
                loop.call_soon_threadsafe(self._dispatch)

        await self._role.open()
        self.backend.start(deliver)
        self._starting = asyncio.ensure_future(asyncio.to_thread(self._wait_ready))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._serving = False
        self.work.close()
        self.intake.close()
        self.abort(self._live)
        self._role.close()
        await asyncio.to_thread(self.backend.close)
        await asyncio.gather(self._starting, return_exceptions=True)

    async def ready(self) -> Capacity:
        """Raises ConfigError or EngineError if the workers cannot start."""
        return await asyncio.shield(self._starting)

    @property
    def capacity(self) -> Capacity | None:
        """None unless it is serving. A restart of the workers may change it."""
        return self.backend.status().capacity if self._serving else None

    def status(self) -> Status:
        """The backend's, with the calls that it has not heard of yet counted as waiting."""
        status = self.backend.status()
        if status.state == "ready" and not self._serving:
            return replace(status, state="starting")
        unheard = self._arriving + self._role.waiting
        if not (unheard and status.groups):
            return status
        each, extra = divmod(unheard, len(status.groups))
        groups = [
            replace(stats, waiting=stats.waiting + each + (rank < extra))
            for rank, stats in enumerate(status.groups)
        ]
        return replace(status, groups=groups)

    def check_running(self) -> Capacity:
        """While the workers are being restarted, requests are taken and wait."""
        status = self.status()
        if not (self._serving and status.capacity) or status.state in ("failed", "closed"):
            raise EngineError(status.error or f"the engine is not running: it is {status.state}")
        return status.capacity

    @contextlib.contextmanager
    def arriving(self, count: int = 1) -> Iterator[None]:
        """Takes places in the queue for work that the backend will hear of later."""
        self._check_room(count)
        self._arriving += count
        try:
            yield
        finally:
            self._arriving -= count

    async def submit(
        self,
        jobs: list[Job],
        *,
        background: bool = False,
        check: Callable[[list[Request]], None] | None = None,
    ) -> Generation:
        """Takes all of the jobs or none. Background jobs yield to others, and are never refused.

        `check` sees the requests before the backend does, and may raise.
        """
        choices = self._choices(jobs, self.check_running().max_length, background)
        size, lane = _effort(jobs)
        ready: list[Choice] = []
        with self.arriving(0 if background else sum(job.n for job in jobs)):
            turns = self.work.in_turns(
                choices, size=size, lane="background" if background else lane
            )
            async for turn in turns:
                ready += turn
        self.check_running()
        if check:
            check([choice.request for choice in ready])
        generation = Generation(ready, self.abort)
        self._role.submit(ready)
        self._live.update({i: (choice, generation) for i, choice in generation.choices.items()})
        if not background:
            self._queued.update(generation.choices)
        if self._live:
            self.busy.set()
        return generation

    def probe(self) -> None:
        """Asks for one token, which only moves `heard_at`. One such request runs at a time."""
        if self._probe_id is None:
            job = Job([0], Params(max_tokens=1, temperature=0, seed=0))
            [choice] = self._choices([job], self.check_running().max_length, background=False)
            self._probe_id = choice.request.id
            self.backend.submit([choice.request])

    def abort(self, request_ids: Iterable[int]) -> None:
        if live := [i for i in request_ids if i in self._live]:
            self.backend.abort(live)
            for request_id in live:
                choice, generation = self._live[request_id]
                choice.finish("abort")
                generation.notify(request_id, choice)
                self._ended(request_id)

    def abort_labelled(self, label: str | None) -> None:
        """Aborts the online requests whose labels begin with `label`, or all for None."""
        self.abort(
            request_id
            for request_id, (choice, _) in self._live.items()
            if not choice.request.background and (label is None or _begins(choice.label, label))
        )

    def _wait_ready(self) -> Capacity:
        capacity = self.backend.wait_ready()
        self._serving = True
        return capacity

    def _check_room(self, count: int) -> None:
        limit = self.config.max_queued_requests
        if count > limit:
            problem = f"{count} sequences in one call are over --max-queued-requests {limit}"
            raise RequestError(problem, "n")
        if count and len(self._queued) + self._arriving + count > limit:
            self.metrics.refused.inc()
            raise OverloadedError(f"the queue is full: --max-queued-requests is {limit}")

    def _choices(self, jobs: list[Job], max_length: int, background: bool) -> Iterator[Choice]:
        indices = itertools.count()
        for prepared in self.intake.prepare(jobs, max_length):
            for sample in range(prepared.job.n):
                own = self._mint(prepared, sample, background)
                yield Choice(next(indices), own, self.intake.tokenizer, self.config.stream_interval)

    def _mint(self, prepared: Prepared, sample: int, background: bool) -> Prepared:
        seed = prepared.job.params.seed
        if seed is None:
            seed = self._seeds.getrandbits(63)
        elif sample:
            digest = hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=8).digest()
            seed = int.from_bytes(digest, signed=True)
        sampling = replace(prepared.request.sampling, seed=seed)
        request = replace(
            prepared.request, id=next(self._ids), sampling=sampling, background=background
        )
        return replace(prepared, request=request)

    def _dispatch(self) -> None:
        """Takes all the steps that wait a request at a time, so a backlog makes tokens cheaper."""
        if not self._delivered:
            return
        now = self.heard_at = time.monotonic()
        by_request = defaultdict[int, list[Output]](list)
        for _ in range(len(self._delivered)):
            for output in self._delivered.popleft():
                by_request[output.id].append(output)
        cut_short, tokens = [], 0
        for request_id, outputs in by_request.items():
            finish = outputs[-1].finish
            if not (entry := self._live.get(request_id)):
                if finish and request_id == self._probe_id:
                    self._probe_id = None
                continue
            choice, generation = entry
            before = choice.tokens
            try:
                choice.absorb(outputs)
            except Exception as error:  # the step's other requests still get their tokens
                log.exception("a reply could not be processed")
                choice.fail(f"the reply could not be processed: {error!r}")
            if not before:
                self._started(outputs, choice, generation.tally, now)
            if new := choice.tokens - before:
                tokens += new
                self.metrics.heard(choice, new, now)
            generation.notify(request_id, choice)
            if choice.finish_reason:
                self._ended(request_id)
                if not finish:
                    cut_short.append(request_id)
        self.metrics.stepped(tokens, now)
        if cut_short:
            self.backend.abort(cut_short)

    def _started(self, outputs: list[Output], choice: Choice, tally: Tally, now: float) -> None:
        self._queued.discard(choice.request.id)
        for output in outputs:
            if output.queue_seconds is not None:
                self.metrics.queued.observe(output.queue_seconds)
                if tally.queue_seconds is None:
                    tally.queue_seconds = output.queue_seconds
        if choice.tokens and not tally.first_token_at:
            tally.first_token_at = now

    def _ended(self, request_id: int) -> None:
        choice, generation = self._live.pop(request_id)
        self._queued.discard(request_id)
        generation.tally.add(choice)
        self.metrics.ended(choice)
        self._role.ended(choice)
        if not self._live:
            self.busy.clear()


def _begins(label: str | None, prefix: str) -> bool:
    """In whole words and numbers, so that `job-` begins `job-10`, but `job-1` does not."""
    if label is None or not label.startswith(prefix):
        return False
    return not (prefix[-1:].isalnum() and label[len(prefix) : len(prefix) + 1].isalnum())


def _effort(jobs: list[Job]) -> tuple[int, Lane]:
    size = 0
    for job in jobs:
        if needs_grammar(job):
            return size, "grammar"
        size += _ITEM_SIZE * job.n + _size_of(job.prompt)
    return size, "online"


def _size_of(prompt: Prompt) -> int:
    """A chat's is counted only until it is known to be large, since this runs on the loop."""
    if not isinstance(prompt, Chat):
        return len(prompt)
    size = INLINE_SIZE  # a template is never rendered on the loop
    unseen: list[object] = [prompt.messages]
    while unseen and size <= LARGE_SIZE:
        value = unseen.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, list | dict):
            size += _ITEM_SIZE * len(value)
            if size <= LARGE_SIZE:
                unseen += value.values() if isinstance(value, dict) else value
    return size
