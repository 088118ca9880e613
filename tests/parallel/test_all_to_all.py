"""One layer of experts, spread over real Gloo ranks."""

from dataclasses import replace

import pytest
import torch

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.errors import ConfigError
from rorqual.ops.batch import Activation
from rorqual.ops.checks.trial import relative_error
from rorqual.ops.checks.weights import RandomWeights
from rorqual.ops.cpu.invariant import InvariantOps
from rorqual.ops.interface import Ops
from rorqual.ops.parcels.types import SpreadMoe, home_addresses
from rorqual.parallel.all_to_all import run_spread
from rorqual.planning.traffic import layer_collectives
from rorqual.protocol.buckets import Buckets, uses_graphs
from rorqual.runner.startup.memory import capacity_for
from tests.data import POCKET, SHAPES
from tests.local import fixed_tree
from tests.parallel.threads import CPU, ranks_in_threads

HIDDEN, EXPERTS, TOP_K = 256, 16, 2


@pytest.fixture(scope="module")
def on_ranks():
    with ranks_in_threads(3) as on_each:
        yield on_each


def whole_layer(dtype=torch.float32, fp8=None):
    random = RandomWeights(CPU, dtype, fp8, torch.Generator().manual_seed(0))
    return random, random.moe(random.router(HIDDEN, EXPERTS, TOP_K, groups=2), 128, 1)


def share_of(whole, part, by_pick=False):
    held = part.of(EXPERTS)
    experts = whole.experts.map(lambda stack: stack[[*held, EXPERTS]])
    local = replace(whole, experts=experts, held=held, shared_tokens=part)
    addresses = torch.tensor(home_addresses(local, part), dtype=torch.int32)[:, None]
    return SpreadMoe(local, part, addresses, by_pick)


def run(on_ranks, whole, x, live, counts, *, padded, by_pick=False, ops=Ops):
    def rank(world):
        ours = (tensor.split(counts)[world.part.index] for tensor in (x, live))
        layer = share_of(whole, world.part, by_pick)
        return run_spread(ops(), world, layer, *ours, counts, padded=padded)

    return torch.cat(on_ranks(rank))


@pytest.mark.parametrize("by_pick", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fp8", "tolerance"),
    [(torch.float32, None, 1e-6), (torch.bfloat16, torch.float8_e4m3fn, 4e-3)],
)
def test_it_gives_what_one_rank_gives(on_ranks, dtype, fp8, tolerance, by_pick):
    """In FP8 the tolerance is that of one more rounding to bfloat16: dispatch loses nothing."""
    random, whole = whole_layer(dtype, fp8)
    x, live, counts = random.normal(31, HIDDEN), torch.arange(31) % 7 != 0, [1, 25, 5]
    x[~live] = torch.nan
    padded, exact = (
        run(on_ranks, whole, x, live, counts, padded=padded, by_pick=by_pick)
        for padded in (True, False)
    )
    assert torch.equal(padded, exact)
    assert relative_error(exact, Ops.moe(Activation(x), whole, live)) < tolerance


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("is_live", [True, False], ids=["all to one expert", "all padding"])
def test_no_routing_is_too_lopsided(on_ranks, padded, is_live):
    random, whole = whole_layer()
    x, live = random.normal(1, HIDDEN).repeat(30, 1), torch.full((30,), is_live)
    got = run(on_ranks, whole, x, live, [10, 10, 10], padded=padded, ops=InvariantOps)
    torch.testing.assert_close(got, Ops.moe(Activation(x), whole, live))


def test_by_pick_a_token_gets_the_same_bits_on_any_rank(on_ranks):
    random, whole = whole_layer(torch.bfloat16, torch.float8_e4m3fn)
    x, live = random.normal(12, HIDDEN), torch.ones(12, dtype=torch.bool)

    def is_invariant(by_pick):
        first, second = (
            run(on_ranks, whole, x, live, counts, padded=False, by_pick=by_pick, ops=InvariantOps)
            for counts in ([10, 1, 1], [1, 1, 10])
        )
        return torch.equal(first, second)

    assert is_invariant(by_pick=True)
    assert not is_invariant(by_pick=False)


