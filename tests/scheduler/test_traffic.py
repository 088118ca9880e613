"""What the scheduler promises under load. Times are the simulated GPU's, not this machine's."""

import functools

import numpy as np
import pytest

from tests.local import fixed_tree
from tests.scheduler.traffic import Gpu, Traffic, agents, chat, summary

PLAIN = fixed_tree(None)
DP = {"model": "deepseek-v3", "tp_size": 8, "dp_size": 8, "enable_dp_attention": True}


def start_streams(traffic, count, length):
    streams = [traffic.send(traffic.text(500), length) for _ in range(count)]
    traffic.run(until=lambda: all(len(stream.tokens) > 20 for stream in streams))
    for stream in streams:
        del stream.times[:-1]
    return streams


@functools.cache
def closed_loop(tree, draft_share, acceptance):
    """512 clients with 1,000 tokens in and about 300 out: tokens a second, and graphed share."""
    options = {} if tree == "adaptive" else fixed_tree(tree)
    gpu = Gpu(draft_share=draft_share)
    traffic = Traffic(gpu=gpu, tokens=2_000_000, acceptance=acceptance, **options)

    def client(_=None, least=150):
        traffic.send(traffic.text(1000), int(traffic.rng.integers(least, 450)), then=client)

    for _ in range(512):
        client(least=1)
    traffic.run(until=lambda: len(traffic.replies) > 1024)
    [before] = traffic.scheduler.stats()
    traffic.run(until=lambda: len(traffic.replies) > 2048)
    [after] = traffic.scheduler.stats()

    def gained(name):
        return getattr(after, name) - getattr(before, name)

    speed = gained("generated_tokens_total") / gained("step_seconds_total")
    return speed, gained("graphed_steps_total") / gained("steps_total")


@pytest.mark.slow
@pytest.mark.parametrize("draft_share, acceptance", [(0.7, 0.7), (None, 0.8), (None, 0.3)])
def test_at_512_rows_with_arrivals_steps_are_graphed_and_drafts_adapt(draft_share, acceptance):
    fixed = [closed_loop(f"{n}/1/{n + 1}", draft_share, acceptance)[0] for n in (1, 2, 3)]
    fixed.append(closed_loop(None, None, 0)[0])
    speed, graphed = closed_loop("adaptive", draft_share, acceptance)
    assert speed > 0.95 * max(fixed) > min(fixed)
    assert graphed > 0.9


@pytest.mark.parametrize(
    "gpu, options",
    [
        (Gpu(), {}),
        (Gpu(slowness=2), {}),
        (Gpu(stalls=True), {}),
        pytest.param(Gpu(layers=61, heads=128), {**DP, "rows": 256}, marks=pytest.mark.slow),
        (Gpu(layers=61, heads=128, stalls=True), {**DP, "rows": 32}),
    ],
    ids=["h100", "slower", "slow launches", "dp-attention", "dp-attention with slow launches"],
)
def test_no_stream_waits_250_ms_behind_a_128k_prompt(gpu, options):
    traffic = Traffic(gpu=gpu, acceptance=0.7, **options)
    streams = start_streams(traffic, 16, 20_000)
    long = traffic.send(traffic.text(131_072), 1)
    traffic.run(until=lambda: long.done)
    assert not any(stream.done for stream in streams)
    assert max(max(stream.gaps) for stream in streams) < 0.25


def test_a_long_prompt_beside_streams_takes_less_than_twice_its_time_alone():
    def first_token(streams):
        traffic = Traffic(**PLAIN)
        start_streams(traffic, streams, 20_000)
        long = traffic.send(traffic.text(131_072), 1)
        traffic.run(until=lambda: long.done)
        return long.first

    assert first_token(16) < 2 * first_token(0)


@pytest.mark.parametrize("slowness, target", [(1, 25), (1, 80), (5, 150)])
def test_the_operators_target_bounds_every_gap_and_is_used(slowness, target):
    traffic = Traffic(gpu=Gpu(slowness=slowness), target_gap_ms=target, **PLAIN)
    streams = start_streams(traffic, 8, 3000)
    prompts = [traffic.send(traffic.text(4000), 1) for _ in range(16)]
    traffic.run(until=lambda: all(reply.done for reply in prompts))
    gaps = 1e3 * np.array(streams[0].gaps)
    assert 0.8 * target < np.median(gaps) <= gaps.max() < 1.03 * target


