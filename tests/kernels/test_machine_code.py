"""On GPUs that nothing has been timed on, kernels do not spill, and they use the matrix units."""

from itertools import product

import pytest
import torch
import triton
import triton.language as tl

from rorqual.cli.main import main
from rorqual.config.model import ModelConfig
from rorqual.ops.attention import decode
from rorqual.ops.compressed.checks import Step
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.matmul.checks import matrix_trials
from rorqual.ops.runtime import launch
from rorqual.ops.runtime.machine_code import flaws, matrix_instructions
from rorqual.ops.runtime.platform import Platform
from rorqual.ops.streams.checks import stream_trials
from tests.data import SHAPES
from tests.kernels.trials import V3, inputs_for

META = torch.device("meta")
UNTUNED = {"gfx942": "v_mfma", "gfx950": "v_mfma", "sm100": "tcgen05.mma"}
TREE = "--speculative-num-steps 3 --speculative-eagle-topk 2 --speculative-num-draft-tokens 6"
LINES = {
    "tp": f"deepseek-v3 --tp 8 {TREE}",
    "ep": "deepseek-v3 --tp 8 --dp 8 --enable-dp-attention --enable-eplb --kv-cache-dtype fp8_e4m3",
    "deterministic": "deepseek-v3 --tp 8 --enable-deterministic-inference",
    "v32": "v32-shard --kv-cache-dtype fp8_e4m3",
    "glm": "glm52-shard",
    "v2-lite": "v2-lite",
}


def assert_sound(report, target, multiplier):
    assert [(row.name, row.error or flaws(row.kernel)) for row in report] == [
        (row.name, []) for row in report
    ]
    used = [matrix_instructions(row.kernel) for row in report if row.name == multiplier]
    assert used and all(used)
    assert any(name.startswith(UNTUNED[target]) for names in used for name in names)


@triton.jit
def _square(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at), input_precision="ieee"))


@triton.jit
def _hoard(x, out, SIZE: tl.constexpr):
    """Every value is needed again once their sum is known."""
    values = tl.load(x + tl.arange(0, SIZE), volatile=True)
    tl.store(out + tl.arange(0, SIZE), values - tl.sum(values))


@pytest.mark.parametrize(
    ("target", "kernel", "dtype", "size", "options", "flaw"),
    [
        ("gfx942", _square, torch.bfloat16, 16, {}, None),
        ("gfx942", _square, torch.bfloat16, 2, {}, "no matrix instruction"),
        ("gfx942", _hoard, torch.float32, 1 << 17, {"num_warps": 16}, "spills"),
        ("sm100", _square, torch.bfloat16, 16, {}, None),
        ("sm100", _square, torch.float32, 16, {}, "no matrix instruction"),
        ("sm100", _hoard, torch.float32, 1 << 16, {"num_warps": 32}, "spills"),
    ],
)
def test_each_flaw_is_found(target, kernel, dtype, size, options, flaw):
    x, out = (torch.empty(size, dtype=each, device=META) for each in (dtype, torch.float32))
    with launch.compile_only(Platform.named(target)) as report:
        launch.launch(kernel, (1,), x, out, size, **options)
    (row,) = report
    assert [flaw in found for found in flaws(row.kernel)] == ([True] if flaw else [])
    assert bool(matrix_instructions(row.kernel)) == (not flaw)


@pytest.mark.parametrize(
    ("target", "fp8_cache", "heads", "slots"),
    [
        case
        if case == ("gfx942", True, 8, 1 << 10)
        else pytest.param(*case, marks=pytest.mark.slow)
        for case in product(("gfx942", "gfx950"), (False, True), (8, 128), (1 << 10, 1 << 23))
    ],
)
def test_decode_attention_on_amd(target, fp8_cache, heads, slots):
    """It comes nearest to spilling. A plane of over 2 GiB is compiled for apart."""
    platform = Platform.named(target)
    inputs = inputs_for(V3, META, torch.bfloat16, platform, fp8_cache)
    batch, cache = inputs.batch([5, 7], nodes=4)
    q, cache = inputs.normal(8, heads * 576), cache.new_empty(slots, cache.shape[1])
    with launch.compile_only(platform) as report:
        decode.attend_trees(q, decode.Heads(heads, 1, 512, 64, 0.1), cache, batch, batch.trees)
    assert_sound(report, target, "_attend")


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("shape", ["v41-shard", "v4-flash-shard"])
@pytest.mark.parametrize("target", UNTUNED)
def test_the_kernels_of_v4(target, shape):
    model, platform = ModelConfig.load(SHAPES / shape), Platform.named(target)
    inputs = inputs_for(model, META, torch.bfloat16, platform)
    trials = [*stream_trials(inputs, [1, 4096])]
    trials += [t for t in matrix_trials(inputs, [1, 256, 4096]) if t.op in ("linear", "moe")]
    kinds = {model.v4.layer(index) for index in range(model.num_hidden_layers)}
    for step, kind in product((Step(inputs, [5]), Step(inputs, [], chunks=[(9, 600)])), kinds):
        trials += step.trials(kind)
    with launch.compile_only(platform) as report:
        for trial in trials:
            trial.run(KernelOps())
    assert {"_attend_window", "_score_entries", "_pool"} < {row.name for row in report}
    assert_sound(report, target, "_matmul_portable")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("target", UNTUNED)
def test_every_kernel_that_a_server_launches(target, line, capfd):
    model, *flags = LINES[line].split()
    status = main(["doctor", "--target", target, "--model", str(SHAPES / model), *flags])
    report = capfd.readouterr().out
    assert status == 0, report
    assert "SLOW" not in report, report
    rows = {row.split()[0]: row for row in report.splitlines() if row.startswith("  _")}
    assert UNTUNED[target] in rows["_matmul_portable"]
    assert all("mma" in rows[name] or "mfma" in rows[name] for name in ("_attend", "_project"))
