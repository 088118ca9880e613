"""The host tier's memory. It lies in files that the supervisor holds, so it outlives a worker."""

import logging
import mmap
import os
from collections.abc import Callable, Sequence
from operator import mul

import numpy as np
import psutil
from numpy.typing import NDArray

from rorqual.config.attention import attention_shape
from rorqual.config.deployment import Deployment
from rorqual.errors import ConfigError
from rorqual.kv_cache.host_index import DIGEST_BYTES, DigestTable
from rorqual.ops.runtime.pinning import pin_in_place
from rorqual.protocol.plan import Capacity
from rorqual.runner.host_cache import HostCache, page_bytes
from rorqual.runner.runner import Runner

_MOST_OF_FREE = 0.8  # of the host's memory
_FILLED_AT_ONCE = 4 << 30

log = logging.getLogger(__name__)


def attach_host_cache(
    deployment: Deployment,
    runner: Runner,
    files: Sequence[int],
    progress: Callable[[str], None] = lambda text: None,
) -> list[DigestTable]:
    """Every rank calls this at once. Rank 0 gets each attention group's table of digests.

    `files` has one for each rank on this node, and then one for the tables.
    """
    layout, rank, world = deployment.layout, runner.model.comm.rank, runner.model.comm.world
    per_node, size = (
        layout.ranks // layout.nodes,
        page_bytes(runner.state.cache, runner.capacity.pages),
    )
    # Unless it is cut by heads, a group's cache is the same on all its ranks, and is kept once.
    sharers = 1 if attention_shape(deployment.model).kv_heads > 1 else rank.heads.count

    def owner_of(index: int) -> int:
        return max(index - index % sharers, index - index % per_node)

    first = rank.world.index - rank.world.index % per_node
    owners = {owner_of(index) for index in range(first, first + per_node)}
    ours, is_owner = files[owner_of(rank.world.index) - first], rank.world.index in owners
    tables = files[-1] if rank.world.index == 0 else None

    slots = world.least(os.fstat(ours).st_size // size)
    if not slots:  # some rank's memory is new, so no group's table can be trusted
        if tables is not None:
            os.ftruncate(tables, 0)
        if is_owner:
            os.ftruncate(ours, 0)
        world.least(0)  # waits until that is done everywhere
        slots = world.least(_slots_wanted(deployment, runner, size, len(owners)))
        if is_owner:
            _fill(ours, slots * size, progress)
        world.least(0)

    progress("mapping the host cache")
    memory = _mapped(ours, slots, size)
    if runner.model.device.type == "cuda":
        pin_in_place(memory)
    runner.host_cache = HostCache(runner.state.cache, runner.capacity, memory, is_owner)
    _check_holds_windows(runner.capacity, runner.host_cache)
    if tables is None:
        return []
    log.info(
        "host cache %.2f GiB, %d tokens",
        memory.nbytes / (1 << 30),
        slots * runner.capacity.page_size,
    )
    groups = layout.attention_groups
    if os.fstat(tables).st_size != groups * slots * DIGEST_BYTES:
        os.ftruncate(tables, 0)
        os.ftruncate(tables, groups * slots * DIGEST_BYTES)
    return list(_mapped(tables, groups, slots, DIGEST_BYTES))


def _check_holds_windows(capacity: Capacity, host: HostCache) -> None:
    pages = (-(-window.tokens // capacity.page_size) for window in capacity.windows)
    if len(host.slots) <= (tail := sum(map(mul, pages, host.window_slots))):
        size = (tail + 1) * host.slots.shape[1]
        raise ConfigError(
            f"the host cache would not hold one page and its windows, which take {size} bytes: "
            "raise --hicache-ratio or --hicache-size"
        )


def _slots_wanted(deployment: Deployment, runner: Runner, size: int, copies: int) -> int:
    """This node keeps `copies` of that many for each replica."""
    config = deployment.config
    room = _MOST_OF_FREE * psutil.virtual_memory().available / (copies * deployment.layout.replicas)
    asked = config.hicache_size * 1e9 or config.hicache_ratio * runner.capacity.pages * size
    if asked > room:
        if config.hicache_size:
            raise ConfigError(
                f"--hicache-size is over the {room / 1e9:.1f} GB that each pool can have"
            )
        log.warning("free memory limits the host cache to %.1f GB for each pool", room / 1e9)
    if not (slots := int(min(asked, room) // size)):
        raise ConfigError(f"the host cache would not hold one page, which takes {size} bytes")
    return slots


def _fill(file: int, size: int, progress: Callable[[str], None]) -> None:
    """Takes the memory now, so that a shortage is a refusal and not a crash while serving."""
    os.ftruncate(file, size)
    starts = range(0, size, _FILLED_AT_ONCE)
    for number, start in enumerate(starts, 1):
        progress(f"allocating the host cache {number}/{len(starts)}")
        try:
            os.posix_fallocate(file, start, min(_FILLED_AT_ONCE, size - start))
        except OSError as error:
            raise ConfigError(f"the host cache could not be allocated: {error}") from None


def _mapped(file: int, *shape: int) -> NDArray[np.uint8]:
    return np.frombuffer(mmap.mmap(file, int(np.prod(shape))), np.uint8).reshape(shape)
