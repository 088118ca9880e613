"""When a model does not fit its GPUs, finds flags with which it would."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from rorqual.config.deployment import Deployment
from rorqual.config.layout import Layout
from rorqual.errors import ConfigError
from rorqual.models.build import META, build_model
from rorqual.models.model import Model
from rorqual.ops.interface import Ops
from rorqual.ops.runtime.platform import Platform
from rorqual.parallel.comm import Comm
from rorqual.runner.startup import memory
from rorqual.runner.startup.workspace import Workspace

GPUS_IN_A_NODE = 8
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


def heaviest_share(deployment: Deployment, platform: Platform) -> Model:
    """On the meta device. Where shares are uneven, the last rank's is rounded up."""
    last = deployment.layout.rank(deployment.layout.ranks - 1)
    return build_model(deployment, Comm.unconnected(last), Ops(), platform, META)


@contextmanager
def suggesting_a_layout(
    deployment: Deployment, platform: Platform, device_bytes: int
) -> Iterator[None]:
    """Adds to a DoesNotFit the least change that would leave room for a full-length request."""
    try:
        yield
    except memory.DoesNotFit as error:
        if platform.name != "cpu":  # there, more ranks bring no more memory
            if _fits(deployment, platform, device_bytes):
                raise memory.DoesNotFit(
                    f"{error}; it should fit an idle GPU, so is another process using this one?"
                ) from None
            for flags, other in _alternatives(deployment):
                if _fits(other, platform, device_bytes):
                    raise memory.DoesNotFit(f"{error}; it would fit {flags}") from None
        raise


def _alternatives(deployment: Deployment) -> Iterator[tuple[str, Deployment]]:
    config = deployment.config
    fractions = dict.fromkeys([config.mem_fraction_static, None])
    for tp in (config.tp_size, *(size for size in _SIZES if size > config.tp_size)):
        for fraction in fractions:
            other = replace(config, tp_size=tp, mem_fraction_static=fraction)
            try:
                layout = Layout.choose(other, deployment.model)
            except ConfigError:
                continue
            flags = []
            if tp != config.tp_size:
                nodes = max(config.nnodes, -(-tp // GPUS_IN_A_NODE))
                flags.append(f"with --tp {tp}" + (f" --nnodes {nodes}" if nodes > 1 else ""))
            if fraction != config.mem_fraction_static:
                flags.append("without --mem-fraction-static")
            if flags:
                yield ", ".join(flags), replace(deployment, config=other, layout=layout)


def _fits(deployment: Deployment, platform: Platform, device_bytes: int) -> bool:
    try:
        model = heaviest_share(deployment, platform)
        workspace = Workspace.estimated(deployment, model, platform)
        capacity = memory.fit(deployment, model, device_bytes, workspace.total)
    except ConfigError:
        return False
    wanted = deployment.config.max_total_tokens or deployment.context_length
    return capacity.tokens + capacity.page_size > min(wanted, deployment.context_length)
