"""How many prefill and decode servers some traffic needs, and what their links then carry."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from rorqual.config.deployment import Deployment
from rorqual.config.gpus import GPUS
from rorqual.config.tree_shape import TreeShape
from rorqual.errors import ConfigError
from rorqual.planning.demand import Demand
from rorqual.planning.servers import Server, servers_that_fit
from rorqual.planning.step_times import StepTime
from rorqual.planning.traffic import NETWORK_BYTES_S
from rorqual.runner.startup.layout_advice import GPUS_IN_A_NODE

# The least and the greatest error in tokens a second, by benchmarks/fleet_error.py.
ERRORS = {"32 to 144 GPUs": (-0.34, 0.07), "8 or 16 GPUs": (0.14, 0.61)}

_LEAST_UTILISATION = 0.1  # prefill servers that queue too long even at this load are no answer


class Pool(msgspec.Struct, kw_only=True):
    """The servers of one role, under the traffic. Rates are one GPU's, in bytes a second."""

    flags: str
    servers: int
    gpus: int
    nodes: int
    latency_ms: float  # to the first token, or for each of the others
    most_tokens_per_gpu: float  # a second, within the limit; cached ones are not counted
    utilisation: float  # of that
    sent_within_node: float  # collectives
    sent_between_nodes: float
    kv_handed_over: float = 0  # out of a prefill GPU, into a decode GPU
    tree: str | None = None


class Fleet(msgspec.Struct):
    gpu: str
    prefill: Pool
    decode: Pool


def plan_fleet(deployment: Deployment, gpu_name: str, demand: Demand) -> Fleet:
    """For each role, the layout that needs the fewest GPUs. Raises ConfigError if none will do."""
    length, tree = demand.input_tokens + demand.output_tokens, deployment.tree
    if demand.accept_length > tree.longest_run:
        raise ConfigError(f"--accept-length is over the {tree.longest_run} that a step can give")
    servers = servers_that_fit(deployment, GPUS[gpu_name])
    if length > (longest := max(server.capacity.max_length for server in servers)):
        raise ConfigError(f"a request has {length:,} tokens, and a server holds {longest:,}")
    servers = [server for server in servers if length <= server.capacity.max_length]

    shapes = dict.fromkeys([deployment.tree_shapes[0], tree])
    decoders = (_Decoders(server, demand, shape).pool() for server in servers for shape in shapes)
    decode = _smallest(decoders, demand.tpot_ms, "--tpot-ms")
    prefill = _smallest((_prefill_pool(s, demand) for s in servers), demand.ttft_ms, "--ttft-ms")
    prefill.kv_handed_over = decode.kv_handed_over * decode.gpus / prefill.gpus
    return Fleet(gpu_name, prefill, decode)


def _smallest(pools: Iterable[Pool], limit: float, flag: str) -> Pool:
    pools = list(pools)
    if quick := [pool for pool in pools if pool.latency_ms <= limit]:
        return min(quick, key=lambda pool: (pool.gpus, pool.latency_ms))
    best = min(pools, key=lambda pool: pool.latency_ms)
    raise ConfigError(
        f"no layout meets {flag} {limit:g}: the quickest, {best.flags}, "
        f"takes {best.latency_ms:.1f} ms"
    )


@dataclass(frozen=True)
class _Decoders:
    server: Server
    demand: Demand
    shape: TreeShape

    def pool(self) -> Pool:
        """If even one request in each group is too slow, the pool that runs so."""
        demand, capacity = self.demand, self.server.capacity
        rows = range(1, min(capacity.rows, int(capacity.tokens / demand.context)) + 1)
        most = _first(rows[1:], lambda n: self._token_ms(n) > demand.tpot_ms) - 1
        wanted = demand.requests_per_second * demand.output_tokens
        count = math.ceil(wanted / self._rate(most) / demand.utilisation)
        usual = _first(rows[:most], lambda n: count * self._rate(n) >= wanted)

        rates = wanted, self._rate(usual), self._rate(most)
        pool = _pool(self.server, count, self._step(usual), self._token_ms(usual), *rates)
        pool.tree = str(self.shape) if self.shape.steps else None
        # Each rank of an attention group needs its own pages, even where all hold the same.
        arriving = demand.requests_per_second / count / self._groups
        pool.kv_handed_over = arriving * demand.input_tokens * self.server.token_bytes
        return pool

    @property
    def _groups(self) -> int:
        return self.server.deployment.layout.attention_groups

    def _step(self, rows: int) -> StepTime:
        return self.server.times.decode(rows, self.demand.context, self.shape)

    def _token_ms(self, rows: int) -> float:
        emitted = self.demand.accept_length if self.shape.steps else 1
        return 1e3 * self._step(rows).seconds / emitted

    def _rate(self, rows: int) -> float:
        """One server's tokens a second."""
        return 1e3 * rows * self._groups / self._token_ms(rows)


def _prefill_pool(server: Server, demand: Demand) -> Pool:
    """Every step is taken to be full, and its tokens to be shared evenly among the groups."""
    groups, new = server.deployment.layout.attention_groups, demand.new_tokens
    share = max(server.capacity.step_tokens // groups, 1)
    length, rows = min(new, share), max(min(share // new, server.capacity.rows), 1)
    step = server.times.prefill(rows, length, demand.input_tokens - (new + length) // 2)
    rate, wanted = groups * rows * length / step.seconds, demand.requests_per_second * new
    service = new / length * step.seconds
    handover = demand.input_tokens * server.token_bytes / NETWORK_BYTES_S

    def first_token_ms(count: int) -> float:
        waiting = _mean_wait(count * groups * rows, wanted / rate / count) * service
        return 1e3 * (waiting + step.seconds / 2 + service + handover)

    least, most = (math.ceil(wanted / rate / u) for u in (demand.utilisation, _LEAST_UTILISATION))
    count = _first(range(least, most), lambda count: first_token_ms(count) <= demand.ttft_ms)
    return _pool(server, count, step, first_token_ms(count), wanted, rate, rate)


def _mean_wait(lanes: int, load: float) -> float:
    """In service times, for random arrivals and equal jobs: Sakasegawa's formula for M/D/c."""
    return math.pow(load, math.sqrt(2 * (lanes + 1)) - 1) / (2 * lanes * (1 - load))


def _first(counts: range, is_enough: Callable[[int], bool]) -> int:
    """The first that is enough, or else the one after the last."""
    return counts.start + bisect_left(counts, True, key=is_enough)


def _pool(
    server: Server, count: int, step: StepTime, latency_ms: float, wanted: float,
    rate: float, most: float,
) -> Pool:  # fmt: skip
    """Tokens a second: all `wanted`; a server's `rate` at this step, and its `most` at any."""
    layout = server.deployment.layout
    gpus, steps = count * layout.ranks, wanted / count / rate / step.seconds
    return Pool(
        flags=server.flags,
        servers=count,
        gpus=gpus,
        nodes=count * layout.nodes if layout.nodes > 1 else -(-gpus // GPUS_IN_A_NODE),
        latency_ms=latency_ms,
        most_tokens_per_gpu=most / layout.ranks,
        utilisation=wanted / count / most,
        sent_within_node=steps * step.bytes_within,
        sent_between_nodes=steps * step.bytes_out,
    )
