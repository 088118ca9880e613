"""What a rank needs on its GPU beside weights and KV cache, and an estimate of it on paper."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rorqual.config.attention import attention_shape
from rorqual.config.deployment import Deployment
from rorqual.config.layout import Layout
from rorqual.config.v4 import STREAMS
from rorqual.models.model import Model
from rorqual.ops.runtime.platform import Platform
from rorqual.protocol.buckets import Buckets, uses_graphs
from rorqual.protocol.plan import Capacity
from rorqual.runner.startup.memory import GIB, capacity_for, window_bytes
from rorqual.runner.startup.warmup import WarmupPlans, step_tokens

MIB = 1 << 20
MARGIN = GIB  # left free, for steps that fragment memory in ways that the warm-up did not
POOL_SLACK = 1.15  # the graphs' pool, over a step's peak: small tensors leave holes in it

_COMMUNICATOR = 512 * MIB  # NCCL's buffers for one group of ranks
# These two are as measured with DeepSeek-R1 on an H200.
_RUNTIME = 1020 * MIB
_GRAPH_LAYER = 88 << 10  # a graph's executable, for each layer
_ATTENTION = 384 * MIB  # prefill attention's fixed workspace


class Workspace(NamedTuple):
    """In bytes. Start-up measures each; `estimated` is for GPUs that are not at hand."""

    runtime: int  # the context, loaded kernels, NCCL, and whatever else is on the GPU
    rows: int  # the running requests' state
    step: int  # the temporaries of the largest step
    graph_pool: int  # those of the largest graphs, which all graphs share
    graph_code: int  # the graphs' executables
    margin: int = MARGIN

    def __str__(self) -> str:
        parts = (f"{name.replace('_', ' ')} {n / GIB:.2f}" for name, n in self._asdict().items())
        return f"workspace {self.total / GIB:.2f} GiB: {', '.join(parts)}"

    @property
    def total(self) -> int:
        return sum(self)

    @classmethod
    def estimated(cls, deployment: Deployment, model: Model, platform: Platform) -> "Workspace":
        """`model` may be on the meta device."""
        capacity = capacity_for(deployment, 2 * deployment.context_length + 1024)
        platform = replace(platform, invariant=deployment.config.enable_deterministic_inference)
        temporaries = partial(_Temporaries, model, platform)
        nodes, groups = capacity.rows * deployment.tree.nodes, deployment.layout.attention_groups
        own = nodes + capacity.step_tokens
        step = temporaries(nodes, own, own + (groups - 1) * nodes).cached()
        graph_pool = graph_code = 0
        if uses_graphs(deployment):
            buckets = Buckets(deployment, capacity)
            sizes = list(map(step_tokens, WarmupPlans(deployment, capacity).padded(buckets)))
            most = max(map(sum, sizes))
            graph_pool = int(temporaries(sizes[0][0], most, groups * most).peak() * POOL_SLACK)
            graph_code = len(sizes) * len(model.cache_spec.layers) * _GRAPH_LAYER
        runtime = _RUNTIME + collective_bytes(deployment.layout)
        return cls(runtime, _row_bytes(model, capacity, nodes), step, graph_pool, graph_code)


def collective_bytes(layout: Layout) -> int:
    """An allowance for NCCL, where it is not running."""
    splits_both_ways = 1 < layout.attention_groups < layout.ranks
    return _COMMUNICATOR * (3 if splits_both_ways else int(layout.ranks > 1))


def _row_bytes(model: Model, capacity: Capacity, nodes: int) -> int:
    """Penalty counts for each row, a grammar's mask for each node, and the windows."""
    vocab = model.config.vocab_size
    return capacity.rows * vocab * 4 + nodes * vocab // 8 + window_bytes(model, capacity)


class _Temporaries:
    """A step's. `own` tokens pass through this rank's attention, and `every` through its MLPs.

    The counts of hidden states are fitted to DeepSeek-V3's steps.
    """

    def __init__(
        self, model: Model, platform: Platform, logit_rows: int, own: int, every: int
    ) -> None:
        config, item, rank = model.config, model.dtype.itemsize, model.comm.rank
        picks = config.num_experts_per_tok + config.n_shared_experts
        width = config.moe_intermediate_size // rank.expert_width.count
        channels = max(
            picks * width,
            config.intermediate_size // (rank.heads if rank.all_to_all else rank.world).count,
        )
        attention = attention_shape(config, rank.heads.count)
        indexer = config.index_n_heads * config.index_head_dim * (item + 1) + 4 * config.index_topk
        self._attention = own * (attention.heads * attention.prefill_channels * item + indexer)
        self._hidden = (4 * own + 2 * every) * config.hidden_size * item
        if config.v4:  # the streams before a layer, within it and after it
            self._hidden += 3 * STREAMS * own * config.hidden_size * item
        self._mlp = 2 * every * channels * item
        may_sum = config.fp8 and not config.v4 and not rank.all_to_all
        stored = 1 if may_sum and platform.sums_in_place(width, model.dtype) else picks
        self._results = every * stored * config.hidden_size * item  # of the experts
        if rank.all_to_all:  # the parcels that arrive, unpacked, and their results, out and back
            parcels = every * (picks if rank.all_to_all.by_pick else 1)
            self._hidden += 3 * parcels * config.hidden_size * item
        # Of these there are two at once, and a third where ranks exchange their slices.
        ranks = rank.heads.count
        self._logits = max(logit_rows // ranks, min(logit_rows, 4 * ranks)) * config.vocab_size * 4
        self._copies = 2 if ranks == 1 else 3

    def peak(self) -> int:
        """The most in use at one time."""
        in_a_layer = max(self._attention + _ATTENTION, self._results + self._mlp // 2)
        return max(in_a_layer + self._hidden, self._copies * self._logits + self._hidden // 4)

    def cached(self) -> int:
        """Torch keeps each block that it has made. The logits, which come last, reuse that of the
        experts' results as far as they fit in it."""
        layers = _ATTENTION + self._attention + self._hidden + self._mlp + self._results
        return layers + self._logits * max(0, self._copies - self._results // self._logits)
