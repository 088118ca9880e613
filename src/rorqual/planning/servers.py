"""The servers that a fleet could be built from."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from rorqual.config.cache import CacheFormat
from rorqual.config.deployment import Deployment
from rorqual.config.gpus import Gpu
from rorqual.config.layout import Layout
from rorqual.config.options import Config
from rorqual.errors import ConfigError
from rorqual.ops.runtime.platform import Platform
from rorqual.planning.floors import floors_for
from rorqual.planning.step_times import StepTimes
from rorqual.protocol.plan import Capacity
from rorqual.runner.startup import memory
from rorqual.runner.startup.layout_advice import GPUS_IN_A_NODE, heaviest_share
from rorqual.runner.startup.workspace import Workspace

_GATHERING_SIZES = (1, 2, 4, 8, 16, 32)
_ALL_TO_ALL_SIZES = (8, 16, 32, 64, 128)


class Server(NamedTuple):
    deployment: Deployment
    capacity: Capacity
    token_bytes: int  # of the KV cache, on a rank
    times: StepTimes

    @property
    def flags(self) -> str:
        config, layout = self.deployment.config, self.deployment.layout
        flags = [f"--tp {layout.ranks}"]
        if layout.attention_groups > 1:
            flags.append(f"--dp {layout.attention_groups} --enable-dp-attention")
        if layout.all_to_all:
            flags.append("--moe-a2a-backend deepep" + " --enable-eplb" * config.enable_eplb)
        if layout.nodes > 1:
            flags.append(f"--nnodes {layout.nodes}")
        return " ".join(flags)


def servers_that_fit(deployment: Deployment, gpu: Gpu) -> list[Server]:
    """With --tp, the layout that the flags give. Otherwise, each usual one that they allow."""
    if deployment.layout.replicas > 1:
        raise ConfigError("the plan counts the replicas: drop --dp, or add --enable-dp-attention")
    if deployment.layout.ranks > 1:
        return [_server(deployment, gpu)]
    servers = []
    for options in _usual_layouts(deployment.config):
        with contextlib.suppress(ConfigError):  # it does not divide the model, or does not fit
            servers.append(_server(deployment, gpu, **options))
    if not servers:
        raise ConfigError("the model fits none of the usual layouts: give one with --tp")
    return servers


def _usual_layouts(config: Config) -> Iterator[dict[str, Any]]:
    def layout(ranks: int, groups: int, **experts: Any) -> dict[str, Any]:
        attention = {"dp_size": groups, "enable_dp_attention": groups > 1}
        return {"tp_size": ranks, **attention, **experts}

    spread = {"moe_a2a_backend": "deepep", "enable_eplb": True}  # the plan takes load to be even
    least_groups = 2 if config.enable_dp_attention else 1
    for ranks in () if config.all_to_all else _GATHERING_SIZES:
        yield from (layout(ranks, n) for n in sorted({1, ranks}) if n >= least_groups)
    for ranks in _ALL_TO_ALL_SIZES:
        yield from (layout(ranks, ranks // heads, **spread) for heads in (4, 1))


def _server(deployment: Deployment, gpu: Gpu, **options: Any) -> Server:
    config = replace(deployment.config, **options)
    nodes = max(config.nnodes, -(-config.tp_size // GPUS_IN_A_NODE))
    config = replace(config, nnodes=nodes)
    layout = Layout.choose(config, deployment.model)
    deployment = replace(deployment, config=config, layout=layout)
    platform = Platform.named(gpu.platform)
    model = heaviest_share(deployment, platform)
    workspace = Workspace.estimated(deployment, model, platform).total
    capacity = memory.fit(deployment, model, gpu.memory_bytes, workspace)
    times = StepTimes(floors_for(deployment.model, layout, CacheFormat(fp8=config.fp8_cache)), gpu)
    return Server(deployment, capacity, model.cache_spec.token_bytes, times)
