"""Attention that is replayed from the first layer's launches gives each layer its own result."""

from dataclasses import replace

import pytest
import torch

from rorqual.ops.attention import kernel, passes
from rorqual.ops.attention.checks import attention_trial
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.runtime import tape
from rorqual.ops.runtime.launch import launch_torch
from rorqual.protocol.plan import Bundle
from tests.kernels.trials import ODD_MLA, POCKET_R1, V2_LITE, V3_SHARD, dense, inputs_for

QWEN3 = dense("Qwen3", 2, 1, 16)
MIXED = {"contexts": [70, 90], "bundles": [Bundle(0, 2, 1)], "chunks": [(90, 3), (0, 130)]}
LONG = {
    "contexts": [9000, 9500, 300],
    "nodes": 2,
    "bundles": [Bundle(0, 2, 128)],
    "chunks": [(9000, 70), (0, 300), (45_000, 400)],
}


def check_layers(inputs, step, monkeypatch):
    batch, cache = inputs.batch(**step)
    taped, divided = replace(batch, tapes={}), []
    divide = kernel.divide
    monkeypatch.setattr(kernel, "divide", lambda b, h: (divided.append(b.tapes), divide(b, h))[1])
    for layer in range(2):  # each trial has weights and queries of its own
        results = []
        for each in (batch, taped):
            inputs._generator.manual_seed(layer)
            trial = attention_trial(inputs, each, inputs.cache(len(cache)))
            results.append(trial.run(KernelOps()))
        torch.testing.assert_close(*results, atol=0, rtol=0)
    assert sum(tapes is not None for tapes in divided) == 1


@pytest.mark.parametrize(
    ("model", "dtype"),
    [(ODD_MLA, torch.float32), (POCKET_R1, torch.bfloat16), (QWEN3, torch.float32)],
    ids=["mla", "fp8", "qwen3"],
)
def test_later_layers_get_the_same_bits(device, model, dtype, monkeypatch):
    monkeypatch.setattr(passes, "_piece_tiles", lambda *_: 1)
    check_layers(inputs_for(model, device, dtype), MIXED, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("model", [ODD_MLA, QWEN3], ids=["mla", "qwen3"])
def test_with_an_fp8_cache(device, model, monkeypatch):
    check_layers(inputs_for(model, device, torch.bfloat16, fp8_cache=True), MIXED, monkeypatch)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("model", [V3_SHARD, V2_LITE, dense("Qwen3", 8, 2, 128)])
def test_at_real_widths(gpu, model, fp8_cache, monkeypatch):
    check_layers(inputs_for(model, gpu, torch.bfloat16, fp8_cache=fp8_cache), LONG, monkeypatch)


def add(tapes, a, b, buffers=(), setting=None):
    """Gives the sum of all but the first rows, and whether Python had to work it out."""
    out, ran = torch.zeros_like(a), []

    def work():
        ran.append(None)
        launch_torch(lambda x, y, z, *_: torch.add(x, y, out=z), a[1:], b[1:], out[1:], *buffers)

    tape.run_taped(tapes, setting, (a, b, out), work)
    assert torch.equal(out[1:], a[1:] + b[1:]) and not out[0].any()
    return bool(ran)


def test_inputs_that_share_their_rows_are_told_apart():
    tapes, first, second = {}, torch.randn(3, 8), torch.randn(3, 8)
    assert add(tapes, first[:, :4], first[:, 4:])
    assert not add(tapes, second[:, 4:], first[:, :4])


def test_another_shape_alignment_or_setting_has_a_tape_of_its_own():
    tapes, x = {}, torch.randn(5, 8)
    assert add(tapes, x[:3, :4], x[:3, :4].clone())
    assert add(tapes, x[:4, :4], x[:4, :4].clone())
    assert add(tapes, x[:3, 1:5], x[:3, :4].clone())
    assert add(tapes, x[:3, :4], x[:3, :4].clone(), setting=1)
    assert not add(tapes, x[2:, :4], x[:3, :4].clone())


@pytest.mark.parametrize(("second", "kept"), [(100, True), (101, False)])
def test_an_op_with_several_large_buffers_is_not_kept(monkeypatch, second, kept):
    monkeypatch.setattr(tape, "_MOST_EXTRA_BYTES", 400)
    tapes, buffers = {}, (torch.empty(1000), torch.empty(second))
    ran = [add(tapes, torch.randn(2, 4), torch.randn(2, 4), buffers) for _ in range(2)]
    assert ran == [True, not kept]
