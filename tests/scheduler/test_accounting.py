import random

import pytest

from rorqual.kv_cache import page_pool
from tests.local import fixed_tree
from tests.scheduler.simulation import POISON, VOCAB, Simulation, continuation, windowed


def random_simulation(rng):
    page_size, groups = rng.choice([1, 2, 4, 16]), rng.choice([1, 1, 2])
    speculation = rng.choice([fixed_tree(None), fixed_tree("3/1/4"), fixed_tree("3/4/6"), {}])
    sharing = rng.random() < 0.85
    host = {"host_pages": rng.choice([3, 400 // page_size])}
    return Simulation(
        rows=rng.choice([1, 3, 12]),
        pages=rng.choice([96, 160, 2048]) // page_size,
        page_size=page_size,
        step_tokens=rng.choice([1, 5, 16, 200]),
        seed=rng.random(),
        stall_rate=rng.choice([0, 0.1]),
        disable_radix_cache=not sharing,
        schedule_conservativeness=rng.choice([0, 0, 1]),
        tp_size=groups,
        dp_size=groups,
        enable_dp_attention=True,
        **rng.choice([{}, host, host, {"cache": windowed(5)}, {"cache": windowed(1, 20)}]),
        **speculation,
    )


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 60))]
)
def test_no_page_or_row_is_lost_or_shared_wrongly(seed, monkeypatch):
    monkeypatch.setattr(page_pool, "_LEAST_BORROWED", 1)
    rng = random.Random(seed)
    simulation = random_simulation(rng)
    stems = [[rng.randrange(VOCAB) for _ in range(40)] for _ in range(3)]
    aborted = set()
    for _ in range(120):
        if rng.random() < 0.35:
            tail = [rng.randrange(VOCAB) for _ in range(rng.randint(1, 6))]
            simulation.submit(
                rng.choice(stems)[: rng.randint(0, 40)] + tail + [POISON] * (rng.random() < 0.05),
                rng.randint(0, 35),
                stop_token_ids=frozenset(rng.sample(range(VOCAB), rng.choice([0, 0, 1]))),
                background=rng.random() < 0.3,
                priority=rng.choice([0, 0, 1, -(2**31), 2**31 - 1]),
                cache_salt=rng.choice([None, None, None, "", "a"]),
                group=rng.choice([None, None, 0]),
            )
        if simulation.requests and rng.random() < 0.08:
            aborted.add(victim := rng.choice(simulation.requests[-6:]).id)
            simulation.scheduler.abort(victim)
        if rng.random() < 0.7:
            simulation.turn()
    simulation.run()

    for request, reply in zip(simulation.requests, simulation.replies):
        if reply.finish.reason == "abort":
            assert request.id in aborted
            assert reply.tokens == continuation(request)[: len(reply.tokens)]
        elif request.prompt[-1] == POISON:
            assert (reply.finish.reason, reply.tokens) == ("error", [])
        else:
            assert reply.tokens == continuation(request)
            stopped = reply.tokens and reply.tokens[-1] in request.stop_token_ids
            assert reply.finish.reason == ("stop" if stopped else "length")
    stats = simulation.scheduler.stats()
    assert all(group.used_tokens == group.running == group.waiting == 0 for group in stats)
    assert sum(g.generated_tokens_total for g in stats) == sum(
        len(r.tokens) for r in simulation.replies
    )
    assert simulation.scheduler.flush_cache()
    assert all(g.cached_tokens == g.host_tokens == 0 for g in simulation.scheduler.stats())
    assert all(host.index.available == host.index.total for host in simulation.scheduler._hosts)


@pytest.mark.parametrize(
    "tree, agreed, salt, start",
    [
        (None, 100, None, 100),
        ("1/1/2", 100, None, 99),  # the draft's last entry was made with the token that differs
        ("1/1/2", 128, None, 127),
        (None, 79, None, 64),  # too few to copy a page for
        (None, 50, None, 0),
        (None, 100, "theirs", 0),
    ],
)
def test_a_prompt_that_parts_within_a_cached_page_copies_it(tree, agreed, salt, start):
    simulation, first = Simulation(page_size=64, **fixed_tree(tree)), [1] * 200
    simulation.submit(first, 1)
    simulation.run()
    reply = simulation.submit(first[:agreed] + [2] * 9, 5, cache_salt=salt)
    simulation.plans.clear()
    simulation.run()
    assert simulation.plans[0].groups[0].chunks[0].start == start
    assert reply.cached_tokens == start // 64 * 64
    assert reply.tokens == continuation(simulation.requests[1])


def test_requests_that_outgrow_the_pool_together_all_finish():
    simulation = Simulation(
        rows=12, pages=128, page_size=16, step_tokens=512, schedule_conservativeness=0
    )
    replies = [simulation.submit([index % VOCAB] * (20 + index), 480) for index in range(12)]
    simulation.run()
    assert [r.tokens for r in replies] == [continuation(q) for q in simulation.requests]
    assert any(reply.preemptions for reply in replies)


def test_the_audit_notices_a_lost_page():
    simulation = Simulation()
    simulation.submit([1] * 9, 50)
    simulation.turn()
    [sequence] = simulation.scheduler.groups[0].rows.holders.values()
    sequence.lease.pages.pop()
    with pytest.raises(AssertionError, match="lost"):
        simulation.scheduler.groups[0].pool.audit([sequence.lease])


def test_a_request_that_cannot_fit_is_answered():
    simulation = Simulation(pages=16)
    replies = [simulation.submit([1] * 60, 60), simulation.submit([], 1)]
    simulation.run()
    assert [reply.finish.reason for reply in replies] == ["error", "error"]
