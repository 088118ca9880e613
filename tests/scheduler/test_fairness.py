import random

import pytest

from rorqual.scheduler.scheduler import PREFILL_BESIDE_DECODES
from tests.local import fixed_tree
from tests.scheduler.simulation import Device, Simulation

PLAIN = fixed_tree(None)


def prefill_tokens(plan):
    return sum(len(chunk.tokens) for group in plan.groups for chunk in group.chunks)


def test_a_stream_goes_on_beside_a_long_prompt(monkeypatch):
    monkeypatch.setattr(Device, "entry", lambda *_: 0)  # quadratic in the length
    simulation = Simulation(pages=1024, page_size=64, step_tokens=16384, **PLAIN)
    stream = simulation.submit([1], 100)
    simulation.run(until=lambda: stream.tokens)
    long = simulation.submit([2] * 32_000, 1)
    simulation.run(until=lambda: long.finish)
    mixed = [plan for plan in simulation.plans[1:] if prefill_tokens(plan)]
    assert max(map(prefill_tokens, mixed)) == PREFILL_BESIDE_DECODES
    assert all(len(plan.groups[0].tree_rows) == 1 for plan in mixed)


def test_short_prompts_pass_a_long_one_that_still_advances():
    simulation = Simulation(rows=32, step_tokens=16, **PLAIN)
    long = simulation.submit([1] * 400, 1)
    short = [simulation.submit([2 + index % 5, index // 5, 3, 4], 1) for index in range(10)]
    simulation.run(until=lambda: all(reply.finish for reply in short))
    assert not long.finish
    assert all(any(chunk.row == 1 for chunk in p.groups[0].chunks) for p in simulation.plans)


def test_small_requests_do_not_starve_one_that_needs_the_whole_pool():
    simulation = Simulation(pages=32, **PLAIN)
    simulation.submit([1] * 8, 20)
    simulation.turn()
    large = simulation.submit([2] * 120, 2)
    for _ in range(40):
        simulation.submit([3] * 8, 20)
        simulation.turn()
    assert large.finish


@pytest.mark.parametrize("tree", [None, "3/2/6"])
@pytest.mark.parametrize("limit", [{"rows": 4}, {"rows": 64, "pages": 40}], ids=["rows", "pages"])
def test_an_online_request_displaces_background_ones_whenever_it_comes(limit, tree):
    simulation, rng = Simulation(**limit, **fixed_tree(tree)), random.Random(0)
    lines = [simulation.submit([i % 7] * 21, 60, background=True) for i in range(80)]
    for _ in range(50):
        for _ in range(rng.randrange(8)):
            simulation.turn()
        online = simulation.submit([rng.randrange(7)] * rng.randint(1, 30), 1)
        assert simulation.run(until=lambda online=online: online.tokens) == 2
    assert simulation.scheduler.stats()[0].waiting
    simulation.run()
    assert all(len(line.tokens) == 60 for line in lines)
    assert any(line.preemptions for line in lines)


def test_choices_of_one_prompt_compute_it_once():
    simulation = Simulation(step_tokens=1000)
    replies = [simulation.submit([1, 2, 3] * 27, 2) for _ in range(4)]
    simulation.run()
    assert [reply.cached_tokens for reply in replies] == [0, 80, 80, 80]


def test_a_request_goes_to_the_group_with_its_prefix_unless_that_overloads_it():
    simulation = Simulation(tp_size=2, dp_size=2, enable_dp_attention=True)
    simulation.submit([1] * 41, 1, group=1)
    simulation.run()
    simulation.submit([1] * 45, 1)
    assert [stats.waiting for stats in simulation.scheduler.stats()] == [0, 1]
    for _ in range(39):
        simulation.submit([1] * 45, 1)
    assert all(16 <= stats.waiting <= 24 for stats in simulation.scheduler.stats())
