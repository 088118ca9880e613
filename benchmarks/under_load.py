"""What the scheduler promises under load, on a real device and at v3-shard's widths.

    python -m benchmarks.under_load [drafts] [tight_pool] [long_prompt]

It prints a JSON line for each, and exits with 1 if any misses its limit. The weights are random.
Drafts share the target's noise, so the temperature decides how many are accepted. It needs 17 GB.
To try it on a CPU, give a small `--model`, and a `--scale` that shrinks the traffic.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import torch

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.config.tree_shape import TreeShape
from rorqual.parallel.comm import Comm
from rorqual.protocol.plan import Plan, Stats
from rorqual.protocol.request import Request, Sampling
from rorqual.runner.startup.start import pick_device, start_runner
from rorqual.scheduler.scheduler import Scheduler
from rorqual.worker.loop import Loop, quieten_garbage_collector

SHARD = Path(__file__).parents[1] / "tests/fixtures/shapes/v3-shard"
# Fewer layers make drafts dearer, and leave no limit in time to keep a step within its graphs.
FEW_LAYERS = {"num_hidden_layers": 6, "first_k_dense_replace": 1}
# A long prompt's time goes on attention, so this keeps every layer. A token picks as many experts.
FEW_EXPERTS = {"n_routed_experts": 32}

Figures = dict[str, Any]


class Device:
    def __init__(self, model: Path, changes: dict[str, int], **options: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            fields = json.loads((model / "config.json").read_text())
            smaller = {name: min(value, fields[name]) for name, value in changes.items()}
            Path(folder, "config.json").write_text(json.dumps(fields | smaller))
            config = Config(
                model_path=folder, load_format="dummy", skip_tokenizer_init=True, **options
            )
            self.deployment = Deployment.resolve(config)
            self.runner = start_runner(self.deployment, Comm(), pick_device(config, 0))
        quieten_garbage_collector()


@dataclass
class Reply:
    wanted: int
    then: Callable[[], object] | None
    tokens: int = 0
    times: list[float] = field(default_factory=list)


class Traffic:
    """A new scheduler on the device."""

    def __init__(self, device: Device, tree: TreeShape | None = None, tokens: int = 0) -> None:
        """`tree` turns adaptive speculation off, and `tokens` shrinks the pool."""
        deployment, capacity = device.deployment, device.runner.capacity
        if tree:
            fixed = replace(deployment.config, disable_adaptive_speculation=True)
            deployment = replace(deployment, config=fixed, tree=tree)
        if tokens:
            longest = min(capacity.max_length, tokens // 2)
            pages = tokens // capacity.page_size
            capacity = msgspec.structs.replace(capacity, pages=pages, max_length=longest)
        self._longest, self._vocab = capacity.max_length, deployment.model.vocab_size
        self._scheduler = Scheduler(deployment, capacity)
        self._loop = Loop(self._scheduler, device.runner, announce=self._count_prefill)
        self._random = random.Random(0)
        self.replies: list[Reply] = []
        self.ended = self.prefilled = 0

    def send(
        self,
        prompt: int,
        reply: int,
        temperature: float,
        then: Callable[[], object] | None = None,
        stated: bool = True,
    ) -> Reply:
        """Unless the reply's length is `stated`, the scheduler learns it only when it ends."""
        ids, number = self._random.choices(range(self._vocab), k=prompt), len(self.replies)
        sampling = Sampling(temperature=temperature, seed=number)
        most = reply if stated else self._longest - prompt
        self._scheduler.submit(
            Request(id=number, prompt=array("i", ids), max_tokens=most, sampling=sampling)
        )
        self.replies.append(Reply(reply, then))
        return self.replies[-1]

    def run(self, until: Callable[[], object]) -> Stats:
        while not until():
            for output in self._loop.turn():
                if output.finish and output.finish.reason == "error":
                    raise RuntimeError(f"a reply failed: {output.finish}")
                if output.tokens:
                    self._hear(output.id, len(output.tokens))
        return self._scheduler.stats()[0]

    def has_ended(self, replies: int) -> bool:
        return self.ended >= replies

    def close(self) -> None:
        for number in range(len(self.replies)):
            self._scheduler.abort(number)
        self.run(until=lambda: self._scheduler.idle)

    def _hear(self, number: int, tokens: int) -> None:
        reply = self.replies[number]
        reply.tokens += tokens
        reply.times.append(time.perf_counter())
        if reply.tokens >= reply.wanted:
            self._scheduler.abort(number)
            self.ended += 1
            if reply.then:
                reply.then()

    def _count_prefill(self, plan: Plan) -> None:
        self.prefilled += plan.groups[0].prefill_tokens


