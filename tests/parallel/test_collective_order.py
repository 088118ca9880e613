"""At DeepSeek-V3's full width, on the meta device, the ranks of a group make the same calls."""

from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.config.tree_shape import PLAIN
from rorqual.models.build import META, build_model
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.runtime import launch
from rorqual.ops.runtime.platform import Platform
from rorqual.parallel.comm import Comm, Communicator
from rorqual.planning.traffic import decode_collectives
from rorqual.protocol.buckets import Buckets
from rorqual.protocol.plan import Admission, Chunk, GroupPlan, Plan
from rorqual.protocol.request import LogprobQuery, Request
from rorqual.runner.runner import Runner
from rorqual.runner.startup.memory import capacity_for
from tests.data import FIXTURES, SHAPES
from tests.local import fixed_tree

LAYERS = 4  # three dense, and one with experts
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "broadcast"]
COLLECTIVES += ["all_gather_uneven", "reduce_scatter_uneven", "all_to_all"]


class Recorder(Communicator):
    def __init__(self, part, name, calls):
        super().__init__(part)
        for method in COLLECTIVES:

            def record(x, *sizes, method=method):
                if part.count > 1:  # with `sizes`, the ranks' own lengths may differ
                    calls.append((name, method, sizes or len(x), x.shape[1:], x.dtype))
                return getattr(Communicator, method)(self, x, *sizes)

            setattr(self, method, record)
        self._name, self._calls = name, calls

    def fused_norm(self, x, *rest):
        if self.part.count > 1:
            self._calls.append((self._name, "fused_norm", len(x), x.shape[1:], x.dtype))
        return KernelOps.add_norm(x, *rest)

    def all_to_all_uneven(self, x, sent, received):
        """One way, each rank's own size is repeated; the list of all of theirs is what agrees."""
        sizes = tuple(sent if len(set(sent)) > 1 else received)
        self._calls.append((self._name, "all_to_all_uneven", (sizes,), x.shape[1:], x.dtype))
        return super().all_to_all_uneven(x, sent, received)


def steps(deployment):
    """Plans in which only the last attention group has work."""

    def plan(shape, trees, chunks=(), admitted=()):
        def group(trees, chunks=(), admitted=()):
            rows = np.arange(1, trees + 1, dtype=np.int32)
            return GroupPlan([*admitted], [], np.zeros((0, 3), np.int32), rows, [*chunks])

        idle = [group(0)] * (deployment.layout.attention_groups - 1)
        return Plan(shape, [*idle, group(trees, chunks, admitted)])

    scored = Request(id=0, prompt=[0] * 9, max_tokens=9, logprobs=LogprobQuery(prompt_from=1))
    yield plan(PLAIN, 0, [Chunk(1, 0, scored.prompt, None, 1)], [Admission.of(1, scored)])
    yield plan(deployment.tree, 2, [Chunk(3, 0, [0] * 5, 0)])
    yield plan(deployment.tree, 2, [Chunk(3, 5, [0] * 5, 0)])
    yield plan(PLAIN, 5)
    yield plan(PLAIN, 5)
    yield plan(deployment.tree, 5)
    yield plan(deployment.tree, 37, [Chunk(40, 0, [0] * 5, None)])


def calls_of(deployment, index, plans):
    rank, calls = deployment.layout.rank(index), []
    parts = {"world": rank.world, "heads": rank.heads, "across": rank.group}
    comm = Comm(rank, *(Recorder(part, name, calls) for name, part in parts.items()))
    platform = Platform.named("sm90")
    with launch.compile_only(platform):
        model = build_model(deployment, comm, KernelOps(), platform, META)
        runner = Runner(deployment, model, capacity_for(deployment, 8192))
        padded = Buckets(deployment, runner.capacity)
        for number, plan in enumerate(plans):
            runner.buckets = padded if number % 2 else None  # runs what a graph would capture
            runner.step(plan)
    return calls


