"""How long a step will take: a linear model, fitted to the device's timings while serving."""

import math
from collections.abc import Hashable, Sequence
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rorqual.config.deployment import Deployment
from rorqual.config.tree_shape import TreeShape

Floats = NDArray[np.float64]

_QUERY_TILE = 128  # a shorter chunk pays for its prefix in proportion; a longer one pays it whole
_MEMORY = 32  # timings, of each kind of step
_REFIT_EVERY = 8  # steps
_PULL_TO_GUESS = 1e-3  # settles the terms that the timings cannot tell apart
_NOISE = 0.03  # what the fit misses of a typical step
_OVERRUN_MEMORY, _MOST_OVERRUN = 3, 0.15  # steps; one that is slower still was held up by the host
_LEAST_WEIGHT = 0.05  # of its guess, so that more work never costs less


class Load(NamedTuple):
    """One attention group's work in a step."""

    trees: int = 0
    context: int = 0  # cached tokens that the trees read
    common: int = 0  # of those, the ones that another tree reads too
    chunks: int = 0
    tokens: int = 0  # in the chunks
    keys: float = 0  # cached tokens that the chunks read
    pairs: float = 0  # of a query and a key, in the chunks

    def with_chunk(self, start: int, size: int) -> "Load":
        queries = size if size < _QUERY_TILE else size + -size % _QUERY_TILE
        return Load(
            self.trees,
            self.context,
            self.common,
            self.chunks + 1,
            self.tokens + size,
            self.keys + start * min(size / _QUERY_TILE, 1),
            self.pairs + queries * (start + size / 2),
        )


class _Mean:
    """Of about the latest _MEMORY samples."""

    def __init__(self) -> None:
        self.value: Floats = np.zeros(())
        self.count = 0

    def add(self, sample: Floats) -> None:
        self.count = min(self.count + 1, _MEMORY)
        self.value = self.value + (sample - self.value) / self.count


