"""Connecting the ranks, and forming their groups."""

import contextlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from rorqual.config.layout import Layout, Shard
from rorqual.config.options import Config
from rorqual.errors import ConfigError
from rorqual.parallel.comm import Comm, Communicator
from rorqual.parallel.environment import collective_variables
from rorqual.parallel.ordered import OrderedCommunicator
from rorqual.parallel.symmetric import SymmetricAllReduce
from rorqual.parallel.torch_communicator import TorchCommunicator

# The supervisor can tell a slow rank from a stuck one, and torch's own time-outs cannot.
PATIENCE = timedelta(days=7)


def connect(
    config: Config,
    layout: Layout,
    index: int,
    device: torch.device,
    store: dist.Store,
    interface: str | None = None,
    *,
    plain: bool = False,
) -> Comm:
    """Every rank calls this at once. A lone rank has a real group only if NCCL is asked for.

    `plain` keeps to NCCL's simplest ways, for a host on which connecting has failed.
    """
    if layout.ranks == 1 and config.dist_backend != "nccl":
        return Comm()
    nccl = _uses_nccl(config, device)
    os.environ.update(collective_variables(config, index, interface, os.environ, plain=plain))
    if not nccl and sys.platform == "linux":
        # Gloo's I/O thread spins on a lock if it has preempted the holder. Batch threads never do.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        store=dist.PrefixStore("groups", store),
        rank=index,
        world_size=layout.ranks,
        timeout=PATIENCE,
        device_id=device if nccl else None,
    )
    per_node = layout.ranks // layout.nodes
    ordered = config.enable_deterministic_inference
    direct = nccl and not (plain or ordered or config.disable_custom_all_reduce)
    kind = OrderedCommunicator if ordered else TorchCommunicator

    def prepared(members: range, group: dist.ProcessGroup) -> TorchCommunicator:
        part = Shard(members.index(index), len(members))
        ours = kind(part, group, device if nccl else torch.device("cpu"))
        ours.warm_up()
        on_one_node = members[0] // per_node == members[-1] // per_node
        if direct and on_one_node and part.count > 1:
            ours.symmetric = SymmetricAllReduce.if_sound(ours, group, device)
        return ours

    def among(partition: list[range]) -> Communicator:
        if len(partition) == 1:
            return world
        if len(partition) == layout.ranks:
            return Communicator(Shard())
        # Every rank has to create every group, and in the same order.
        groups = {ranks: dist.new_group(list(ranks), timeout=PATIENCE) for ranks in partition}
        return next(prepared(ranks, group) for ranks, group in groups.items() if index in ranks)

    everyone, size = range(layout.ranks), layout.ranks // layout.attention_groups
    world = prepared(everyone, dist.distributed_c10d._get_default_group())
    heads = among([everyone[first : first + size] for first in everyone[::size]])
    across = among([everyone[first::size] for first in range(size)])
    if isinstance(heads, TorchCommunicator) and heads.symmetric:
        from rorqual.parallel.fused import FusedNorm  # a CPU needs no Triton

        heads.fused_norm = FusedNorm.if_sound(heads, heads.group, device)
    return Comm(layout.rank(index), world, heads, across)


def _uses_nccl(config: Config, device: torch.device) -> bool:
    if config.dist_backend == "nccl" and device.type != "cuda":
        raise ConfigError("--dist-backend nccl needs GPUs, and this rank runs on the CPU")
    nccl = device.type == "cuda" and config.dist_backend != "gloo"
    if nccl and not dist.is_nccl_available():
        raise ConfigError("this build of torch has no NCCL; --dist-backend gloo runs without it")
    return nccl
