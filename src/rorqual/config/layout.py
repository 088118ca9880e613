"""How a model is spread over ranks."""

import sys

import msgspec

from rorqual.config.attention import attention_shape
from rorqual.config.model import FP8_BLOCK, ModelConfig
from rorqual.config.options import Config
from rorqual.errors import ConfigError

# With --deepep-mode auto, the most parcels that a rank sends for a layer in padded messages. These
# are estimates of where the padding takes as long to send as a layer to launch without a graph.
_PADDED_IN_A_NODE, _PADDED_BETWEEN_NODES = 4096, 1024
_GRAPH_TOKENS = 16  # graphs with a prefill come in multiples of this


class Shard(msgspec.Struct, frozen=True):
    """One of `count` shares of something."""

    index: int = 0
    count: int = 1

    def of(self, size: int, unit: int = 1) -> range:
        """This share of `size` items, cut between whole units. Shares may differ, or be empty."""
        units = -(-size // unit)
        start, stop = (units * i // self.count * unit for i in (self.index, self.index + 1))
        return range(min(start, size), min(stop, size))


class AllToAll(msgspec.Struct, frozen=True):
    """Tokens go only to the ranks that hold their experts."""

    padded_tokens: int  # with more in any attention group, messages have exact sizes and no graph
    by_pick: bool = False  # each expert's result comes back alone, so that sums have one order
    redundant: int = 0  # slots on each rank, in each layer, for copies of busy experts

    @classmethod
    def choose(cls, config: Config, model: ModelConfig, groups: int) -> "AllToAll":
        by_pick, ranks = config.enable_deterministic_inference, config.tp_size
        parcels = model.num_experts_per_tok + model.n_shared_experts if by_pick else 1  # a token's
        most = _PADDED_IN_A_NODE if config.nnodes == 1 else _PADDED_BETWEEN_NODES
        fitting = most // (parcels * ranks) * (ranks // groups)
        auto = fitting - fitting % _GRAPH_TOKENS or fitting
        padded = {"auto": auto, "normal": 0, "low_latency": sys.maxsize}[config.deepep_mode]
        redundant = -(-config.ep_num_redundant_experts // ranks) or int(config.enable_eplb)
        return cls(padded, by_pick, redundant)


class Rank(msgspec.Struct, frozen=True):
    """The shares that one device holds."""

    world: Shard = Shard()  # of the dense MLPs
    group: Shard = Shard()  # of the requests: its attention group
    heads: Shard = Shard()  # of the attention heads and the vocabulary, within its group
    experts: Shard = Shard()  # of the experts
    expert_width: Shard = Shard()  # of each expert that it holds
    all_to_all: AllToAll | None = None  # with it, dense MLPs are shared out as the heads are


class Layout(msgspec.Struct, frozen=True):
    """`replicas` independent jobs, each of `ranks` devices that follow one scheduler."""

    ranks: int = 1
    attention_groups: int = 1
    expert_groups: int = 1
    replicas: int = 1
    nodes: int = 1
    all_to_all: AllToAll | None = None

    def rank(self, index: int) -> Rank:
        per_group, per_expert = (
            self.ranks // self.attention_groups,
            self.ranks // self.expert_groups,
        )
        return Rank(
            world=Shard(index, self.ranks),
            group=Shard(index // per_group, self.attention_groups),
            heads=Shard(index % per_group, per_group),
            experts=Shard(index // per_expert, self.expert_groups),
            expert_width=Shard(index % per_expert, per_expert),
            all_to_all=self.all_to_all,
        )

    @classmethod
    def choose(cls, config: Config, model: ModelConfig) -> "Layout":
        tp, dp = config.tp_size, config.dp_size
        groups, replicas = (dp, 1) if config.enable_dp_attention else (1, dp)
        if tp % groups:
            raise ConfigError(f"with --enable-dp-attention, --dp {dp} must divide --tp {tp}")
        if tp % config.nnodes:
            raise ConfigError(f"--nnodes {config.nnodes} must divide --tp {tp}")
        if replicas > 1 and config.nnodes > 1:
            raise ConfigError("--dp without --enable-dp-attention runs on one node: drop --nnodes")
        _check_heads(model, tp, tp // groups)
        if not config.all_to_all or tp == 1 or not model.n_routed_experts:
            experts = _expert_groups(model, tp, config.ep_size)
            return cls(tp, groups, experts, replicas, config.nnodes)
        if tp > model.n_routed_experts:
            raise ConfigError(
                f"all-to-all gives each rank whole experts, and --tp {tp} is more than "
                f"the model's {model.n_routed_experts}"
            )
        if config.ep_num_redundant_experts > (most := (tp - 1) * model.n_routed_experts):
            raise ConfigError(f"--ep-num-redundant-experts: {most} puts every expert on every rank")
        return cls(tp, groups, tp, replicas, config.nnodes, AllToAll.choose(config, model, groups))


def _check_heads(model: ModelConfig, tp: int, ranks: int) -> None:
    whole = attention_shape(model)
    heads, kv_heads = whole.heads, whole.kv_heads
    problem = f"--tp {tp} gives {ranks} ranks to an attention group, which"
    if heads % ranks:
        raise ConfigError(f"{problem} does not divide the model's {heads} heads")
    if kv_heads % ranks and ranks % kv_heads:
        raise ConfigError(f"{problem} does not fit the model's {kv_heads} KV heads")
    if model.v4 and model.v4.o_groups % ranks:
        raise ConfigError(
            f"{problem} does not divide the model's {model.v4.o_groups} output groups; "
            "--enable-dp-attention with --dp makes smaller attention groups"
        )
    width = heads // ranks * whole.value_dim
    if model.fp8 and width % FP8_BLOCK:
        raise ConfigError(f"{problem} leaves each {width} channels, not whole FP8 blocks")


def _expert_groups(model: ModelConfig, tp: int, asked: int) -> int:
    """The asked number, or its least multiple that cuts each expert into whole FP8 blocks."""
    experts, width = model.n_routed_experts, model.moe_intermediate_size
    if tp % asked:
        raise ConfigError(f"--ep-size {asked} must divide --tp {tp}")
    if asked > max(experts, 1):
        raise ConfigError(f"--ep-size {asked} is more than the model's {experts} experts")
    unit = model.family.fp8_block if model.fp8 else 1
    for groups in range(asked, min(tp, max(experts, 1)) + 1, asked):
        if tp % groups == 0 and (groups == tp or width % (tp // groups * unit) == 0):
            return groups
    raise ConfigError(f"--tp {tp} cannot split {experts} experts that are {width} wide")
