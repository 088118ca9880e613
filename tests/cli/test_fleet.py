"""`rorqual plan`, given traffic."""

import heapq
import json
import random
from collections import Counter
from functools import cache
from pathlib import Path
from statistics import mean

import pytest

from benchmarks import fleet_error
from rorqual.cli.main import main
from rorqual.config.gpus import GPUS
from rorqual.config.model import ModelConfig
from rorqual.config.tree_shape import PLAIN, TreeShape
from rorqual.planning import fleet, servers
from rorqual.planning.floors import Floors
from rorqual.planning.step_times import StepTimes, _mean_greatest
from tests.data import POCKET, SHAPES

V3 = f"--model {SHAPES / 'deepseek-v3'} --gpu h100"
TRAFFIC = f"{V3} --requests-per-second 1000 --input-tokens 2000 --output-tokens 1000"
EP32 = "--tp 32 --dp 32 --enable-dp-attention --moe-a2a-backend deepep --nnodes 4"


@pytest.fixture(autouse=True, scope="module")
def shares_built_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(servers, "heaviest_share", cache(servers.heaviest_share))
        yield


@pytest.fixture
def plan(capsys):
    def run(flags):
        assert main(["plan", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_fleet_carries_the_traffic_within_the_limits_and_has_no_server_to_spare(plan):
    planned = plan(f"{TRAFFIC} {EP32} --cached-fraction 0.25 --tpot-ms 45 --utilisation 0.7")
    for role, tokens, limit in (("prefill", 1500, 2000), ("decode", 1000, 45)):
        pool = planned[role]
        assert pool["gpus"] == 8 * pool["nodes"] == 32 * pool["servers"]
        assert pool["latency_ms"] <= limit
        each = 0.7 * 32 * pool["most_tokens_per_gpu"]
        assert (pool["servers"] - 1) * each < 1000 * tokens <= pool["servers"] * each
        assert pool["kv_handed_over"] * pool["gpus"] == pytest.approx(1000 * 2000 * 62 * 1152)


def test_a_prefill_gpus_links_carry_what_its_tokens_need(plan):
    """A token reaches 7.2 of 32 ranks, with 7.5 KB out and 14.3 back; 24 are on other nodes."""
    pool = plan(f"{TRAFFIC} {EP32}")["prefill"]
    to_each_rank = 1000 * 2000 / pool["gpus"] * 58 * 7.18 * 21_824 / 32
    assert pool["sent_between_nodes"] == pytest.approx(24 * to_each_rank, rel=0.01)
    assert pool["sent_within_node"] == pytest.approx(7 * to_each_rank, rel=0.01)


@pytest.mark.parametrize(
    ("role", "easier", "harder"),
    [
        ("decode", "--tpot-ms 100", "--tpot-ms 35"),
        ("decode", "--tpot-ms 35 --accept-length 2.5", "--tpot-ms 35"),
        ("decode", "--tpot-ms 200 --kv-cache-dtype fp8_e4m3", "--tpot-ms 200"),
        ("prefill", "--cached-fraction 0.9", ""),
        ("prefill", "--utilisation 0.999", "--utilisation 0.999 --ttft-ms 635"),
    ],
)
def test_harder_traffic_needs_more_gpus(plan, role, easier, harder):
    few, many = (
        plan(f"{TRAFFIC} {EP32} --requests-per-second 4000 {flags}")[role]["gpus"]
        for flags in (easier, harder)
    )
    assert few < many


def test_without_tp_each_role_gets_a_layout_of_its_own_that_can_be_launched(plan):
    chosen, fixed = plan(TRAFFIC), plan(f"{TRAFFIC} {EP32}")
    assert chosen["prefill"]["flags"] != chosen["decode"]["flags"]
    for role in ("prefill", "decode"):
        assert chosen[role]["gpus"] <= fixed[role]["gpus"]
        assert plan(f"{TRAFFIC} {chosen[role]['flags']}")[role]["gpus"] == chosen[role]["gpus"]


def test_a_small_model_shares_nodes_and_the_table_gives_the_error(capsys):
    flags = "--gpu h100 --requests-per-second 1 --input-tokens 1 --output-tokens 1"
    assert main(["plan", "--model", str(POCKET), *flags.split()]) == 0
    text = capsys.readouterr().out
    assert "Prefill  --tp 1\n" in text and "-34% to +7% on 32 to 144 GPUs" in text


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (f"{V3} --ttft-ms 5 --input-tokens 9", "needs --requests-per-second, --output-tokens too"),
        (f"{TRAFFIC} --requests-per-second nan", "--requests-per-second must be from"),
        (f"{TRAFFIC} --output-tokens 0", "--output-tokens must be from"),
        (f"{TRAFFIC} --cached-fraction 1", "--cached-fraction must be"),
        (f"{TRAFFIC} --utilisation 1", "--utilisation must be below 1"),
        (f"{TRAFFIC} --accept-length 5", "over the 4 that a step can give"),
        (f"{TRAFFIC} --dp 2", "the plan counts the replicas"),
        (f"{TRAFFIC} --tp 8", "does not fit at --tp 8"),
        (f"{TRAFFIC} {EP32} --input-tokens 200000", "a server holds 163,840"),
        (f"{TRAFFIC} {EP32} --tpot-ms 2", "no layout meets --tpot-ms 2: the quickest, --tp 32"),
        (f"{TRAFFIC} {EP32} --ttft-ms 20", "no layout meets --ttft-ms 20"),
    ],
    ids=lambda text: text.split()[-2] if "--model" in text else "",
)
def test_what_cannot_be_planned_is_refused(flags, problem, capsys):
    assert main(["plan", *flags.split()]) == 1
    assert problem in capsys.readouterr().err


