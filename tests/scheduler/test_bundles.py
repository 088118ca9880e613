"""Rows that share a prefix are bundled. The simulated device checks that they do share it."""

import random

import pytest

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.runner.startup.memory import capacity_for
from rorqual.scheduler import shared_prefixes
from tests.data import FIXTURES, SHAPES
from tests.local import fixed_tree
from tests.scheduler.simulation import VOCAB, Simulation, continuation


@pytest.fixture(autouse=True)
def short_prefixes_pay(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "_MARK_TOKENS", 7)
    monkeypatch.setattr(shared_prefixes, "_BUNDLE_COST", 0)
    monkeypatch.setattr(shared_prefixes, "_LEAST_SAVING", 8)


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


def bundled(prompts, tree=None, queries_per_key=16, salts=None):
    """Each bundle's requests and shared tokens, once all the requests decode."""
    simulation = Simulation(rows=16, queries_per_key=queries_per_key, **fixed_tree(tree))
    for prompt, salt in zip(prompts, salts or [None] * len(prompts)):
        simulation.submit(prompt, 40, cache_salt=salt)
    simulation.run(until=lambda: all(len(reply.tokens) > 4 for reply in simulation.replies))
    [plan], [group] = simulation.plans[-1].groups, simulation.scheduler.groups
    ids = group.rows.request_ids[plan.tree_rows].tolist()
    return sorted((sorted(ids[first : first + n]), 4 * pages) for first, n, pages in plan.bundles)


def test_each_bundle_takes_the_longest_prefix_that_its_rows_share():
    system, first, second = text(16, 0), text(64, 1), text(40, 2)
    sessions = [first, second, [], first, second, first, first, second]
    prompts = [system + session + text(9, 10 + i) for i, session in enumerate(sessions)]
    assert bundled([*prompts, text(90, 3)]) == [([0, 3, 5, 6], 80), ([1, 4, 7], 56)]


def test_a_bundle_holds_as_many_trees_as_fill_a_block_of_queries():
    prompts = [text(64, 0) + text(9, i) for i in range(1, 9)]
    assert [len(ids) for ids, _ in bundled(prompts)] == [4, 4]
    assert [len(ids) for ids, _ in bundled(prompts, queries_per_key=8)] == [8]


def test_nothing_is_bundled_where_it_would_not_pay():
    pair = [text(64, 0) + text(9, i) for i in (1, 2)]
    four = [text(64, 0) + text(9, i) for i in range(1, 5)]
    assert bundled(pair) == [([0, 1], 64)]
    assert bundled(pair, tree="1/1/2") == []  # it would compute for four trees
    assert bundled(four, tree="2/1/3") == [([0, 1, 2, 3], 56)]  # a draft gives up a page
    assert bundled(four, tree="3/1/4") == []  # each fills a block of queries by itself
    assert bundled([text(8, 0) + text(60, i) for i in (1, 2)]) == []
    assert bundled(pair, salts=["ours", "theirs"]) == []
    assert bundled(pair, queries_per_key=0) == []


@pytest.mark.parametrize("seed", range(6))
def test_bundles_stay_true_through_arrivals_aborts_and_preemption(seed):
    rng = random.Random(seed)
    options = {"host_pages": 40 * (seed % 2), "page_size": rng.choice([1, 3, 4, 8])}
    options |= fixed_tree(rng.choice([None, "1/1/2"]))
    pages = 260 // options["page_size"]
    simulation = Simulation(pages=pages, seed=seed, queries_per_key=16, **options)
    for index in range(40):
        prompt = text(24, rng.randrange(2)) + text(rng.choice([0, 20]), 5) + text(3, index % 9)
        simulation.submit(prompt, rng.randint(1, 50))
        for _ in range(rng.randrange(4)):
            simulation.turn()
        if rng.random() < 0.2:
            simulation.scheduler.abort(rng.randint(0, index))
    simulation.run()
    for request, reply in zip(simulation.requests, simulation.replies):
        assert reply.tokens == continuation(request)[: len(reply.tokens)]
    bundling = [plan for plan in simulation.plans if plan.groups[0].bundles]
    assert len(bundling) > 10
    assert all(simulation.capacity.may_bundle(plan.shape) for plan in bundling)


@pytest.mark.parametrize(
    "model, options, queries",
    [
        (SHAPES / "deepseek-v3", {}, 16),
        (SHAPES / "deepseek-v3", {"dp_size": 4, "enable_dp_attention": True}, 64),
        (SHAPES / "deepseek-v3", {"enable_deterministic_inference": True}, 0),
        (SHAPES / "deepseek-v3", {"disable_radix_cache": True}, 0),
        (FIXTURES / "models" / "DeepSeek-V3.2", {}, 0),
    ],
)
def test_the_queries_that_a_deployment_may_bundle(model, options, queries):
    config = Config.of(model_path=str(model), tp_size=8, **options)
    deployment = Deployment.resolve(config, weights=False)
    assert capacity_for(deployment, 100_000).queries_per_key == queries
    assert capacity_for(deployment, 100_000, on_gpu=False).queries_per_key == 0