def test_the_target_holds_again_a_few_steps_after_the_device_slows():
    traffic = Traffic(target_gap_ms=100, **PLAIN)
    [stream] = start_streams(traffic, 1, 20_000)
    for slowness in (1, 1.12):
        traffic.gpu.slowness = slowness
        long = traffic.send(traffic.text(60_000), 1)
        del stream.times[:-1]
        traffic.run(until=lambda long=long: long.done)
    assert 0.09 < max(stream.gaps[6:]) < 0.103


def test_prompts_advance_under_a_target_that_decoding_alone_misses():
    traffic = Traffic(target_gap_ms=0.001, **PLAIN)
    [stream] = start_streams(traffic, 1, 3000)
    prompt = traffic.send(traffic.text(2000), 1)
    traffic.run(until=lambda: prompt.done)
    assert len(stream.gaps) < 100


@pytest.mark.parametrize(
    "max_tokens", [pytest.param(None, marks=pytest.mark.slow), 100_000], ids=["stated", "unknown"]
)
def test_long_replies_in_a_tight_pool_are_seldom_prefilled_again(max_tokens):
    traffic = Traffic(tokens=809_664, acceptance=1, **fixed_tree("63/1/64"))  # for fewer steps
    for length in traffic.rng.integers(2000, 14_000, 1000).tolist():
        traffic.send(traffic.text(1000), length, max_tokens=max_tokens)
    used = []
    traffic.run(until=lambda: used.append(traffic.scheduler.stats()[0]))
    assert traffic.prefilled <= 1.2 * 1000 * 1000
    assert np.mean([stats.used_tokens for stats in used if stats.waiting]) > 0.7 * 809_664


def test_short_replies_with_a_large_max_tokens_fill_every_row():
    traffic = Traffic(**PLAIN)
    for length in traffic.rng.integers(50, 400, 1500).tolist():
        traffic.send(traffic.text(200), length, max_tokens=100_000)
    traffic.run(until=lambda: traffic.scheduler.stats()[0].running == 512)
    assert traffic.scheduler.stats()[0].running == 512


def test_a_long_request_joins_the_group_with_room_not_the_one_with_fewest_requests():
    two_groups = {**DP, "dp_size": 2, "rows": 256, "tokens": 200_000}
    traffic = Traffic(**two_groups, **PLAIN)
    running = [traffic.send(traffic.text(120_000), 4000, group=0)]
    running += [traffic.send(traffic.text(100), 4000, group=1) for _ in range(2)]
    traffic.run(until=lambda: all(reply.tokens for reply in running))
    for length in (100_000, 10_000):  # the second would fit in either
        late = traffic.send(traffic.text(length), 50)
        traffic.run(until=lambda late=late: late.tokens)
        assert [stats.running for stats in traffic.scheduler.stats()] == [1, 3]
        traffic.run(until=lambda late=late: late.done)


def test_attention_groups_prefill_long_prompts_side_by_side():
    def last_first_token(prompts):
        traffic = Traffic(gpu=Gpu(layers=61, heads=128), rows=256, **DP, **PLAIN)
        start_streams(traffic, 32, 20_000)
        long = [traffic.send(traffic.text(32_768), 1) for _ in range(prompts)]
        traffic.run(until=lambda: all(reply.done for reply in long))
        return max(reply.first for reply in long)

    assert last_first_token(8) < 4 * last_first_token(1)


@pytest.mark.parametrize("workload, target", [(chat, None), (agents, None), (agents, 40)])
def test_interactive_traffic_keeps_its_gaps_and_the_device_busy(workload, target):
    traffic = Traffic(target_gap_ms=target)
    assert summary(workload(traffic))[2] < (target or 50)
    assert traffic.device_idle == 0


def test_sessions_that_share_a_prompt_decode_faster_than_those_that_do_not():
    def gap(shared):
        traffic = Traffic(**PLAIN)
        system = traffic.text(shared)
        streams = [traffic.send(system + traffic.text(20_000 - shared), 999) for _ in range(16)]
        traffic.run(until=lambda: all(len(stream.tokens) > 20 for stream in streams))
        return np.median(streams[0].gaps[-10:])

    assert gap(16_000) < 0.85 * gap(0)


def test_a_request_that_arrives_early_in_a_step_runs_in_the_next():
    traffic = Traffic(**PLAIN)
    start_streams(traffic, 32, 3000)
    _, step, _ = traffic.steps[-1]
    late = traffic.send(traffic.text(10), 1, delay=step / 2)
    traffic.run(until=lambda: late.done)
    assert late.first < 2 * step
