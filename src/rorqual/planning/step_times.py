"""How long a real step is likely to take: its floor, slowed as measured, and its collectives."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from rorqual.config.gpus import Gpu
from rorqual.config.tree_shape import PLAIN, TreeShape
from rorqual.planning.floors import WIDE, Floors, Work
from rorqual.planning.traffic import Collective, decode_collectives, forward_collectives

# Fitted to Rorqual's own steps on one H100, and to nothing that others have published.
_READING, _COMPUTING = 1.08, 1.55  # times their floors; a step pays for both
_LAYER_SECONDS = 25e-6  # for kernels to start and drain

_LAUNCHED_LAYER_SECONDS = 450e-6  # of the host's, with no graph; a round figure


class StepTime(NamedTuple):
    seconds: float
    bytes_within: float  # that a rank sends to its own node
    bytes_out: float  # and to other nodes


@dataclass(frozen=True)
class StepTimes:
    """Of one server, with even attention groups and uniform routing."""

    floors: Floors
    gpu: Gpu
    layer_seconds: float = _LAYER_SECONDS  # where engines differ most

    def decode(self, rows: int, context: float, shape: TreeShape = PLAIN) -> StepTime:
        """With `rows` requests in each attention group."""
        model, layout = self.floors.model, self.floors.layout
        batch, layers = rows * layout.attention_groups, model.num_hidden_layers + shape.steps
        calls = decode_collectives(model, layout, batch, shape)
        work = self.floors.decode(batch, context, shape)
        return self._step(work, calls, rows * shape.nodes, layers)

    def prefill(self, rows: int, length: int, cached: int = 0) -> StepTime:
        """With `rows` chunks of `length` tokens in each attention group."""
        model, layout = self.floors.model, self.floors.layout
        work = self.floors.prefill(rows * layout.attention_groups, length, cached)
        calls = forward_collectives(model, layout, rows * length)
        return self._step(work, calls, rows * length, model.num_hidden_layers)

    def _step(self, work: Work, calls: list[Collective], tokens: int, layers: int) -> StepTime:
        gpu, layout = self.gpu, self.floors.layout
        work += self._expert_results(tokens) + self._wait_for_the_busiest(tokens)
        in_a_node = layout.ranks // layout.nodes
        seconds = _READING * work.reading_seconds(gpu) + _COMPUTING * work.computing_seconds(gpu)
        seconds += self.layer_seconds * layers + sum(call.seconds(gpu, in_a_node) for call in calls)
        if layout.all_to_all and tokens > layout.all_to_all.padded_tokens:
            seconds = max(seconds, _LAUNCHED_LAYER_SECONDS * layers)
        out = sum(call.sent_out(in_a_node) for call in calls)
        return StepTime(seconds, sum(call.sent for call in calls) - out, out)

    def _expert_results(self, tokens: int) -> Work:
        """Each pick's result is written and read back, by every rank with a slice of its expert."""
        model, layout = self.floors.model, self.floors.layout
        picks = model.num_experts_per_tok + model.n_shared_experts
        ours = tokens * layout.attention_groups * picks / layout.expert_groups
        return Work(2 * WIDE * ours * model.hidden_size * self._expert_layers)

    def _wait_for_the_busiest(self, tokens: int) -> Work:
        """A small step hits more of some ranks' experts than of others', and each layer waits."""
        floors, layout = self.floors, self.floors.layout
        experts, groups = floors.model.n_routed_experts, layout.expert_groups
        if groups == 1:
            return Work()
        hit = floors.experts_hit(tokens * layout.attention_groups)
        most = _mean_greatest(groups, -(-experts // groups), hit / experts)
        each = floors.expert_bytes * groups / layout.ranks
        return Work((most - hit / groups) * each * self._expert_layers)

    @property
    def _expert_layers(self) -> int:
        model = self.floors.model
        return sum(map(model.is_moe_layer, range(model.num_hidden_layers)))


def _mean_greatest(count: int, trials: int, chance: float) -> float:
    """Of `count` independent binomial draws."""
    odds = (math.comb(trials, n) * chance**n * (1 - chance) ** (trials - n) for n in range(trials))
    return sum(1 - at_most**count for at_most in accumulate(odds))
