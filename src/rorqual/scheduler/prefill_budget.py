"""How much prefill a step may carry. Every running stream waits for it, so it is held to a time."""

from bisect import bisect_left
from typing import NamedTuple

from rorqual.config.tree_shape import TreeShape
from rorqual.scheduler.step_cost import Load, StepCost

# Seconds between a stream's tokens, where the operator has set no target:
_USUAL_GAP = 0.04
LONGEST_GAP = 0.22  # to stay within 0.25: under sustained load, a GPU slows by a tenth
_UNWATCHED_STEP = 4.0  # with no stream to hold up; it bounds a newcomer's wait

_AIM = 0.97  # of a gap, since even equal steps differ a little
_BACKLOG_WEIGHT = 3  # the gap grows once prompts wait for more than a third of the streams
_STEPS_FOR_A_PROMPT = 16  # and for a prompt that would otherwise take more steps than this
_SMALL_CHUNK, _OVER_SMALL_CHUNK = 128, 1.75  # on a slow device, it grows to keep prefill efficient
_MOST_FOR_A_QUEUE = 0.15  # what waiting prompts add to that; more would outgrow the graphs
_LEAST_TOKENS = 32  # so that prompts advance even where decoding alone misses the target


class Backlog(NamedTuple):
    """The online requests that have a stake in the length of the next step."""

    streams: int  # these want it short
    prompts: int  # and these long, since each step spends a fixed time on reading the weights
    longest_prefill: float  # in seconds, of the whole of one of those prompts
    longest_prefix: int  # in tokens, that any of them has cached by now


def step_limit(
    target: float | None, backlog: Backlog, cost: StepCost, shape: TreeShape, decodes: list[Load]
) -> float:
    """The seconds that a step with prefill may take. `target` is the operator's gap."""
    if not backlog.streams:
        return _UNWATCHED_STEP
    if target:
        return _AIM * target

    def small_step(start: int) -> float:
        return cost.seconds(shape, [decodes[0].with_chunk(start, _SMALL_CHUNK), *decodes[1:]])

    for_queue = _USUAL_GAP * _BACKLOG_WEIGHT * backlog.prompts / backlog.streams
    for_length = cost.seconds(shape, decodes) + backlog.longest_prefill / _STEPS_FOR_A_PROMPT
    for_prefix = _OVER_SMALL_CHUNK * small_step(backlog.longest_prefix)  # each chunk reads it
    gap = min(max(_USUAL_GAP, for_queue, for_length, for_prefix), LONGEST_GAP)
    # Where this sets the limit, a standing queue would otherwise keep rows empty.
    queueing = 1 + min(backlog.prompts / backlog.streams, _MOST_FOR_A_QUEUE)
    return max(_AIM * gap, _OVER_SMALL_CHUNK * queueing * small_step(0))


class PrefillBudget:
    """One step's tokens and seconds, which all attention groups share."""

    def __init__(
        self, cost: StepCost, shape: TreeShape, decodes: list[Load], tokens: int, seconds: float
    ) -> None:
        self._cost, self._shape, self._loads = cost, shape, decodes.copy()
        self._tokens, self._seconds = tokens, seconds
        self._taken = 0
        self._served: set[int] = set()
        self.full: set[int] = set()  # the groups that can take no more

    @property
    def spent(self) -> bool:
        return not self._tokens or len(self.full) == len(self._loads)

    def take(self, group: int, start: int, wanted: int, groups_wanting: int) -> int:
        """The size of a chunk that would begin at `start`, from 0 to `wanted`.

        Groups attend side by side, so it leaves as many tokens for each one that is yet to come.
        """
        peers = max(groups_wanting - len(self._served | {group}), 0)
        most = min(wanted, -(-self._tokens // (peers + 1)))

        def too_slow(size: int) -> bool:
            loads = self._loads + [Load(tokens=size)] * peers
            loads[group] = loads[group].with_chunk(start, size)
            return self._cost.seconds_at_most(self._shape, loads) > self._seconds

        size = bisect_left(range(1, most), True, key=too_slow) if too_slow(most) else most
        if size < min(most, _LEAST_TOKENS):  # a sliver is not worth reading its prefix for
            size = min(most, _LEAST_TOKENS) if self._taken < _LEAST_TOKENS else 0
        if size < wanted:
            self.full.add(group)
        if size:
            self._served.add(group)
            self._tokens, self._taken = self._tokens - size, self._taken + size
            self._loads[group] = self._loads[group].with_chunk(start, size)
        return size