def closed_loop(device: Device, tree: TreeShape | None, scale: float) -> Figures:
    """A client for each row, with 500 tokens in and 300 out. They end at an even pace."""
    traffic, rows = Traffic(device, tree), device.runner.capacity.rows
    prompt, reply = scaled(500, scale), scaled(300, scale)

    def client(length: int = reply) -> None:
        traffic.send(prompt, length, temperature=1.5, then=client)

    for index in range(rows):
        client(reply // 4 + index * reply // rows + 1)
    before = traffic.run(until=partial(traffic.has_ended, rows // 8))
    after = traffic.run(until=partial(traffic.has_ended, rows // 8 + rows))
    traffic.close()

    def ratio(above: str, below: str) -> float:
        names = (f"{above}_total", f"{below}_total")
        gains: list[float] = [getattr(after, name) - getattr(before, name) for name in names]
        return round(gains[0] / gains[1], 3)

    return {
        "tokens_s": round(ratio("generated_tokens", "step_seconds")),
        "graphed": ratio("graphed_steps", "steps"),
        "accept_length": ratio("verified_tokens", "verify_steps"),
        "rows": after.running,
        "last_depth": after.draft_steps,
    }


def drafts(device: Device, scale: float) -> Figures:
    """With 512 rows and arrivals, over 90% of steps are graphed, and adaptive speculation is within
    5% of the best fixed depth."""
    trees = device.deployment.tree_shapes
    fixed = {f"depth {tree.steps}": closed_loop(device, tree, scale) for tree in trees}
    adaptive = closed_loop(device, None, scale)
    share = adaptive["tokens_s"] / max(figures["tokens_s"] for figures in fixed.values())
    met = adaptive["graphed"] > 0.9 and share > 0.95
    return {"met": met, "of_the_best": round(share, 3), "adaptive": adaptive, **fixed}


def tight_pool(device: Device, scale: float) -> Figures:
    """1,000 long replies, of which about a fifth fit at once, prefill at most 1.2 times their
    prompts."""
    count, prompt, lengths = scaled(1000, scale), 125, random.Random(1)
    traffic = Traffic(device, device.deployment.tree, tokens=scaled(200_000, scale))
    for _ in range(count):
        traffic.send(
            prompt, scaled(lengths.randrange(250, 1750), scale), temperature=50, stated=False
        )
    used, stats = [], Stats()
    for ended in range(count):
        stats = traffic.run(until=partial(traffic.has_ended, ended + 1))
        used += [stats.used_tokens / scaled(200_000, scale)] * bool(stats.waiting)
    traffic.close()
    times = traffic.prefilled / (count * prompt)
    return {
        "met": times <= 1.2,
        "prefilled_over_prompts": round(times, 3),
        "preemptions": stats.preemptions_total,
        "pool_used_while_some_wait": round(sum(used) / max(len(used), 1), 2),
    }


def long_prompt(device: Device, scale: float) -> Figures:
    """While 131,072 tokens are prefilled, none of 16 streams waits over 250 ms for a token."""
    traffic = Traffic(device)
    streams = [traffic.send(scaled(500, scale), 1000, temperature=1.5) for _ in range(16)]
    traffic.run(until=lambda: all(stream.tokens > 20 for stream in streams))
    long = traffic.send(scaled(131_072, scale), 1, temperature=0)
    began, earlier = time.perf_counter(), traffic.prefilled
    for stream in streams:
        stream.times = [began]
    steps = []
    while not long.tokens:
        # A gap beyond its step's time is the host's doing; a long step is the cost model's.
        before, heard = traffic.run(until=lambda: True), len(streams[0].times)
        after = traffic.run(until=lambda heard=heard: len(streams[0].times) > heard)
        steps.append(
            {
                "gap_ms": round(1e3 * (streams[0].times[-1] - streams[0].times[-2])),
                "device_ms": round(1e3 * (after.step_seconds_total - before.step_seconds_total)),
                "graphed": after.graphed_steps_total > before.graphed_steps_total,
                "planned_tokens": traffic.prefilled - earlier,
            }
        )
    assert traffic.ended == 1, "a stream ended before the prompt did"
    traffic.close()
    longest = max(b - a for stream in streams for a, b in pairwise(stream.times))
    return {
        "met": longest <= 0.25,
        "longest_gap_ms": round(1e3 * longest, 1),
        "first_token_s": round(long.times[0] - began, 2),
        "steps": steps,
    }


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", type=Path, default=SHARD)
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("claims", nargs="*", default=["drafts", "tight_pool", "long_prompt"])
    options, all_met = parser.parse_args(), True
    for changes, rows, tokens, claims in (
        (FEW_LAYERS, scaled(512, options.scale), 500_000, [drafts, tight_pool]),
        (FEW_EXPERTS, 17, 150_000, [long_prompt]),
    ):
        if not (claims := [claim for claim in claims if claim.__name__ in options.claims]):
            continue
        room = scaled(tokens, options.scale) + 20_000
        device = Device(options.model, changes, max_running_requests=rows, max_total_tokens=room)
        for claim in claims:
            began, figures = time.perf_counter(), claim(device, options.scale)
            took = round(time.perf_counter() - began)
            print(json.dumps({"claim": claim.__name__, **figures, "took_s": took}), flush=True)
            all_met &= figures["met"]
        del device
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