@pytest.mark.parametrize("ranks, padded", [(4, False), (16, False), (4, True), (8, True)])
def test_a_token_travels_to_every_rank_if_padded_and_otherwise_only_to_its_experts(ranks, padded):
    (random, whole), tokens = whole_layer(torch.bfloat16, torch.float8_e4m3fn), 32
    x, live = random.normal(ranks, tokens, HIDDEN), torch.ones(tokens, dtype=torch.bool)

    def bytes_sent(world):
        exchange, sizes, index = world.all_to_all_uneven, [], world.part.index

        def counting(rows, sent, received):
            sizes.append((sum(sent) - sent[index]) * rows.shape[1] * rows.itemsize)
            return exchange(rows, sent, received)

        world.all_to_all_uneven = counting
        layer = share_of(whole, world.part)
        run_spread(Ops(), world, layer, x[index], live, [tokens] * ranks, padded=padded)
        return sum(sizes)

    with ranks_in_threads(ranks) as on_each:
        mean = sum(on_each(bytes_sent)) / ranks
    one_trip = HIDDEN + 48 + 2 * HIDDEN  # out in FP8, with scales and picks; back in bfloat16
    trips = mean / (tokens * one_trip)
    assert trips == ranks - 1 if padded else 0.6 * TOP_K < trips <= TOP_K


def v3(ranks, heads=1, **options):
    options |= {"tp_size": ranks, "dp_size": ranks // heads, "enable_dp_attention": True}
    config = Config(model_path=str(SHAPES / "deepseek-v3"), moe_a2a_backend="deepep", **options)
    return Deployment.resolve(config, weights=False)


def test_plan_counts_traffic_that_grows_only_with_padding():
    def sent(ranks, mode):
        deployment = v3(ranks, deepep_mode=mode)
        calls = layer_collectives(deployment.model, deployment.layout, 128, moe=True)
        return sum(call.sent for call in calls)

    assert sent(256, "normal") < 1.2 * sent(32, "normal")
    assert sent(256, "low_latency") > 8 * sent(32, "low_latency")


@pytest.mark.parametrize("by_pick", [False, True])
@pytest.mark.parametrize("ranks, heads", [(8, 1), (8, 8), (32, 4), (72, 1), (128, 1), (256, 1)])
def test_by_default_a_ranks_traffic_has_a_bound_that_the_ranks_do_not_move(ranks, heads, by_pick):
    nodes = {"nnodes": ranks // 8, "dist_init_addr": "localhost:1"}
    deployment = v3(ranks, heads, enable_deterministic_inference=by_pick, **nodes)
    for tokens in (*range(1, 70), 127, 128, 512, 513, 4096, 4097):
        calls = layer_collectives(deployment.model, deployment.layout, tokens, moe=True)
        trips = sum(call.sent for call in calls if call.method == "all_to_all") / 21_824
        assert trips <= max(4096 if ranks == 8 else 1024, 8 * -(-tokens // heads))


@pytest.mark.parametrize("shape", [None, "3/1/4", "2/8/4", "4/8/16"])
@pytest.mark.parametrize("ranks", [8, 128])
def test_no_graph_holds_a_pass_that_waits_for_the_routing(ranks, shape):
    deployment = v3(ranks, **fixed_tree(shape))
    tree, most = deployment.tree, deployment.layout.all_to_all.padded_tokens
    buckets = Buckets(deployment, capacity_for(deployment, 1 << 20)).all
    sizes = [max(each.tokens, each.trees * max(tree.nodes, tree.topk)) for each in buckets]
    assert most / 2 < max(sizes) <= most
    assert uses_graphs(deployment)
    assert not uses_graphs(v3(ranks, deepep_mode="normal"))


def test_padding_stays_within_its_limit_on_many_ranks_even_if_no_tree_then_has_a_graph():
    deployment = v3(64, nnodes=8, dist_init_addr="localhost:1", **fixed_tree("4/8/64"))
    assert deployment.layout.all_to_all.padded_tokens * 64 == 1024
    assert not uses_graphs(deployment)


def test_more_ranks_than_experts_are_refused():
    options = {"tp_size": 32, "dp_size": 32, "enable_dp_attention": True}
    with pytest.raises(ConfigError, match="all-to-all gives each rank whole experts"):
        Deployment.resolve(Config(model_path=str(POCKET), moe_a2a_backend="deepep", **options))
