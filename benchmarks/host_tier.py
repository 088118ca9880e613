"""What the host tier gains and costs: one engine with it, and then one without.

    python benchmarks/host_tier.py [MODEL [SCALE]]

It loads random weights. The sessions are those of `rorqual bench serving --workload agents`, and
the KV pool holds a quarter of them. SCALE shrinks every length, to try this on a CPU.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import rorqual
from rorqual.bench.serving.workloads import WORKLOADS, Conversation, Span, Tokens, Turn
from rorqual.config.attention import attention_shape
from rorqual.config.cache import CacheFormat
from rorqual.config.model import ModelConfig

SHARD = Path(__file__).parents[1] / "tests/fixtures/shapes/v3-shard"
PREFIX = 32768  # tokens
OVERSUBSCRIPTION = 4  # the sessions' tokens over the pool's
SESSIONS = 32  # each is timed for one turn, after its history has been served
FITTING_SESSIONS, FITTING_TURNS, FITTING_RUNS = 3, 3, 3


class Served(NamedTuple):
    rate: float  # output tokens a second
    cached: float  # share of the prompts' tokens


class Session:
    def __init__(self, conversation: Conversation, tokens: Tokens) -> None:
        self._tokens = tokens
        self.context = tokens.draw([*conversation.system, *conversation.history])
        self.turns = conversation.turns

    async def take(self, engine: rorqual.Engine, turns: Sequence[Turn]) -> list[rorqual.Completion]:
        replies = []
        for turn in turns:
            self.context += self._tokens.draw(turn.new)
            params = rorqual.Params(max_tokens=turn.output, temperature=0, ignore_eos=True)
            replies.append(await engine.async_generate(self.context, params))
            self.context += replies[-1].token_ids
        return replies


def serve(engine: rorqual.Engine, sessions: list[Session], turns: int) -> Served:
    async def all_at_once() -> list[list[rorqual.Completion]]:
        return await asyncio.gather(*(each.take(engine, each.turns[:turns]) for each in sessions))

    began = time.perf_counter()
    replies = [reply for some in asyncio.run(all_at_once()) for reply in some]
    return Served(
        sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - began),
        sum(reply.cached_tokens for reply in replies) / sum(r.prompt_tokens for r in replies),
    )


def tokens_held(conversations: list[Conversation]) -> int:
    """After one turn. They share the system prompt."""
    spans = [*conversations[0].system]
    spans += [span for each in conversations for span in each.history]
    turns = [each.turns[0] for each in conversations]
    spans += [span for turn in turns for span in turn.new]
    return sum(span.length for span in spans) + sum(turn.output for turn in turns)


def copy_rate() -> float:
    """Bytes a second, from pinned memory to the GPU."""
    host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    device, times = host.cuda(), []
    for _ in range(3):
        began = time.perf_counter()
        device.copy_(host)
        times.append(time.perf_counter() - began)
    return host.nbytes / min(times)


def time_first_tokens(engine: rorqual.Engine, tokens: Tokens, length: int, pool: int) -> float:
    """Returns the seconds that a load adds. Enough prefixes take turns to evict each other."""

    def first_token(prefix: list[int], cached: int) -> float:
        time.sleep(0.1)  # the earlier request's pages reach the host
        began = time.perf_counter()
        reply = engine.generate([*prefix, 2], rorqual.Params(max_tokens=1))
        seconds = time.perf_counter() - began
        assert reply.cached_tokens == cached, f"{reply.cached_tokens} tokens were cached"
        return seconds

    prefixes = [tokens.draw([Span((9, i), length)]) for i in range(-(-pool // length) + 1)]
    computed = median(first_token(prefix, 0) for prefix in prefixes)
    loaded = median(first_token(prefix, length) for prefix in prefixes * 2)
    resident = median(first_token(prefixes[-1], length) for _ in range(5))
    print(
        f"First token after {length:,}: computed {1e3 * computed:.1f} ms, on the device "
        f"{1e3 * resident:.1f} ms, from the host {1e3 * loaded:.1f} ms: "
        f"{computed / loaded:.1f} times sooner"
    )
    return loaded - resident


def time_crowded(engine: rorqual.Engine, conversations: list[Conversation], vocab: int) -> float:
    sessions = [Session(each, Tokens(vocab, 0)) for each in conversations]
    engine.generate_batch([each.context for each in sessions], rorqual.Params(max_tokens=0))
    served = serve(engine, sessions, turns=1)
    print(f"  {len(sessions)} sessions: {served.rate:.1f} tokens/s, {served.cached:.0%} cached")
    return served.rate


def time_fitting(engine: rorqual.Engine, conversations: list[Conversation], vocab: int) -> float:
    """Each run begins cold, so the tier saves every page and is asked for none."""
    rates = []
    for seed in range(1, 1 + FITTING_RUNS):
        sessions = [Session(each, Tokens(vocab, seed)) for each in conversations[:FITTING_SESSIONS]]
        rates.append(serve(engine, sessions, FITTING_TURNS).rate)
    print(f"  {FITTING_SESSIONS} sessions:", *(f"{rate:.1f}" for rate in rates), "tokens/s")
    return median(rates)


def main(model: str = str(SHARD), scale: str = "1") -> None:
    config = ModelConfig.load(Path(model))
    agents = replace(WORKLOADS["agents"], scale=float(scale))
    conversations = agents.conversations(SESSIONS, run=1)
    pool, length = tokens_held(conversations) // OVERSUBSCRIPTION, int(PREFIX * float(scale))
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "speculative_algorithm": "NONE",
        "max_running_requests": agents.concurrency,
        "max_total_tokens": pool,
        "cuda_graph_max_bs_prefill": 512,  # after such contexts, longer chunks need no graph
        "standby_workers": "off",
    }
    tier = {"enable_hierarchical_cache": True, "hicache_ratio": OVERSUBSCRIPTION + 0.25}
    loads = (time_crowded, time_fitting)

    with rorqual.Engine(model, **options, **tier) as engine:
        seconds = time_first_tokens(engine, Tokens(config.vocab_size, 0), length, pool)
        if torch.cuda.is_available():
            size = length * attention_shape(config, 1).cache_spec(CacheFormat()).token_bytes
            rate, best = size / seconds, copy_rate()
            print(f"{rate / 1e9:.1f} GB/s, of {best / 1e9:.1f} for a plain copy: {rate / best:.0%}")
        print(f"With the tier, and a pool of {pool:,} tokens")
        tiered = [timed(engine, conversations, config.vocab_size) for timed in loads]
    with rorqual.Engine(model, **options) as engine:
        print("Without it")
        plain = [timed(engine, conversations, config.vocab_size) for timed in loads]
    print(f"At {OVERSUBSCRIPTION} times the pool: {tiered[0] / plain[0]:.2f} times the throughput")
    print(f"When everything fits, it costs {1 - tiered[1] / plain[1]:.1%}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main(*sys.argv[1:])
