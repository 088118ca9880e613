"""Copying experts between real Gloo ranks, for one layer and under a server."""

import pytest
import torch

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.errors import ConfigError
from rorqual.models.layers.feed_forward import with_redundant_slots
from rorqual.models.loading.sources import Source
from rorqual.ops.checks.trial import relative_error
from rorqual.ops.cpu.invariant import InvariantOps
from rorqual.ops.runtime.platform import Platform
from rorqual.parallel.all_to_all import run_spread
from rorqual.runner.balancer import Balancer
from rorqual.runner.startup.layout_advice import heaviest_share
from tests.data import POCKET
from tests.golden import check_golden, server_info, total
from tests.parallel.test_all_to_all import HIDDEN, share_of, v3, whole_layer
from tests.parallel.threads import CPU, ranks_in_threads
from tests.serving import eventually, serve
from tests.supervisor.faults import faults

RANKS, TOKENS, PERIOD = 5, 16, 2


class Counting(InvariantOps):
    """Notes how many picks of routed experts reach this rank in each step."""

    def __init__(self):
        self.picks = []

    def run_parcels(self, parcels, layer, most):
        self.picks.append(len(parcels) - TOKENS)  # its own tokens' picks of the shared expert
        return super().run_parcels(parcels, layer, most)


@pytest.mark.parametrize(
    ("by_pick", "padded"), [(True, False), pytest.param(False, True, marks=pytest.mark.slow)]
)
def test_the_load_evens_out_and_follows_the_traffic_but_the_results_stay(by_pick, padded):
    random, whole = whole_layer(torch.bfloat16, torch.float8_e4m3fn)
    topics = random.normal(2, 1, HIDDEN) + random.normal(2, TOKENS, HIDDEN) / 4
    live, steps = torch.ones(TOKENS, dtype=torch.bool), 2 * (PERIOD + 1) + 1

    def serve_each_topic(world):
        source, ops = Source(None, CPU, torch.bfloat16, torch.float8_e4m3fn), Counting()
        layer = with_redundant_slots(share_of(whole, world.part, by_pick), source, 2)
        balancer, results = Balancer([layer], world, PERIOD), []
        for x in topics.repeat_interleave(steps, 0):
            results.append(run_spread(ops, world, layer, x, live, [TOKENS] * RANKS, padded=padded))
            balancer.after_step()
        return torch.stack(results), torch.tensor(ops.picks), balancer.balance

    with ranks_in_threads(RANKS) as on_each:
        results, picks, balances = zip(*on_each(serve_each_topic))
    assert len(set(balances)) == 1 and balances[0].copies > RANKS
    for topic in torch.stack(results, 1).unflatten(0, (2, steps)):
        for later in topic[1:]:
            assert relative_error(later, topic[0]) <= (0 if by_pick else 4e-3)
    if by_pick:
        picks = torch.stack(picks, 1).float()
        for topic in (picks.amax(1) / picks.mean(1)).view(2, steps):
            assert topic[0] > 2 and topic[-1] < 1.3


@pytest.mark.slow
def test_a_rank_killed_while_it_is_sent_an_expert_changes_no_token(tmp_path):
    flags = "--device cpu --tp 2 --enable-eplb --eplb-rebalance-num-iterations 3"
    flags += " --context-length 512 --standby-workers off"
    rows = ["chat-0", "math-0", "code-3", "code-4"]
    with serve(*flags.split(), env=faults("mid_copy", tmp_path)) as server:
        check_golden(server, rows)
        assert total(server, "expert_copies_total") and total(server, "expert_imbalance") >= 1
        (tmp_path / "copy").touch()
        eventually(lambda: check_golden(server, rows) or not (tmp_path / "copy").exists())
        check_golden(server, rows)
        assert server_info(server)["restarts"] == 1 and "weights that were kept" in server.log()
        assert total(server, "expert_copies_total")


@pytest.mark.parametrize(
    ("options", "slots"),
    [({"enable_eplb": True}, 1), ({"ep_num_redundant_experts": 33}, 2)],
)
def test_redundant_slots_count_as_weights(options, slots):
    plain, balanced = (
        heaviest_share(v3(32, **more), Platform.named("sm90")).weight_bytes
        for more in ({}, options)
    )
    expert = 3 * 7168 * 2048
    assert balanced - plain == 59 * slots * (expert + 4 * expert // 128**2)


@pytest.mark.parametrize(("count", "problem"), [(-1, "negative"), (1000, "every expert on every")])
def test_an_impossible_number_of_copies_is_refused(count, problem):
    with pytest.raises(ConfigError, match=problem):
        config = Config(model_path=str(POCKET), tp_size=2, ep_num_redundant_experts=count)
        Deployment.resolve(config)
