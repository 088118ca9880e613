import ast
import subprocess
import sys
import time

import pytest
import torch
import triton
import triton.language as tl

from rorqual.errors import ConfigError
from rorqual.ops.matmul import fp8
from rorqual.ops.matmul.quantise import quantise_groups
from rorqual.ops.runtime.launch import compile_only, launch, platform, wait_for_inputs
from rorqual.ops.runtime.platform import SERIAL_VARIABLE, Platform


@triton.jit
def quantise(x, out, scales, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr):
    wait_for_inputs(PDL)
    at = tl.arange(0, 8)[:, None] * 128 + tl.arange(0, 128)
    values, scale = quantise_groups(tl.load(x + at), out.dtype.element_ty, POWER_OF_TWO)
    tl.store(out + at, values)
    tl.store(scales + tl.arange(0, 8), scale)


def launch_quantise(x, dtype, power_of_two=False):
    out, scales = torch.empty_like(x, dtype=dtype), x.new_empty((8, 1), dtype=torch.float32)
    launch(quantise, (1,), x, out, scales, power_of_two)
    return out, scales


@pytest.mark.parametrize("power_of_two", [False, True])
def test_quantising_matches_the_twin(device, power_of_two):
    x = torch.randn(8, 128, device=device, dtype=torch.bfloat16)
    x[3] = 0
    values, scales = launch_quantise(x, platform().fp8_dtype, power_of_two)
    wanted, wanted_scales = fp8.quantise(x, platform().fp8_dtype, power_of_two)
    torch.testing.assert_close(scales, wanted_scales, atol=0, rtol=1e-6)
    assert (values.float() != wanted.float()).float().mean() < 0.01


def test_compiling_ahead_reports_each_variant_once_and_what_failed():
    x = torch.empty(8, 128, device="meta")
    for name, compiles in [("gfx942", True), ("sm90", True), ("sm80", False)]:
        with compile_only(Platform.named(name)) as report:
            assert platform().name == name
            launch_quantise(x, platform().fp8_dtype)
            launch_quantise(x, platform().fp8_dtype)
        assert [(row.name, row.error is None) for row in report] == [("quantise", compiles)]


def test_threads_never_parse_at_once(monkeypatch, tmp_path):
    parse, inside, crowds = ast.parse, [], []

    def slow_parse(*args, **kwargs):
        inside.append(None)
        time.sleep(0.05)
        crowds.append(len(inside))
        inside.pop()
        return parse(*args, **kwargs)

    monkeypatch.setattr(ast, "parse", slow_parse)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = torch.empty(8, 128, device="meta")
    with compile_only(Platform.named("gfx942")):
        for power_of_two in (False, True):
            launch_quantise(x, platform().fp8_dtype, power_of_two)
    assert set(crowds) == {1}


def test_the_portable_kernels_need_nothing_of_gluon():
    script = "import sys, triton; sys.modules['triton.experimental.gluon'] = None\n"
    subprocess.run([sys.executable, "-c", script + "import rorqual.ops.kernel_ops"], check=True)


def test_multiplies_and_adds_are_fused_whatever_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    settings = []
    monkeypatch.setattr(triton, "compile", lambda *args: settings.append(args[2]) or 1 / 0)
    with compile_only(Platform.named("sm100")):
        launch_quantise(torch.empty(8, 128, device="meta"), torch.float8_e4m3fn)
    assert [each["enable_fp_fusion"] for each in settings] == [True]


def test_dependent_launch_has_a_switch_of_its_own(monkeypatch):
    assert Platform.named("sm90").overlaps_launches
    monkeypatch.setenv(SERIAL_VARIABLE, "1")
    serial = Platform.named("sm90")
    assert (serial.overlaps_launches, serial.has_gluon, serial.multiplies_fp8) == (
        False,
        True,
        True,
    )


def test_an_unknown_platform_is_refused():
    with pytest.raises(ConfigError, match="sm90"):
        Platform.named("h100")
