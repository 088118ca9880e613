"""Ready means warm: live steps launch no variant of a kernel that the warm-up has not."""

import json
import random

import numpy as np
import pytest

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.config.tree_shape import PLAIN
from rorqual.ops.runtime.platform import Platform
from rorqual.parallel.comm import Comm
from rorqual.protocol.plan import Bundle, Chunk, GroupPlan, Plan
from rorqual.runner.startup.warmup import trace_warmup
from tests.data import FIXTURES, POCKET, SHAPES
from tests.local import fixed_tree

launch = pytest.importorskip("rorqual.ops.runtime.launch")

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


def random_plan(rng, deployment, capacity):
    def size(most):
        return round(most ** rng.random())

    groups, count = [], deployment.layout.attention_groups
    mixed, shape = rng.random() < 0.7, rng.choice(deployment.tree_shapes)
    for _ in range(count):
        rows = np.arange(1, 1 + rng.choice([0, size(capacity.rows - 8)]), dtype=np.int32)
        pieces = rng.choice([1, 1, 2, 8]) * mixed
        lengths = sorted(size(capacity.step_tokens // count // pieces) for _ in range(pieces))
        chunks = [Chunk(1, rng.choice([0, size(30_000)]), [0] * n, None) for n in lengths]
        bundled = capacity.may_bundle(shape) and len(rows) > 1 and rng.random() < 0.5
        bundles = [Bundle(0, 2, 100)] if bundled else []
        groups.append(GroupPlan([], [], np.zeros((0, 3), np.int32), rows, chunks, bundles=bundles))
    decodes = any(len(group.tree_rows) for group in groups)
    return Plan(shape if decodes else PLAIN, groups)


@pytest.mark.parametrize(
    "model, options",
    [
        pytest.param(SHAPES / "deepseek-v3", {"tp_size": 8}, marks=pytest.mark.slow),
        (
            SHAPES / "deepseek-v3",
            {"tp_size": 8, "dp_size": 8, "enable_dp_attention": True, **fixed_tree("2/4/4")},
        ),
        pytest.param(SHAPES / "v2-lite", {}, marks=pytest.mark.slow),
        pytest.param(POCKET, fixed_tree("3/2/6"), marks=pytest.mark.slow),
        pytest.param(
            FIXTURES / "models" / "DeepSeek-V3.2",
            {"tp_size": 8, **fixed_tree("1/1/2")},
            marks=pytest.mark.slow,
        ),
        *(
            pytest.param(FIXTURES / "models" / name, {"tp_size": 8}, marks=pytest.mark.slow)
            for name in ("DeepSeek-V4.1-Flash", "DeepSeek-V4-Flash")
        ),
        (None, {}),
    ],
)
def test_random_steps_compile_nothing_new(model, options, tmp_path, monkeypatch):
    from rorqual.ops.kernel_ops import KernelOps

    (tmp_path / "config.json").write_text(json.dumps(QWEN3))
    config = Config.of(model_path=str(model or tmp_path), **options)
    deployment, platform = Deployment.resolve(config, weights=False), Platform.named("sm90")
    monkeypatch.setattr(launch, "_check", lambda *_: None)
    with launch.compile_only(platform):
        comm = Comm.unconnected(deployment.layout.rank(deployment.layout.ranks - 1))
        runner = trace_warmup(deployment, comm, KernelOps(), platform)
        launched = launch._compiling.get().jobs
        warm, rng = set(launched), random.Random(0)
        for _ in range(80):
            plan = random_plan(rng, deployment, runner.capacity)
            runner.step(plan)
            ours = plan.groups[-1]
            step = (
                str(plan.shape),
                len(ours.tree_rows),
                [(c.start, len(c.tokens)) for c in ours.chunks],
            )
            assert not [kernel.__name__ for kernel, _ in set(launched) - warm], step
    assert len(warm) > 15
