"""The real scheduler under timed traffic, over a pretend GPU whose costs it is not told."""

import heapq
from array import array
from dataclasses import dataclass, field
from itertools import count, pairwise

import numpy as np

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.protocol.buckets import Buckets
from rorqual.protocol.plan import NO_TOKEN, Capacity, StepResult
from rorqual.protocol.request import Request
from rorqual.runner.startup.memory import capacity_for
from rorqual.scheduler.scheduler import Scheduler
from tests.data import SHAPES

EOS = 1
CLIENT_DELAY = 0.002  # from a reply's end to the client's next request


@dataclass
class Gpu:
    """With these defaults it is within 5% of v3-shard's measured steps on an H100."""

    layers: int = 31
    heads: int = 16
    slowness: float = 1
    stalls: bool = False  # if so, every third step without graphs takes its own time to launch
    draft_share: float | None = None  # if set, a draft pass costs this share of a plain decode

    def seconds(self, shape, groups):
        """Each group is the tokens that its trees read, and its chunks as (start, length)."""
        nodes, passes = shape.nodes, shape.steps
        if self.draft_share is not None and passes:
            plain = type(shape)()
            decode = self.seconds(plain, [(contexts, []) for contexts, _ in groups])
            return self.seconds(plain, groups) + self.draft_share * passes * decode
        trees = sum(len(contexts) for contexts, _ in groups)
        prefill = sum(length for _, chunks in groups for _, length in chunks)
        attention = max(self._attention(nodes, *group) for group in groups)
        layer = self._layer(trees * nodes + prefill) + attention + 15e-6 * bool(prefill)
        drafts = passes * (self._layer(trees) + attention / nodes * (not prefill) + 150e-6)
        return self.slowness * (self.layers * layer + drafts)

    def _layer(self, tokens):
        experts = 490e-6 * (1 - (31 / 32) ** tokens) + 0.19e-6 * max(tokens - 350, 0)
        return 45e-6 + 0.125e-6 * tokens + 0.9 * experts

    def _attention(self, nodes, contexts, chunks):
        seconds = int(contexts.sum()) * max(0.39e-9, 3.6e-12 * self.heads * nodes)
        for start, length in chunks:
            absorbed = 4.5e-12 * length * (start + length / 2)
            expanded = 1.1e-12 * -(-length // 128) * 128 * (start + length / 2) + 450e-12 * start
            seconds += self.heads * (absorbed if length <= 128 else expanded)
        return seconds


@dataclass
class Reply:
    request: Request
    length: int
    sent: float
    then: object
    times: list = field(default_factory=list)  # of each step that gave it tokens
    tokens: list = field(default_factory=list)
    done: bool = False

    @property
    def first(self):
        return self.times[0] - self.sent

    @property
    def gaps(self):
        return [b - a for a, b in pairwise(self.times)]


class Traffic:
    """It follows the worker's loop: plan a step, wait for the one before, and take commands."""

    def __init__(
        self, *, gpu=None, model="v3-shard", rows=512, tokens=800_000, acceptance=0, **options
    ):
        config = Config.of(model_path=str(SHAPES / model), **options)
        deployment = Deployment.resolve(config, weights=False)
        capacity = Capacity(
            rows=rows,
            pages=tokens // 64,
            page_size=64,
            step_tokens=8192,
            max_length=160_000,
            queries_per_key=capacity_for(deployment, tokens).queries_per_key,
        )
        self.now, self.gpu, self.acceptance = 0.0, gpu or Gpu(), acceptance
        self.scheduler = Scheduler(deployment, capacity, lambda: self.now)
        self.rng = np.random.default_rng(0)
        self.replies, self.steps, self.prefilled, self.device_idle = [], [], 0, 0
        self._buckets, self._arrivals, self._order = Buckets(deployment, capacity), [], count()
        self._launched, self._busy_until = None, 0.0
        # For each group and row, the request's length on the device, and where it says EOS.
        self._lengths, self._ends = np.zeros((2, len(self.scheduler.groups), rows + 1), int)

    def text(self, length):
        return array("i", self.rng.integers(2, 16000, length, np.int32).tobytes())

    def send(self, prompt, length, *, delay=0, then=None, max_tokens=None, **fields):
        """The reply has `length` tokens; with `max_tokens`, the scheduler does not know that."""
        request = Request(
            id=len(self.replies),
            prompt=prompt,
            max_tokens=max_tokens or length,
            stop_token_ids=frozenset([EOS] if max_tokens else []),
            **fields,
        )
        self.replies.append(reply := Reply(request, length, self.now + delay, then))
        heapq.heappush(self._arrivals, (reply.sent, next(self._order), request))
        return reply

    def run(self, until=lambda: False):
        while (self._arrivals or not self.scheduler.idle) and not until():
            if self.scheduler.idle:
                self.now = max(self.now, self._arrivals[0][0])
            self.now += self.scheduler.slack
            while self._arrivals and self._arrivals[0][0] <= self.now:
                self.scheduler.submit(heapq.heappop(self._arrivals)[2])
            self._turn()

    def _turn(self):
        earlier, self._launched = self._launched, None
        if plan := self.scheduler.plan():
            self._launched = self._launch(plan, follows=earlier is not None)
        if earlier:
            self.now = max(self.now, earlier[1])
            self.scheduler.retire(earlier[0])
        for output in self.scheduler.take_outputs():
            reply = self.replies[output.id]
            reply.tokens += output.tokens
            if output.tokens:
                reply.times.append(self.now)
            if output.finish:
                assert len(reply.tokens) == reply.length, output.finish
                reply.done = True
                if reply.then:
                    reply.then(reply)

    def _launch(self, plan, follows):
        work, runs = zip(*map(self._run, range(len(plan.groups)), [plan] * len(plan.groups)))
        seconds = self.gpu.seconds(plan.shape, work) * self.rng.normal(1, 0.01)
        waited = max(self.now - self._busy_until, 0) * follows
        self.device_idle += waited
        self._busy_until = max(self.now, self._busy_until) + seconds
        graphed = self._buckets.of(plan) is not None
        if self.gpu.stalls and not graphed and len(self.steps) % 3 == 0:
            self.now += seconds
        self.steps.append((plan.shape, seconds, graphed))
        results = [StepResult(tokens, seconds=seconds + waited, graphed=graphed) for tokens in runs]
        return results, self._busy_until

    def _run(self, index, plan):
        group, longest = plan.groups[index], plan.shape.longest_run
        lengths, ends, rows = self._lengths[index], self._ends[index], group.tree_rows
        for admission in group.admitted:
            reply = self.replies[admission.request_id]
            ends[admission.row] = admission.prompt_length + reply.length - 1
        for chunk in group.chunks:
            lengths[chunk.row] = chunk.start + len(chunk.tokens)
        self.prefilled += group.prefill_tokens
        read = lengths[rows]
        for first, trees, pages in group.bundles:
            read[first + 1 : first + trees] -= 64 * pages
        work = read, [(chunk.start, len(chunk.tokens)) for chunk in group.chunks]

        accepted = (self.rng.random((len(rows), longest - 1)) < self.acceptance).cumprod(1).sum(1)
        counts = np.append(1 + accepted, [c.next_token is None for c in group.chunks]).astype(int)
        rows = np.append(rows, [chunk.row for chunk in group.chunks]).astype(int)
        tokens = np.where(lengths[rows, None] + np.arange(longest) == ends[rows, None], EOS, 7)
        tokens[np.arange(longest) >= counts[:, None]] = NO_TOKEN
        lengths[rows] += counts
        return work, tokens.astype(np.int32)


def summary(replies):
    """Output tokens a second, and the median first token and 99th percentile gap in ms."""
    seconds = max(r.times[-1] for r in replies) - min(r.sent for r in replies)
    gaps = [gap for reply in replies for gap in reply.gaps]
    return (
        sum(reply.length for reply in replies) / seconds,
        1e3 * np.median([reply.first for reply in replies]),
        1e3 * np.quantile(gaps, 0.99),
    )


def chat(traffic):
    """64 clients, each sending its next request as soon as it has a reply."""
    sizes = [(traffic.rng.integers(100, 3001), traffic.rng.integers(62, 343)) for _ in range(192)]
    first = len(traffic.replies)

    def client(_=None):
        if sizes:
            prompt, length = sizes.pop()
            traffic.send(traffic.text(prompt), int(length), delay=CLIENT_DELAY, then=client)

    for _ in range(64):
        client()
    traffic.run()
    return traffic.replies[first:]


def agents(traffic):
    """16 long sessions that share a system prompt, each taking six short turns."""
    system = traffic.text(12288)
    contexts = [system + traffic.text(8192 + 1024 * index) for index in range(16)]
    for context in contexts:
        traffic.send(context, 1)
    traffic.run()
    first = len(traffic.replies)

    def turn(context, left):
        def answered(reply):
            if left > 1:
                turn(reply.request.prompt + array("i", reply.tokens), left - 1)

        new = traffic.text(traffic.rng.choice((30, 80, 200, 400, 900, 2500)))
        length = int(traffic.rng.integers(32, 173))
        traffic.send(context + new, length, delay=CLIENT_DELAY, then=answered)

    for context in contexts:
        turn(context, 6)
    traffic.run()
    return traffic.replies[first:]