class StepCost:
    """A step's time is a weighted sum of terms, each a guess at one kind of work on an H100.

    The weights minimise the relative error, so a step that the host held up counts for little.
    Each kind of step has the same say however rare it is: a long run of decodes does not erase
    what is known of prefills. What the sum still misses for one tree shape at one batch size is
    kept as an offset, since the choice between shapes hangs on a few percent.
    """

    def __init__(self, deployment: Deployment) -> None:
        model, layout = deployment.model, deployment.layout
        self._layers = model.num_hidden_layers
        self._heads = model.num_attention_heads * layout.attention_groups / layout.ranks
        self._sparsity = model.num_experts_per_tok / (model.n_routed_experts or math.inf)
        self._shared_count = len(self._shared_terms(TreeShape(), 0, 0))
        self._weights = [1.0] * (self._shared_count + len(self._own_terms(TreeShape(), Load())))
        self._doubt = np.zeros((len(self._weights),) * 2)  # their covariance
        self._kinds: dict[Hashable, _Mean] = {}  # the normal equations of each
        self._batches: dict[tuple[TreeShape, int], _Mean] = {}  # what gives each offset
        self._offsets: dict[tuple[TreeShape, int], tuple[float, float]] = {}
        self._steps = 0
        self._overrun = 0.0  # of the latest steps with prefill, as a share of their forecasts

    def seconds(self, shape: TreeShape, loads: Sequence[Load]) -> float:
        total: float = sum(map(mul, self._weights, self._terms(shape, loads)))
        missed, weight = self._misses(shape, loads)
        # One step's weight goes to no offset, or a few far longer steps would set it alone.
        return max(total + missed / (weight + total**-2), total / 4)

    def seconds_at_most(self, shape: TreeShape, loads: Sequence[Load]) -> float:
        """With a margin: for a step unlike any timed, or a device slower than the fit recalls."""
        terms = np.array(self._terms(shape, loads))
        doubt = math.sqrt(max(terms @ self._doubt @ terms, 0))
        seconds = self.seconds(shape, loads)
        return seconds + max(doubt, seconds * self._overrun)

    def attention_seconds(self, shape: TreeShape, load: Load) -> float:
        """The part that a group does by itself, while the other groups do theirs."""
        return sum(map(mul, self._weights[self._shared_count :], self._own_terms(shape, load)), 0.0)

    def prefill_seconds(self, start: int, size: int) -> float:
        """What a chunk adds to a step that reads all the weights anyway."""
        plain, full = TreeShape(), Load(tokens=1 << 16)
        return self.seconds(plain, [full.with_chunk(start, size)]) - self.seconds(plain, [full])

    def observe(self, shape: TreeShape, loads: Sequence[Load], seconds: float) -> None:
        if seconds <= 0:
            return
        if has_prefill := any(load.tokens for load in loads):
            overrun = min(seconds / self.seconds(shape, loads) - 1, _MOST_OVERRUN)
            self._overrun += (overrun - self._overrun) / _OVERRUN_MEMORY
        relative = np.array([*self._terms(shape, loads), seconds]) / seconds
        tokens = sum(load.trees * shape.nodes + load.tokens for load in loads)
        key = (shape, has_prefill, tokens.bit_length())
        kind = self._kinds.setdefault(key, _Mean())
        kind.add(np.outer(relative, relative))
        batch = _batch_of(shape, loads)
        self._batches.setdefault(batch, _Mean()).add(np.append(relative, 1 / seconds) / seconds)
        self._offsets.pop(batch, None)
        self._steps += 1
        if kind.count <= _REFIT_EVERY or self._steps % _REFIT_EVERY == 0:
            self._fit()

    def _terms(self, shape: TreeShape, loads: Sequence[Load]) -> tuple[float, ...]:
        """The groups meet at every layer's experts, so the slowest sets the pace."""
        slowest = loads[0]
        if len(loads) > 1:
            slowest = max(loads, key=lambda load: self.attention_seconds(shape, load))
        trees, tokens = sum(load.trees for load in loads), sum(load.tokens for load in loads)
        return self._shared_terms(shape, trees, tokens) + self._own_terms(shape, slowest)

    def _shared_terms(self, shape: TreeShape, trees: int, prefill: int) -> tuple[float, ...]:
        layers, passes = self._layers, shape.steps
        tokens, drafted = trees * shape.nodes + prefill, trees * shape.topk
        return (
            45e-6 * layers,  # dense weights, and launches
            440e-6 * layers * self._experts_read(tokens),
            40e-6 * layers * self._experts_read(tokens / 4),  # real routing is uneven
            0.25e-6 * layers * tokens,
            15e-6 * layers * bool(prefill),  # attention is launched between graphs
            200e-6 * passes,
            440e-6 * passes * self._experts_read(drafted),
            1e-6 * (trees * shape.nodes + passes * drafted),  # logits, and sampling
        )

    def _own_terms(self, shape: TreeShape, load: Load) -> tuple[float, ...]:
        layers, heads = self._layers, self._heads
        return (
            5e-9 * layers * heads * (load.trees * shape.nodes + load.tokens),  # projections
            0.37e-9 * (layers + shape.steps) * (load.context - load.common),
            0.1e-9 * (layers + shape.steps) * load.common,  # in a bundle, or the L2 cache
            1.2e-12 * layers * heads * load.context * shape.nodes,
            0.5e-6 * layers * load.chunks,
            450e-12 * layers * heads * load.keys,
            1.1e-12 * layers * heads * load.pairs,
        )

    def _experts_read(self, tokens: float) -> float:
        """As a share of all, if tokens choose at random. A dense model has none."""
        return 1 - math.exp(-tokens * self._sparsity)

    def _misses(self, shape: TreeShape, loads: Sequence[Load]) -> tuple[float, float]:
        """The weighted sum of what the fit misses at this batch size, and that of the weights."""
        batch = _batch_of(shape, loads)
        if batch not in self._offsets and batch in self._batches:
            mean = self._batches[batch]
            *terms, measured, weight = (mean.value * mean.count).tolist()
            self._offsets[batch] = measured - sum(map(mul, self._weights, terms)), weight
        return self._offsets.get(batch, (0, 0))

    def _fit(self) -> None:
        moments = np.sum([k.value * min(k.count / 4, 1) for k in self._kinds.values()], 0)
        gram, target = moments[:-1, :-1], moments[:-1, -1]
        speed = target.sum() / gram.sum()  # this device's times, over the guess's
        gram = gram * speed**2 + _PULL_TO_GUESS * np.eye(len(target))
        target = target * speed + _PULL_TO_GUESS
        weights, free = np.zeros(len(target)), np.ones(len(target), bool)
        while free.any():
            weights[~free] = _LEAST_WEIGHT
            rest = target[free] - gram[free][:, ~free] @ weights[~free]
            weights[free] = np.linalg.solve(gram[free][:, free], rest)
            if weights.min() >= _LEAST_WEIGHT:
                break
            free[weights.argmin()] = False
        self._weights = (speed * weights.clip(min=_LEAST_WEIGHT)).tolist()
        self._doubt = (_NOISE * speed) ** 2 * np.linalg.inv(gram)
        self._offsets.clear()


def size_class(batch: int) -> int:
    """Batches within about 40% of each other."""
    return round(2 * math.log2(batch)) if batch else -1


def _batch_of(shape: TreeShape, loads: Sequence[Load]) -> tuple[TreeShape, int]:
    return shape, size_class(max(load.trees for load in loads))
