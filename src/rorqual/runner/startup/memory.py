"""How a device's memory is shared between weights, steps and the KV pool."""

import logging
import math
from typing import NamedTuple

import msgspec

from rorqual.config.attention import attention_shape
from rorqual.config.cache import CacheFormat
from rorqual.config.deployment import Deployment
from rorqual.errors import ConfigError
from rorqual.kv_cache.window_pool import windows_of
from rorqual.models.model import Model
from rorqual.protocol.plan import Capacity

GIB = 1 << 30

_VERIFIED_TOKENS = 2048  # in one step, by default: each has a row of logits
# Each row, and each token of a step, adds to the windows' pages. By default a model with windows
# has this many tokens in one page of all its rows, and half as many in a step.
_WINDOWED_TOKENS = 16384
_CPU_TOKENS = 1 << 17  # unless the context is longer
_CPU_SHARE = 0.5  # of free memory: unlike a GPU's, it is not ours alone

log = logging.getLogger(__name__)


class _Defaults(NamedTuple):
    rows: int
    page_size: int
    most_step_tokens: int


_GPU, _CPU = _Defaults(512, 64, 16384), _Defaults(128, 16, 2048)


class DoesNotFit(ConfigError):
    pass


def capacity_for(deployment: Deployment, tokens: int, *, on_gpu: bool = True) -> Capacity:
    """With a KV pool of `tokens` in each attention group."""
    config, tree, defaults = deployment.config, deployment.tree, _GPU if on_gpu else _CPU
    rows = min(defaults.rows, _VERIFIED_TOKENS // tree.nodes)
    page_size, most_step_tokens = config.page_size or defaults.page_size, defaults.most_step_tokens
    if v4 := deployment.model.v4:
        page_size = config.page_size or math.lcm(page_size, v4.page_unit)
        rows = min(rows, max(_WINDOWED_TOKENS // page_size, 2))
        most_step_tokens = min(most_step_tokens, _WINDOWED_TOKENS // 2)
    if groups := deployment.layout.attention_groups - 1:
        rows //= 2  # the experts see every group's tokens
    if config.max_running_requests:
        rows = -(-config.max_running_requests // (groups + 1))
    pages = tokens // page_size
    ceiling = config.chunked_prefill_size if config.chunked_prefill_size > 0 else tokens
    capacity = Capacity(
        rows=rows,
        pages=pages,
        page_size=page_size,
        step_tokens=min(ceiling, most_step_tokens),
        max_length=min(deployment.context_length, pages * page_size - tree.headroom),
        queries_per_key=_queries_per_key(deployment) if on_gpu else 0,
    )
    spec = attention_shape(deployment.model).cache_spec(CacheFormat())
    return msgspec.structs.replace(capacity, windows=windows_of(spec, capacity, tree.headroom))


def _queries_per_key(deployment: Deployment) -> int:
    """Bundles sum in an order that follows the batch, and need tokens to see their whole prefix."""
    config, model, layout = deployment.config, deployment.model, deployment.layout
    is_dense = model.family.attention in ("mla", "gqa")
    if config.enable_deterministic_inference or not (is_dense and config.has_prefix_cache):
        return 0
    attention = attention_shape(model, layout.ranks // layout.attention_groups)
    return attention.heads // attention.kv_heads


def window_bytes(model: Model, capacity: Capacity) -> int:
    spaces = model.cache_spec.spaces
    return sum(w.pages * capacity.page_size * spaces[w.tokens] for w in capacity.windows)


def fit(
    deployment: Deployment,
    model: Model,
    device_bytes: int,
    workspace: int,
    *,
    on_gpu: bool = True,
) -> Capacity:
    """Sizes the pool, or raises DoesNotFit. `workspace` is all but the weights and the pool."""
    config, weights, each = deployment.config, model.weight_bytes, model.cache_spec.token_bytes
    room = device_bytes - weights - workspace
    limit = f"{workspace / GIB:.1f} GiB more go to steps, and it has {device_bytes / GIB:.1f} GiB"
    if fraction := config.mem_fraction_static:
        if (asked := int(device_bytes * fraction) - weights) <= room:
            room, limit = (
                asked,
                f"--mem-fraction-static {fraction} allows {(asked + weights) / GIB:.1f} GiB",
            )
    elif not on_gpu and not config.max_total_tokens:
        longest = deployment.context_length + deployment.tree.headroom
        room = min(int(room * _CPU_SHARE), (max(longest, _CPU_TOKENS) + 256) * each)

    tokens = max(room // each, 0)
    if config.max_total_tokens and config.max_total_tokens <= tokens:
        capacity = capacity_for(deployment, config.max_total_tokens, on_gpu=on_gpu)
        if capacity.max_length < 2:
            raise ConfigError(
                f"--max-total-tokens {config.max_total_tokens} holds no request: pages have "
                f"{capacity.page_size} tokens, and a step needs {deployment.tree.headroom} to spare"
            )
        return capacity
    capacity = capacity_for(deployment, tokens, on_gpu=on_gpu)
    if capacity.max_length < 2:
        raise DoesNotFit(
            f"the model does not fit at --tp {config.tp_size}: its weights take "
            f"{weights / GIB:.1f} GiB on a rank, {limit}"
        )
    return capacity


def report(deployment: Deployment, model: Model, capacity: Capacity, device_bytes: int) -> None:
    """Says what the pool came to, and where that is less than was asked for."""
    config, pool = deployment.config, capacity.tokens * model.cache_spec.token_bytes
    log.info(
        "weights %.2f GiB; KV pool %.2f GiB, %d tokens; a step has %d requests, %d prefill tokens",
        model.weight_bytes / GIB,
        pool / GIB,
        capacity.tokens,
        capacity.rows,
        capacity.step_tokens,
    )
    page = capacity.page_size
    if config.max_total_tokens:
        if capacity.tokens + page <= config.max_total_tokens:
            log.warning("--max-total-tokens is more than fits: the pool has %d", capacity.tokens)
    elif fraction := config.mem_fraction_static:
        used = (model.weight_bytes + pool + 2 * page * model.cache_spec.token_bytes) / device_bytes
        if used < fraction:
            log.warning("--mem-fraction-static is lowered to %.2f, to leave room for steps", used)
    if capacity.max_length < deployment.context_length:
        log.warning("the KV pool limits a request to %d tokens", capacity.max_length)
