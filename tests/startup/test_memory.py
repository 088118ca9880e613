"""Start-up's own sizing and captures at DeepSeek-V3's widths, on a simulated GPU."""

from dataclasses import replace
from itertools import count

import msgspec
import pytest

from rorqual.config.deployment import Deployment
from rorqual.config.history import History
from rorqual.config.options import Config
from rorqual.errors import ConfigError
from rorqual.models.build import META
from rorqual.ops.runtime.platform import Platform
from rorqual.parallel.comm import Comm, Communicator
from rorqual.runner.startup import gpu_start
from rorqual.runner.startup.start import Startup
from rorqual.runner.startup.warmup import LARGEST, WarmupPlans, run_alone
from rorqual.runner.startup.workspace import MARGIN, Workspace
from tests.data import SHAPES

simulated = pytest.importorskip("tests.startup.simulated_gpu")
GIB, MIB, SimulatedGpu = simulated.GIB, simulated.MIB, simulated.SimulatedGpu

SMALL = {"max_running_requests": 4, "chunked_prefill_size": 32, "speculative_algorithm": "NONE"}


def v3(**options):
    """Three layers, since a step's temporaries do not grow with more."""
    path = str(SHAPES / "deepseek-v3")
    config = Config.of(
        model_path=path, tp_size=8, load_format="dummy", skip_tokenizer_init=True, **options
    )
    deployment = Deployment.resolve(config)
    model = msgspec.structs.replace(deployment.model, num_hidden_layers=3, first_k_dense_replace=1)
    return replace(deployment, model=model)


def start(deployment, gpu, progress=lambda text: None, **history):
    with gpu.installed():
        comm = Comm.unconnected(deployment.layout.rank(0))
        return Startup(deployment, comm, META, progress, history=History(**history)).run()


@pytest.mark.parametrize(
    "options",
    [
        {"disable_adaptive_speculation": True},
        pytest.param({"dp_size": 8, "enable_dp_attention": True}, marks=pytest.mark.slow),
        pytest.param({"speculative_algorithm": "NONE"}, marks=pytest.mark.slow),
    ],
    ids=["tp 8", "dp attention", "no speculation"],
)
def test_r1_captures_every_graph_at_the_first_try_and_as_planned(options, caplog):
    deployment, gpu = v3(**options), SimulatedGpu(60 * GIB)
    runner, measured = start(deployment, gpu)
    planned = Workspace.estimated(deployment, runner.model, Platform.named("sm90"))
    print(f"measured {measured}\nplanned  {planned}\nfree {gpu.free() / GIB:.2f}")

    assert "shrinks" not in caplog.text and len(gpu.graphs) > 40
    assert gpu.free() == pytest.approx(MARGIN, abs=MARGIN / 3)
    (pool,) = set(gpu.graphs.values())
    assert len(gpu.segments[pool]) == 1  # no graph has piled a block on top of the first
    tensors = [part.rows + part.step + part.graph_pool for part in (measured, planned)]
    assert tensors[0] == pytest.approx(tensors[1], abs=0.6 * GIB)


@pytest.mark.slow
def test_glms_million_tokens_of_context_take_no_more_workspace_than_planned():
    path = str(SHAPES / "glm52")
    config = Config.of(model_path=path, tp_size=8, load_format="dummy", skip_tokenizer_init=True)
    whole = Deployment.resolve(replace(config, disable_cuda_graph=True))
    deployment = replace(whole, model=whole.model.one_layer_of_each_kind())
    runner, measured = start(deployment, SimulatedGpu(60 * GIB))
    assert runner.capacity.max_length > 1_000_000
    planned = Workspace.estimated(deployment, runner.model, Platform.named("sm90"))
    assert planned.step - GIB < measured.step <= planned.step


