"""The real scheduler over a pretend device that checks every cache entry that a step would read."""

import math
import random
from collections import defaultdict, deque
from itertools import accumulate, product

import msgspec
import numpy as np

from rorqual.config.cache import CacheSpec, Plane
from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.kv_cache.window_pool import windows_of
from rorqual.protocol.plan import (
    FAULT,
    NO_TOKEN,
    NULL_PAGE,
    Capacity,
    Copied,
    CopyCounts,
    StepResult,
    bundle_size,
)
from rorqual.protocol.request import Request
from rorqual.scheduler.host_tier import Tiers
from rorqual.scheduler.scheduler import Scheduler
from tests.data import POCKET
from tests.local import Reply

VOCAB = 7
POISON = VOCAB  # a prompt that ends with this gives NaN


def windowed(*windows):
    """A model with one layer that keeps every token, and one for each window."""
    return CacheSpec(tuple((Plane("keys", 8, "float32", w),) for w in (None, *windows)))


def next_token(tokens):
    return hash(tuple(tokens[-3:])) % VOCAB


def continuation(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Device:
    """A cache entry is a digest of all that it depends on. Each page space has its own cache."""

    def __init__(self, simulation, lookahead, rng, stall_rate):
        self.simulation, self.lookahead, self.rng = simulation, lookahead, rng
        self.page_size, self.stall_rate = simulation.capacity.page_size, stall_rate
        self.windows = [math.inf, *(window.tokens for window in simulation.capacity.windows)]
        self.cache, self.pages, self.tokens, self.salts = {}, defaultdict(dict), {}, {}
        self.host, self.copies, self.copied = {}, (deque(), deque()), [0, 0]  # saves, then loads
        self.jobs = []  # each with whether it reads

    def copy_until(self, direction, count):
        """A copy happens as late as the plans allow, or at a random turn before that."""
        while self.copies[direction] and self.copied[direction] < count:
            copy = self.copies[direction].popleft()
            slots = iter(copy.slots.tolist())
            for space, pages in enumerate([copy.pages, *copy.window_pages]):
                for page in pages.tolist():
                    ours = [next(slots) for _ in range(1 + space)]  # as `window_slots` says
                    for offset in range(self.page_size):
                        place = ours[offset % len(ours)], offset
                        if direction:
                            self.cache[space, page, offset] = self.host[place]
                        else:
                            self.host[place] = self.cache[space, page, offset]
            assert next(slots, None) is None
            self.copied[direction] += 1

    def progress(self):
        for direction in self.rng.sample(range(2), 2):
            self.copy_until(direction, self.copied[direction] + self.rng.choice([0, 0, 1, 3]))
        return CopyCounts(*self.copied)

    def end_jobs(self):
        """A store's jobs end at random turns and in any order, and some get only part way."""
        ended, stored = {}, self.simulation.stored
        for job, reads in [each for each in self.jobs if self.rng.random() < 0.4]:
            fails = self.rng.random() < self.simulation.store_failure_rate
            most, ended[job.id] = self.rng.randrange(len(job.slots)) if fails else None, 0
            for slot, digest in zip(job.slots.tolist(), job.digests[:most]):
                places = [(slot, offset) for offset in range(self.page_size)]
                if not reads:
                    stored[digest] = [self.host.get(place) for place in places]
                elif digest in stored:
                    self.host |= zip(places, stored[digest])
                else:
                    break
                ended[job.id] += 1
        self.jobs = [each for each in self.jobs if each[0].id not in ended]
        return ended

    def slot(self, space, row, index):
        page = self.pages[row][space, index // self.page_size]
        assert page != NULL_PAGE
        return space, page, index % self.page_size

    def entries(self, row):
        """Each stands for the salt and every token up to its own, or with MTP the next."""
        hashes = [
            *accumulate(self.tokens[row], lambda *pair: hash(pair), initial=hash(self.salts[row]))
        ]
        return [*hashes, hashes[-1]][1 + self.lookahead :]

    def check(self, row, length):
        entries = self.entries(row)
        for space, window in enumerate(self.windows):
            for index in range(max(length - window, 0), length):
                assert self.cache[self.slot(space, row, index)] == entries[index]

    def check_bundles(self, bundles, trees, shape):
        free_from, queries = 0, self.simulation.capacity.queries_per_key * shape.nodes
        for first, count, pages in bundles:
            assert free_from <= first and 2 <= count <= bundle_size(queries)
            free_from = first + count
            rows, lengths = zip(*(trees[index] for index in range(first, free_from)))
            assert 0 < pages * self.page_size <= min(lengths)
            assert len({tuple(self.pages[row][0, i] for i in range(pages)) for row in rows}) == 1

    def write(self, row, start, stop, entry=None):
        entries = self.entries(row)
        for space, index in product(range(len(self.windows)), range(start, stop)):
            self.cache[self.slot(space, row, index)] = entry or entries[index]

    def emit(self, row, most):
        if self.tokens[row][-1] == POISON:
            return [FAULT]
        count = 0 if self.rng.random() < self.stall_rate else self.rng.randint(1, most)
        for _ in range(count):
            self.tokens[row].append(next_token(self.tokens[row]))
        return self.tokens[row][len(self.tokens[row]) - count :]

    def run(self, plan, shape):
        for row in plan.released:
            self.pages.pop(row, None)
        for admission in plan.admitted:
            request = self.simulation.requests[admission.request_id]
            self.tokens[admission.row] = request.prompt + self.simulation.replies[request.id].tokens
            self.salts[admission.row] = request.cache_salt
        for space, writes in enumerate([plan.page_writes, *plan.window_writes]):
            for row, index, page in writes.tolist():
                self.pages[row][space, index] = page

        if transfers := plan.transfers:
            self.copies[0].extend(transfers.saves)
            self.copy_until(0, transfers.saves_awaited)
            self.copies[1].extend(transfers.loads)
            self.copy_until(1, transfers.loads_awaited)
            self.jobs += [*product(transfers.reads, [True]), *product(transfers.writes, [False])]
        for (source, target), offset in product(plan.page_copies, range(self.page_size)):
            self.cache[0, target, offset] = self.cache[0, source, offset]

        trees = [(row, len(self.tokens[row]) - 1) for row in plan.tree_rows.tolist()]
        self.check_bundles(plan.bundles, trees, shape)
        runs = []
        for row, length in trees:
            self.write(row, length, length + shape.window, "a rejected draft")
            runs.append(self.emit(row, shape.longest_run))
            self.write(row, length, len(self.tokens[row]) - 1)
        for chunk in plan.chunks:
            end = chunk.start + len(chunk.tokens)
            assert chunk.tokens and chunk.tokens == self.tokens[chunk.row][chunk.start : end]
            assert chunk.next_token == (self.tokens[chunk.row][end:] or [None])[0]
            runs.append(self.emit(chunk.row, 1) if chunk.next_token is None else [0])
            self.write(chunk.row, chunk.start, end)
        for row, length in trees + [(chunk.row, chunk.start) for chunk in plan.chunks]:
            self.check(row, length)

        tokens = np.full((len(runs), shape.longest_run), NO_TOKEN, np.int32)
        for padded, run in zip(tokens, runs):
            padded[: len(run)] = run
        return StepResult(tokens)


class Simulation:
    def __init__(
        self,
        *,
        rows=8,
        pages=512,
        page_size=4,
        step_tokens=32,
        seed=0,
        stall_rate=0,
        cache=None,
        host_pages=0,
        storage=False,
        store_failure_rate=0,
        queries_per_key=0,
        **options,
    ):
        self.stored, self.store_failure_rate = {}, store_failure_rate
        if storage:
            options |= {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}
            options.setdefault("hicache_storage_min_tokens", 1)
        deployment = Deployment.resolve(Config.of(model_path=str(POCKET), **options), weights=False)
        self.capacity = Capacity(
            rows=rows,
            pages=pages,
            page_size=page_size,
            step_tokens=step_tokens,
            max_length=pages * page_size - deployment.tree.headroom,
            queries_per_key=queries_per_key,
        )
        if cache:
            windows = windows_of(cache, self.capacity, deployment.tree.headroom)
            self.capacity = msgspec.structs.replace(self.capacity, windows=windows)
        rng = random.Random(seed)
        groups = deployment.layout.attention_groups * bool(host_pages)
        self.host_tables = [np.zeros((host_pages, 32), np.uint8) for _ in range(groups)]
        window_slots = [2 + index for index in range(len(self.capacity.windows))]
        tiers = Tiers(self.host_tables, window_slots, [])
        self.new_scheduler = lambda: Scheduler(
            deployment, self.capacity, lambda: len(self.plans), tiers
        )
        self.scheduler = self.new_scheduler()
        lookahead = int(deployment.draft is not None)
        self.devices = [Device(self, lookahead, rng, stall_rate) for _ in self.scheduler.groups]
        self.requests, self.replies, self.plans, self._results = [], [], [], None

    def submit(self, prompt, max_tokens, **fields):
        request = Request(id=len(self.requests), prompt=prompt, max_tokens=max_tokens, **fields)
        self.requests.append(request)
        self.replies.append(Reply())
        self.scheduler.submit(request)
        return self.replies[-1]

    def turn(self):
        earlier, self._results = self._results, None
        if plan := self.scheduler.plan():
            self.plans.append(plan)
            self._results = [d.run(part, plan.shape) for d, part in zip(self.devices, plan.groups)]
            self._results = self._results if plan.has_step else None
        if earlier:
            self.scheduler.retire(earlier)
        copying = any(copies for device in self.devices for copies in (*device.copies, device.jobs))
        for rank, device in enumerate(self.devices if self.host_tables else []):
            self.scheduler.note_copied(Copied(rank, device.progress(), device.end_jobs()))
        assert plan or earlier or copying or not self.scheduler.queue.sequences, "stuck"
        for output in self.scheduler.take_outputs():
            self.replies[output.id].add(output)
        for group in self.scheduler.groups:
            group.pool.audit([sequence.lease for sequence in group.rows.holders.values()])
            rows = sorted([*group.rows.free, *group.rows.holders])
            assert rows == list(range(1, self.capacity.rows + 1))

    def run(self, until=lambda: False):
        """Returns the turns taken."""
        for turns in range(20_000):
            if self.scheduler.idle or until():
                return turns
            self.turn()
        raise AssertionError("no end")
