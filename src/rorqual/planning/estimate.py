"""What a deployment would come to on GPUs that need not be at hand."""

import msgspec

from rorqual.config.cache import CacheFormat
from rorqual.config.deployment import Deployment
from rorqual.config.gpus import GPUS
from rorqual.config.layout import Layout
from rorqual.ops.norm import mailboxes
from rorqual.ops.runtime.platform import Platform
from rorqual.planning.floors import floors_for
from rorqual.planning.traffic import decode_collectives
from rorqual.runner.startup import memory
from rorqual.runner.startup.layout_advice import GPUS_IN_A_NODE, heaviest_share, suggesting_a_layout
from rorqual.runner.startup.workspace import Workspace

_BATCHES = (1, 32, 128)
_CONTEXT = 1024


class StepEstimate(msgspec.Struct):
    batch: int  # of one replica
    context: int
    tree: str | None
    device_ms: float
    communication_ms: float
    floor_ms: float
    sent_bytes: int  # by one rank


class Estimate(msgspec.Struct, kw_only=True):
    gpu: str
    layout: Layout
    weight_bytes_per_rank: int  # of the heaviest
    host_bytes_per_rank: int  # Engram's tables
    workspace_bytes: dict[str, int]  # a rank's, in Workspace's parts
    kv_bytes_per_rank: int
    kv_tokens: int  # in each attention group; so is the next
    max_running_requests: int
    max_request_tokens: int
    estimated_decode_floors: list[StepEstimate]


def estimate(deployment: Deployment, gpu_name: str) -> Estimate:
    """Sizes the pool as start-up does, but for an estimated workspace. Raises DoesNotFit."""
    gpu, layout = GPUS[gpu_name], deployment.layout
    platform = Platform.named(gpu.platform)
    model = heaviest_share(deployment, platform)
    workspace = Workspace.estimated(deployment, model, platform)
    with suggesting_a_layout(deployment, platform, gpu.memory_bytes):
        capacity = memory.fit(deployment, model, gpu.memory_bytes, workspace.total)
    memory.report(deployment, model, capacity, gpu.memory_bytes)

    nodes = max(layout.nodes, -(-layout.ranks // GPUS_IN_A_NODE))
    layout = msgspec.structs.replace(layout, nodes=nodes)
    floors = floors_for(deployment.model, layout, CacheFormat(fp8=deployment.config.fp8_cache))
    context = min(_CONTEXT, capacity.max_length)
    most = min(capacity.rows, capacity.tokens // context) * layout.attention_groups
    steps, drafts = [], deployment.draft is not None
    fused = _fuses_norms(deployment, platform, layout.ranks // nodes)
    for shape in dict.fromkeys([deployment.tree_shapes[0], deployment.tree]):
        for batch in (batch for batch in _BATCHES if batch <= most):
            device = 1e3 * floors.decode(batch, context, shape).seconds(gpu)
            calls = decode_collectives(
                deployment.model, layout, batch, shape, drafts=drafts, fused=fused
            )
            links = 1e3 * sum(call.seconds(gpu, layout.ranks // nodes) for call in calls)
            sent = round(sum(call.sent for call in calls))
            tree = str(shape) if shape.steps else None
            steps.append(StepEstimate(batch, context, tree, device, links, device + links, sent))
    return Estimate(
        gpu=gpu_name,
        layout=layout,
        weight_bytes_per_rank=model.weight_bytes,
        host_bytes_per_rank=v4.engram_bytes // layout.ranks if (v4 := deployment.model.v4) else 0,
        workspace_bytes=workspace._asdict(),
        kv_bytes_per_rank=capacity.tokens * model.cache_spec.token_bytes,
        kv_tokens=capacity.tokens,
        max_running_requests=capacity.rows,
        max_request_tokens=capacity.max_length,
        estimated_decode_floors=steps,
    )


def _fuses_norms(deployment: Deployment, platform: Platform, ranks_in_a_node: int) -> bool:
    """As it will if NVLink joins the node's GPUs."""
    config, heads = deployment.config, deployment.layout.rank(0).heads.count
    is_off = config.disable_custom_all_reduce or config.enable_deterministic_inference
    return heads in mailboxes.RANKS and heads <= ranks_in_a_node and not (is_off or platform.is_amd)
