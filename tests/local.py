"""The scheduler and the runner in the test's own process."""

import os
from dataclasses import dataclass, field
from itertools import count

from torch.distributed import HashStore

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.parallel.comm import Comm
from rorqual.protocol.buckets import Buckets
from rorqual.protocol.offer import Offer
from rorqual.protocol.request import Finish, Request, Sampling
from rorqual.runner.startup.start import pick_device, start_runner
from rorqual.scheduler.scheduler import Scheduler
from rorqual.worker.loop import Loop
from rorqual.worker.stores import attach_tiers
from tests.data import POCKET


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    verify_steps: int = 0
    cached_tokens: int | None = None
    queue_seconds: float | None = field(default=None, compare=False)
    preemptions: int = 0
    finish: Finish | None = None
    offer: Offer | None = None

    def add(self, output):
        assert self.finish is None, "an output came after the last"
        self.tokens += output.tokens
        self.logprobs += output.logprobs or []
        self.prompt_logprobs += output.prompt_logprobs or []
        self.verify_steps += output.verify_steps
        if output.cached_tokens is not None:
            self.cached_tokens, self.queue_seconds = output.cached_tokens, output.queue_seconds
        self.preemptions, self.finish, self.offer = output.preemptions, output.finish, output.offer


def fixed_tree(shape):
    """The options for a shape such as "3/1/4", or for no speculation."""
    if shape is None:
        return {"speculative_algorithm": "NONE"}
    steps, topk, nodes = map(int, shape.split("/"))
    return {
        "speculative_num_steps": steps,
        "speculative_eagle_topk": topk,
        "speculative_num_draft_tokens": nodes,
        "disable_adaptive_speculation": True,
    }


def pad_as_graphs_do(engine):
    runner = engine.runner
    runner.buckets = Buckets(engine.deployment, runner.capacity)
    return engine


class LocalEngine:
    def __init__(self, model_path=POCKET, *, ops=None, **options):
        config = Config.of(model_path=str(model_path), **{"device": "cpu", **options})
        self.deployment = Deployment.resolve(config)
        self.runner = start_runner(self.deployment, Comm(), pick_device(config, 0), ops=ops)
        files = [os.memfd_create("host-cache") for _ in range(2 * config.has_host_tier)]
        tiers = attach_tiers(self.deployment, self.runner, files, HashStore())
        for file in files:
            os.close(file)
        self.scheduler = Scheduler(self.deployment, self.runner.capacity, tiers=tiers)
        self.loop = Loop(self.scheduler, self.runner)
        self.replies = {}
        self._ids = count()

    def submit(self, prompt, max_tokens, **options):
        """Takes the fields of Request and of Sampling alike. Returns the request's id."""
        sampling = {k: options.pop(k) for k in Sampling.__struct_fields__ if k in options}
        options.setdefault("stop_token_ids", frozenset(self.deployment.model.eos_token_ids))
        request_id = next(self._ids)
        options |= {"prompt": prompt, "max_tokens": max_tokens, "sampling": Sampling(**sampling)}
        self.scheduler.submit(Request(id=request_id, **options))
        self.replies[request_id] = Reply()
        return request_id

    def poison_cache(self):
        """Makes every entry NaN; all ones are NaN in each type that an entry packs."""
        for tensor in self.runner.state.cache.planes.values():
            tensor.fill_(float("nan") if tensor.is_floating_point() else 0xFF)

    def turn(self):
        for output in self.loop.turn():
            self.replies[output.id].add(output)

    def finish(self, ids):
        while not self.scheduler.idle:
            self.turn()
        for group in self.scheduler.groups:
            group.pool.audit([])
        return [self.replies.pop(request_id) for request_id in ids]

    def generate(self, prompt, max_tokens, **options):
        return self.finish([self.submit(prompt, max_tokens, **options)])[0]
