from collections import Counter

import numpy as np
import pytest

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.config.tree_shape import PLAIN, TreeShape
from rorqual.scheduler.draft_policy import DraftPolicy
from rorqual.scheduler.step_cost import Load, StepCost
from tests.data import SHAPES

WIDEST = TreeShape(3, 1, 4)


def policy_for(shapes):
    config = Config(model_path=str(SHAPES / "v3-shard"))
    return DraftPolicy(shapes, StepCost(Deployment.resolve(config, weights=False)))


def drive(policy, steps, batch, acceptance, draft_cost):
    """Returns the throughput relative to plain decoding, and how often each depth was drafted."""
    rng = np.random.default_rng(0)
    tokens, seconds, chosen = 0, 0, Counter()
    for _ in range(steps):
        shape = policy.choose(loads := [Load(batch, 1000 * batch)])
        runs = 1 + (rng.random((batch, shape.steps)) < acceptance).cumprod(1).sum(1)
        cost = 1 + draft_cost * shape.steps
        policy.observe_runs(shape, runs)
        policy._cost.observe(shape, loads, cost)
        tokens, seconds = tokens + runs.mean(), seconds + cost
        chosen[shape.steps] += 1
    return tokens / seconds, chosen


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("acceptance, draft_cost", [(0, 0.3), (0.9, 0.1), (0.6, 0.25), (0.7, 1.0)])
def test_the_choice_is_nearly_as_good_as_the_best_fixed_one(batch, acceptance, draft_cost):
    best = max(sum(acceptance**d for d in range(s + 1)) / (1 + draft_cost * s) for s in range(4))
    speed, _ = drive(policy_for(WIDEST.with_narrower()), 3000, batch, acceptance, draft_cost)
    assert speed > 0.95 * best


def test_drafting_comes_back_when_it_pays_again():
    policy = policy_for(WIDEST.with_narrower())
    _, hopeless = drive(policy, 2000, 1, 0, 0.2)
    _, easy = drive(policy, 2000, 1, 1, 0.2)
    assert hopeless[0] > 1900
    assert easy[3] > 1300


def test_each_batch_size_has_its_own_costs():
    policy = policy_for(WIDEST.with_narrower())
    for _ in range(2):
        assert drive(policy, 600, 1, 0.8, 0.05)[1].most_common(1)[0][0] == 3
        assert drive(policy, 600, 128, 0.8, 1.0)[1].most_common(1)[0][0] == 0


def test_a_fixed_shape_stays():
    assert drive(policy_for([WIDEST]), 200, 1, 0, 1)[1] == {3: 200}


@pytest.mark.parametrize(
    "widest", [TreeShape(1, 1, 2), WIDEST, TreeShape(2, 4, 4), TreeShape(5, 4, 16)]
)
def test_narrower_shapes_stay_within_the_flags(widest):
    shapes = widest.with_narrower()
    assert (shapes[0], shapes[-1]) == (PLAIN, widest)
    assert all(
        s.nodes <= min(widest.nodes, s.candidates + 1) and s.window <= widest.window for s in shapes
    )


def test_long_prefills_that_the_fit_misses_leave_a_decodes_time_alone():
    cost, decode = policy_for([PLAIN])._cost, Load(28, 28_000)
    for trees in (8, 64) * 16:
        loads = [Load(trees, 1000 * trees)]
        cost.observe(PLAIN, loads, policy_for([PLAIN])._cost.seconds(PLAIN, loads))
    before, prefill = cost.seconds(PLAIN, [decode]), cost.prefill_seconds(0, 8192)
    for trees, slowness in ((64, 0.9), (28, 1.1)) * 3:
        loads = [Load(trees, 1000 * trees).with_chunk(0, 8192)]
        cost.observe(PLAIN, loads, slowness * (before + prefill))
    assert cost.seconds(PLAIN, [decode]) == pytest.approx(before, rel=0.1)