@pytest.mark.parametrize(("lanes", "load"), [(1, 0.5), (4, 0.8), (16, 0.9)])
def test_the_wait_is_that_of_a_simulated_queue(lanes, load):
    rng, free_at, now, waits = random.Random(0), [0.0] * lanes, 0.0, []
    for _ in range(100_000):
        now += rng.expovariate(load * lanes)
        start = max(now, free_at[0])
        heapq.heapreplace(free_at, start + 1)
        waits.append(start - now)
    assert fleet._mean_wait(lanes, load) == pytest.approx(sum(waits) / len(waits), rel=0.15)


@pytest.mark.parametrize("model", ["v3-shard", "v32-shard"])
def test_chunks_do_the_products_of_the_whole_prompt(model):
    floors = Floors(ModelConfig.load(SHAPES / model))
    whole, chunks = floors.prefill(1, 65536), floors.prefill(1, 32768)
    chunks += floors.prefill(1, 32768, cached=32768)
    assert chunks.wide_flops == pytest.approx(whole.wide_flops, rel=1e-5)  # but for a row of logits
    assert chunks.fp8_flops == pytest.approx(whole.fp8_flops)


@pytest.mark.parametrize(
    ("model", "batch", "context", "shape", "ours", "sglangs"),
    [
        ("v3-shard", 1, 384, PLAIN, 1.81, 3.84),
        ("v3-shard", 8, 1152, PLAIN, 4.74, 6.60),
        ("v3-shard", 32, 1152, PLAIN, 10.72, 12.93),
        ("v3-shard", 128, 1152, PLAIN, 17.25, 19.05),
        ("v3-shard", 1, 384, TreeShape(3, 1, 4), 3.75, 5.95),  # without its wait for the host
        ("v3-shard", 32, 1152, TreeShape(3, 1, 4), 17.85, 20.95),
        ("v3-shard", 1, 8192, None, 106, 124),
        ("v2-lite", 1, 384, PLAIN, 2.17, 3.71),
        ("v2-lite", 32, 1152, PLAIN, 11.08, 12.50),
        ("v2-lite", 128, 1152, PLAIN, 13.33, 14.72),
        ("v2-lite", 1, 8192, None, 92, 100),
    ],
)
def test_step_times_follow_those_measured_on_an_h100(model, batch, context, shape, ours, sglangs):
    def milliseconds(**kernels):
        times = StepTimes(Floors(ModelConfig.load(SHAPES / model)), GPUS["h100"], **kernels)
        step = times.decode(batch, context, shape) if shape else times.prefill(batch, context)
        return 1e3 * step.seconds

    assert milliseconds() == pytest.approx(ours, rel=0.11)
    theirs = milliseconds(layer_seconds=fleet_error.PEER_LAYER_SECONDS)
    assert theirs == pytest.approx(sglangs, rel=0.11 if shape else 0.2)


@pytest.mark.parametrize(("ranks", "tokens"), [(4, 4), (16, 32), (64, 64), (8, 1024)])
def test_the_busiest_rank_reads_as_many_experts_as_under_simulated_routing(ranks, tokens):
    rng, most = random.Random(0), []
    for _ in range(200):
        hit = {expert for _ in range(tokens) for expert in rng.sample(range(256), 8)}
        most.append(max(Counter(expert % ranks for expert in hit).values()))
    chance = Floors(fleet_error.V3).experts_hit(tokens) / 256
    assert _mean_greatest(ranks, 256 // ranks, chance) == pytest.approx(mean(most), rel=0.05)


def test_the_errors_that_are_shown_are_todays():
    wide, narrow = (
        [round(row.error(), 2) for row in fleet_error.PUBLISHED if (row.ranks >= 32) == is_wide]
        for is_wide in (True, False)
    )
    assert list(fleet.ERRORS.values()) == [(min(errors), max(errors)) for errors in (wide, narrow)]
    assert fleet_error.table() in (Path(__file__).parents[2] / "docs/fleet.md").read_text()