@pytest.fixture(
    params=[
        {"tp_size": 8, **fixed_tree("2/4/4")},
        {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, **fixed_tree("1/1/2")},
        {
            "tp_size": 8,
            "dp_size": 2,
            "enable_dp_attention": True,
            "ep_size": 4,
            **fixed_tree("3/2/6"),
        },
        {
            "tp_size": 8,
            "dp_size": 2,
            "enable_dp_attention": True,
            "moe_a2a_backend": "deepep",
            **fixed_tree("2/2/3"),
        },
    ],
    ids=["tp", "dp attention", "dp attention with tp and ep", "all-to-all"],
)
def deployment(request, monkeypatch):
    monkeypatch.setattr(launch, "_check", lambda *_: None)
    config = Config(
        model_path=str(SHAPES / "deepseek-v3"),
        speculative_draft_model_path=str(SHAPES / "deepseek-v3-nextn"),
        **request.param,
    )
    deployment = Deployment.resolve(config, weights=False)
    fewer = msgspec.structs.replace(deployment.model, num_hidden_layers=LAYERS)
    return replace(deployment, model=fewer)


def test_all_ranks_make_the_same_collectives(deployment):
    layout = deployment.layout
    calls = [calls_of(deployment, index, steps(deployment)) for index in range(layout.ranks)]

    def beyond_the_group(calls):
        return [call for call in calls if call[0] != "heads"]

    for index, ours in enumerate(calls):
        assert ours == calls[index - layout.rank(index).heads.index]
        assert beyond_the_group(ours) == beyond_the_group(calls[0])
        methods = Counter(method for name, method, *_ in ours if name in ("world", "across"))
        if layout.attention_groups > 1:  # every pass gathers and sums once in each layer
            passes = 7 * (1 if layout.all_to_all else LAYERS) + 4 * deployment.tree.steps
            assert methods.total() == 2 * passes
    assert len(calls[0]) > 3 * 2 * LAYERS


@pytest.mark.parametrize("trees", [4, 64])
def test_plan_counts_the_collectives_that_a_decode_step_makes(deployment, trees):
    check_counts(deployment, trees, (PLAIN, deployment.tree))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["V4.1-Flash", "V4-Flash"])
@pytest.mark.parametrize("backend", ["none", "deepep"])
def test_plan_counts_those_of_engram_hash_routing_and_dspark(name, backend, monkeypatch):
    monkeypatch.setattr(launch, "_check", lambda *_: None)
    layout = {"tp_size": 8, "dp_size": 2, "enable_dp_attention": True, "moe_a2a_backend": backend}
    config = Config(model_path=str(FIXTURES / "models" / f"DeepSeek-{name}"), **layout)
    deployment = Deployment.resolve(config, weights=False)
    fewer = replace(deployment, model=deployment.model.one_layer_of_each_kind())
    check_counts(fewer, 64, (PLAIN, deployment.tree))


def check_counts(deployment, trees, shapes):
    layout, rows = deployment.layout, np.arange(1, trees + 1, dtype=np.int32)
    group = GroupPlan([], [], np.zeros((0, 3), np.int32), rows, [])
    ranks = {"heads": layout.rank(0).heads.count, "across": layout.attention_groups}
    ranks["world"] = layout.ranks
    for shape in shapes:
        made = Counter()
        plan = Plan(shape, [group] * layout.attention_groups)
        for name, method, length, rest, dtype in calls_of(deployment, 0, [plan]):
            whole = sum(length[0]) if isinstance(length, tuple) else length
            whole *= ranks[name] if method == "all_gather" else 1
            size = whole * rest.numel() * dtype.itemsize
            made[method.removesuffix("_uneven"), ranks[name], size] += 1
        batch = trees * layout.attention_groups
        counted = decode_collectives(
            deployment.model, layout, batch, shape, drafts=True, fused=True
        )
        assert Counter(call[:3] for call in counted) == made