@pytest.mark.parametrize("taken", [0.8, pytest.param(1, marks=pytest.mark.slow)])
def test_the_pool_shrinks_without_another_load_if_memory_runs_short(taken, caplog):
    deployment, seen = v3(**SMALL), []
    roomy = start(deployment, SimulatedGpu(20 * GIB)).runner.capacity.tokens
    gpu = SimulatedGpu(20 * GIB)

    def progress(text):
        if text.startswith("capturing graphs 1/") and text not in seen:
            gpu.outside += int(taken * gpu.free())  # as another process might
        seen.append(text)

    runner, _ = start(deployment, gpu, progress)
    assert "the KV pool shrinks" in caplog.text
    assert gpu.free() >= MARGIN / 2
    assert 0 < (roomy - runner.capacity.tokens) * runner.model.cache_spec.token_bytes < 2 * GIB
    assert seen.count("compiling kernels") == seen.count("sizing the KV pool") == 1


def test_memory_that_torch_cannot_see_comes_out_of_the_pool():
    deployment = v3(**SMALL)
    gpus = SimulatedGpu(20 * GIB), SimulatedGpu(20 * GIB, outside=3 * GIB, graph_bytes=50 * MIB)
    runners = [start(deployment, gpu).runner for gpu in gpus]
    assert runners[0].capacity.tokens > runners[1].capacity.tokens
    assert gpus[1].free() == pytest.approx(MARGIN, abs=100 * MIB)


def test_what_a_neighbour_takes_during_the_trial_is_counted_once(monkeypatch):
    deployment, gpu = v3(**SMALL), SimulatedGpu(20 * GIB)
    capture, captures = gpu_start._capture, count(1)

    def beside_a_neighbour(runner, plan):
        gpu.outside += GIB * (next(captures) == LARGEST + 1)
        capture(runner, plan)

    alone = gpu.outside = GIB
    monkeypatch.setattr(gpu_start, "_capture", beside_a_neighbour)
    measured = start(deployment, gpu).workspace
    assert gpu.outside == alone + GIB == pytest.approx(measured.runtime, abs=100 * MIB)
    assert gpu.free() == pytest.approx(MARGIN, abs=100 * MIB)


def test_a_gpu_that_another_process_has_filled_is_named_as_the_cause():
    with pytest.raises(ConfigError, match="is another process using this one"):
        start(v3(**SMALL), SimulatedGpu(40 * GIB, outside=35 * GIB))


def test_the_rank_with_the_largest_step_sets_what_every_rank_keeps_free():
    class BesideALargerStep(Communicator):
        def least(self, value):
            return min(value, -2 * GIB) if value < 0 else value

    deployment, gpu = v3(**SMALL), SimulatedGpu(20 * GIB)
    rank = deployment.layout.rank(0)
    comm = replace(Comm.unconnected(rank), world=BesideALargerStep(rank.world))
    with gpu.installed():
        assert Startup(deployment, comm, META, lambda text: None).run().workspace.step == 2 * GIB


def test_a_restart_keeps_its_pool_and_leaves_its_graphs_for_later():
    deployment, first, second = v3(**SMALL), SimulatedGpu(20 * GIB), SimulatedGpu(20 * GIB)
    before = start(deployment, first).runner
    after, measured = start(deployment, second, kv_tokens=before.capacity.tokens)
    assert (after.capacity, measured) == (before.capacity, None)
    assert second.captures == 1 < len(first.graphs)  # the one that holds their pool
    with second.installed():
        for plan in reversed(WarmupPlans(deployment, after.capacity).padded(after.buckets)):
            run_alone(after, plan)
    assert len(second.graphs) == len(first.graphs)
    assert second.reserved(*set(second.graphs.values())) == first.reserved(
        *set(first.graphs.values())
    )


def test_a_restart_measures_again_if_its_pool_no_longer_fits():
    gpu = SimulatedGpu(20 * GIB)
    runner, measured = start(v3(**SMALL), gpu, kv_tokens=20_000_000)
    assert measured and runner.capacity.tokens < 20_000_000


def test_each_time_out_of_memory_leaves_more_free():
    gpu = SimulatedGpu(20 * GIB)
    started = start(v3(**SMALL), gpu, out_of_memory=2)
    assert started.workspace and gpu.free() == pytest.approx(3 * MARGIN, abs=100 * MIB)


def test_a_step_that_cannot_fit_is_a_refusal_and_not_a_crash():
    with pytest.raises(ConfigError, match="lower --chunked-prefill-size"):
        start(v3(), SimulatedGpu(7 * GIB))
