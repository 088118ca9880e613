"""Prometheus series, under SGLang's names so that its dashboards keep working."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rorqual.config.options import Config
from rorqual.engine.choice import Choice
from rorqual.engine.histogram import Histogram
from rorqual.protocol.plan import Stats
from rorqual.supervisor.backend import Status

_SECONDS = [round(m * 10.0**e, 3) for e in range(-3, 4) for m in (1, 2, 4, 7)]
_TOKENS = [1 << e for e in range(4, 21)]
_THROUGHPUT_SECONDS = 5
_RECENT_SECONDS = 60

# The Stats that are exported for each attention group or replica, with the label dp_rank.
_GROUP_GAUGES = {
    "running": "Sequences running",
    "waiting": "Sequences waiting",
    "used_tokens": "KV tokens held by running sequences",
    "cached_tokens": "KV tokens that only the prefix cache holds",
    "host_tokens": "KV tokens in the host's memory",
    "expert_imbalance": "The busiest rank's tokens for experts over the mean, as last measured",
    "draft_steps": "The draft depth of the latest decode",
}
_GROUP_COUNTERS = {
    "steps_total": "Steps",
    "graphed_steps_total": "Steps that ran in CUDA graphs",
    "expert_copies_total": "Experts copied to another rank, to balance the load",
    "step_seconds_total": "The time that steps took on the device",
    "host_hit_tokens_total": "Prompt tokens that were loaded from the host's memory",
    "storage_hit_tokens_total": "Prompt tokens that were read from storage",
    "received_tokens_total": "Prompt tokens that were read from prefill servers",
}


def total(groups: list[Stats]) -> Stats:
    return Stats(**{f: sum(getattr(group, f) for group in groups) for f in Stats.__struct_fields__})


def accept_length(stats: Stats) -> float:
    return stats.verified_tokens_total / max(stats.verify_steps_total, 1)


class Metrics(Collector):
    """Only the event loop's thread may use it."""

    def __init__(self, config: Config, model_name: str, status: Callable[[], Status]) -> None:
        self._model_name = model_name
        self._status = status
        self._steps: deque[tuple[float, int]] = deque()  # when, and how many tokens
        self._hit_rate, self._accept_length = _RecentRatio(), _RecentRatio()
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, text: str) -> Counter:
            return Counter(name, text, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, text: str, bounds: Sequence[float] = ()) -> Histogram:
            registry.register(series := Histogram(name, text, model_name, bounds or _SECONDS))
            return series

        self.refused = counter("rorqual:refused_requests", "Calls refused by a full queue")
        self._failed = counter("rorqual:failed_requests", "Sequences that the engine failed")
        self._aborted = counter("sglang:num_aborted_requests", "Sequences that were aborted")
        self._requests = counter("sglang:num_requests", "Sequences that have ended")
        self._prompt = counter("sglang:prompt_tokens", "Prompt tokens of started sequences")
        self._cached = counter("sglang:cached_tokens", "Those of them found in the prefix cache")
        self._generated = counter("sglang:generation_tokens", "Tokens generated")
        self.queued = histogram("sglang:queue_time_seconds", "Until a sequence first runs")
        self._first = histogram(
            "sglang:time_to_first_token_seconds",
            "Until the first token",
            config.bucket_time_to_first_token,
        )
        self._between = histogram(
            "sglang:inter_token_latency_seconds",
            "Between later tokens",
            config.bucket_inter_token_latency,
        )
        self._whole = histogram(
            "sglang:e2e_request_latency_seconds",
            "Until the last token",
            config.bucket_e2e_request_latency,
        )
        self._prompts = histogram("sglang:prompt_tokens_histogram", "Prompts' lengths", _TOKENS)
        self._outputs = histogram("sglang:generation_tokens_histogram", "Replies' lengths", _TOKENS)
        self._responses = Counter(
            "sglang:http_responses",
            "HTTP requests that have ended, other than probes",
            ["model_name", "endpoint", "method", "status_code"],
            registry=registry,
        )

    def heard(self, choice: Choice, tokens: int, now: float) -> None:
        waited, choice.heard_at = now - choice.heard_at, now
        if choice.tokens == tokens:
            self._first.observe(waited)
            self._count_prompt(choice)
            self._between.observe(0, tokens - 1)  # they came with the first
        else:
            self._between.observe(waited / tokens, tokens)

    def stepped(self, tokens: int, now: float) -> None:
        self._generated.inc(tokens)
        self._steps.append((now, tokens))
        while self._steps[0][0] < now - _THROUGHPUT_SECONDS:
            self._steps.popleft()

    def ended(self, choice: Choice) -> None:
        self._requests.inc()
        if not choice.tokens:
            self._count_prompt(choice)
        if choice.finish_reason in ("error", "abort"):
            (self._failed if choice.finish_reason == "error" else self._aborted).inc()
        self._outputs.observe(choice.tokens)
        self._whole.observe(time.monotonic() - choice.submitted_at)

    def responded(self, route: str, method: str, status: int) -> None:
        self._responses.labels(self._model_name, route, method, status).inc()

    @property
    def last_throughput(self) -> float:
        """Tokens a second over the latest busy stretch."""
        if len(self._steps) < 2:
            return 0.0
        (start, before), (end, _) = self._steps[0], self._steps[-1]
        return (sum(tokens for _, tokens in self._steps) - before) / max(end - start, 1e-6)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield from self._of_the_server(status)
        for kind, fields in (
            (GaugeMetricFamily, _GROUP_GAUGES),
            (CounterMetricFamily, _GROUP_COUNTERS),
        ):
            for name, text in fields.items():
                family = kind(f"rorqual:{name}", text, labels=["model_name", "dp_rank"])
                for rank, stats in enumerate(status.groups):
                    family.add_metric([self._model_name, str(rank)], getattr(stats, name))
                yield family

    def _count_prompt(self, choice: Choice) -> None:
        self._prompt.inc(len(choice.request.prompt))
        self._prompts.observe(len(choice.request.prompt))
        self._cached.inc(choice.cached_tokens)

    def _of_the_server(self, status: Status) -> Iterator[Metric]:
        stats = total(status.groups)
        room = status.capacity.tokens * len(status.groups) if status.capacity else 0
        throughput = self.last_throughput * bool(stats.running)
        accepted = self._accept_length(stats.verified_tokens_total, stats.verify_steps_total)
        hits = self._hit_rate(stats.cache_hit_tokens_total, stats.prompt_tokens_total)
        gauges = [
            ("sglang:num_running_reqs", "Sequences running", stats.running),
            ("sglang:num_queue_reqs", "Sequences waiting", stats.waiting),
            ("sglang:num_used_tokens", "KV tokens held by running sequences", stats.used_tokens),
            ("sglang:max_total_num_tokens", "KV tokens in the pool", room),
            ("sglang:token_usage", "The share of them in use", stats.used_tokens / max(room, 1)),
            ("sglang:gen_throughput", "Tokens a second", throughput),
            ("sglang:spec_accept_length", "Tokens per decode step, of late", accepted),
            ("sglang:cache_hit_rate", "The share of prompt tokens that were cached, of late", hits),
            ("rorqual:ready", "1 while the workers are serving", status.state == "ready"),
            ("rorqual:ready_replicas", "Replicas that are serving", status.replicas.count("ready")),
            ("rorqual:failed_replicas", "Replicas given up on", status.replicas.count("failed")),
        ]
        counters = [
            ("rorqual:verify_steps", "Decode steps, over all sequences", stats.verify_steps_total),
            ("rorqual:verified_tokens", "Tokens that they emitted", stats.verified_tokens_total),
            ("rorqual:preemptions", "Sequences put back in the queue", stats.preemptions_total),
            ("rorqual:restarts", "Restarts of the workers", status.restarts),
        ]
        for kind, series in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, text, value in series:
                family = kind(name, text, labels=["model_name"])
                family.add_metric([self._model_name], value)
                yield family


class _RecentRatio:
    """The ratio of two totals' growth since a scrape a minute ago. It holds while they stand."""

    def __init__(self) -> None:
        self._readings = deque([(float("-inf"), 0, 0)])
        self._ratio = 0.0

    def __call__(self, part: int, whole: int) -> float:
        now, readings = time.monotonic(), self._readings
        while len(readings) > 1 and readings[1][0] <= now - _RECENT_SECONDS:
            readings.popleft()
        _, old_part, old_whole = readings[0]
        if now >= readings[-1][0] + 1:
            readings.append((now, part, whole))
        if whole > old_whole:
            self._ratio = (part - old_part) / (whole - old_whole)
        return self._ratio
