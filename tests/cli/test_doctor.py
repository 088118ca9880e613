import re
from dataclasses import replace

import pytest
import torch

from rorqual.cli import compile_target, doctor
from rorqual.cli.main import main
from rorqual.config.gpus import TARGETS
from tests.cli.launch_lines import flags_of
from tests.data import POCKET, SHAPES

launch = pytest.importorskip("rorqual.ops.runtime.launch")

# DeepSeek-V3 at TP 8, with a tree, so that every op is launched.
V3 = flags_of("tree-no-cache")
ONE_TOKEN = """
    --max-running-requests 1 --chunked-prefill-size 1 --speculative-algorithm NONE
    --disable-cuda-graph
"""


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_of_v3_compiles_and_fits(target, capfd):
    status = main(["doctor", *V3, "--target", target])
    report = capfd.readouterr().out
    assert status == 0, report
    good, total = map(int, re.search(rf"{target}: (\d+) of (\d+) variants", report).groups())
    assert good == total > 30
    assert f"torch {torch.__version__}" in report


def test_overflowing_shared_memory_is_a_failure(monkeypatch, capsys):
    flags = ["doctor", "--model", str(POCKET), "--target", "gfx942", *ONE_TOKEN.split()]
    check = launch._check

    def with_less_room(kernel, build, target):
        if kernel.__name__ != "_matmul_portable":  # the others would only take time
            return launch.CompileReport(kernel.__name__, 0, None)
        return check(kernel, build, replace(target, shared_memory=1024))

    monkeypatch.setattr(launch, "_check", with_less_room)
    monkeypatch.setattr(doctor, "compile_apart", compile_target.compile_for)
    assert main(flags) == 1
    assert re.search(r"FAILED: needs \d+ bytes of shared memory", capsys.readouterr().out)


@pytest.mark.slow
def test_targets_compile_in_any_order(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    flags = ["doctor", "--model", str(SHAPES / "v3-shard"), *ONE_TOKEN.split()]
    assert main([*flags, "--target", "gfx950", "gfx942"]) == 0
    assert re.findall(r"(\w+): \d+ of", capfd.readouterr().out) == ["gfx950", "gfx942"]


def test_deterministic_inference_compiles_its_own_kernels(monkeypatch):
    flags = ["doctor", "--model", str(POCKET), "--target", "gfx942", *ONE_TOKEN.split()]
    targets = set()

    def note_target(kernel, build, target):
        targets.add(target)
        return launch.CompileReport(kernel.__name__, 0, None)

    monkeypatch.setattr(launch, "_check", note_target)
    monkeypatch.setattr(doctor, "compile_apart", compile_target.compile_for)
    try:
        assert main([*flags, "--enable-deterministic-inference"]) == 0
    finally:
        launch.keep_batch_invariant(False)
    assert [target.invariant for target in targets] == [True]


def test_without_a_gpu_it_points_to_targets(capsys):
    assert main(["doctor", "--model", str(POCKET), "--device", "cpu"]) == 1
    assert "--target" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_every_op_matches_its_twin(capsys):
    assert main(["doctor", "--model", str(POCKET)]) == 0
    assert re.search(r"latent_attention .* ok", capsys.readouterr().out)
