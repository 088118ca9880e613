from dataclasses import replace
from itertools import product

import pytest
import torch

from rorqual.ops.attention import passes
from rorqual.ops.attention.checks import attention_trial, dequantised, write_trial
from rorqual.ops.attention.split_kv import KvSplits
from rorqual.ops.batch import Span
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.matmul.quantise import with_room_to_quantise
from rorqual.protocol.plan import Bundle
from tests.kernels.trials import (
    ODD_MLA,
    POCKET_R1,
    V2_LITE,
    V3,
    V3_SHARD,
    assert_matches,
    dense,
    inputs_for,
)

SMALL = {
    "mla": (ODD_MLA, torch.float32),
    "qwen3": (dense("Qwen3", 6, 2, 48), torch.float32),
}
# Long chunks of Qwen3 take the interpreter a program for each token and head.
FOR_LONG_CHUNKS = ["mla", pytest.param("qwen3", marks=pytest.mark.slow)]
SLOW_CASES = {("qwen3", "wide"), ("qwen3", "chunks")}
STEPS = {
    "one": {"contexts": [300]},
    "uneven": {"contexts": [0, 64, None, 700, 1, 63], "nodes": 3, "page_size": 5},
    "wide": {"contexts": [70], "nodes": 64, "page_size": 1},
    "chunks": {"chunks": [(0, 1), (0, 130), (200, 70)], "page_size": 16},
    "mixed": {"contexts": [9, None], "nodes": 2, "chunks": [(90, 3), (0, 2), (127, 65)]},
    "bundles": {
        "contexts": [7, 150, 135, 201, 40, 45, None],
        "nodes": 2,
        "page_size": 5,
        "bundles": [Bundle(1, 3, 27), Bundle(4, 2, 8)],
    },
    "empty bundle": {"contexts": [0, 9], "bundles": [Bundle(0, 2, 0)]},
}


def check(inputs, **step):
    assert_matches(attention_trial(inputs, *inputs.batch(**step)))


@pytest.mark.parametrize(
    ("family", "step"),
    [
        pytest.param(*case, marks=[pytest.mark.slow] * (case in SLOW_CASES))
        for case in product(SMALL, STEPS)
    ],
)
def test_attention_equals_its_twin(device, family, step):
    model, dtype = SMALL[family]
    check(inputs_for(model, device, dtype), **STEPS[step])


@pytest.mark.parametrize("step", ["one", "mixed"])
def test_fp8_weights_and_output(device, step):
    check(inputs_for(POCKET_R1, device, torch.bfloat16), **STEPS[step])


@pytest.mark.parametrize(
    "step", ["uneven", "bundles", pytest.param("mixed", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("family", SMALL)
def test_fp8_cache(device, family, step):
    check(inputs_for(SMALL[family][0], device, torch.bfloat16, fp8_cache=True), **STEPS[step])


@pytest.mark.parametrize("family", FOR_LONG_CHUNKS)
def test_short_chunks_on_long_prefixes_attend_as_chains(device, family, monkeypatch):
    monkeypatch.setattr(passes, "_gather", None)
    inputs = inputs_for(SMALL[family][0], device)
    check(inputs, contexts=[9], chunks=[(200, 1), (70, 22), (0, 3), (130, 45)])


@pytest.mark.parametrize("family", FOR_LONG_CHUNKS)
def test_few_queries_on_a_long_prefix_are_cut_into_pieces(device, family, monkeypatch):
    monkeypatch.setattr(passes, "_piece_tiles", lambda *_: 2)
    check(inputs_for(SMALL[family][0], device), chunks=[(0, 129), (500, 141)])


@pytest.mark.parametrize(
    ("prefix", "length", "heads"),
    [(32_768, 512, 16), (32_768, 2112, 16), (131_072, 1024, 3), (100_000, 130, 2)],
)
def test_pieces_keep_most_processors_busy(prefix, length, heads):
    (work,) = passes.plan_passes((Span(1, prefix, length),), 0, 1 << 20, torch.device("cpu"))
    keys = passes.plan_jobs(work, heads, 132).table[:, 4]
    assert keys.sum() == sum(job.keys for job in work.query_tiles)
    waves = -(-len(keys) * heads // 132)
    assert keys.sum() * heads / (132 * waves * keys.max()) > 0.7


@pytest.mark.parametrize("family", SMALL)
def test_a_bundle_reads_its_prefix_through_one_row(device, family):
    inputs = inputs_for(SMALL[family][0], device)
    batch, cache = inputs.batch([70, 90], chunks=[(9, 3)], bundles=[Bundle(0, 2, 1)])
    trial = attention_trial(inputs, batch, cache)
    before = trial.run(KernelOps())[0]
    batch.page_table[2, 0] = batch.page_table[3, 0]
    assert torch.equal(trial.run(KernelOps())[0], before)


@pytest.mark.parametrize("model", [POCKET_R1, dense("Llama", 1, 1, 16)], ids=["mla", "gqa"])
def test_attention_writes_where_a_graph_will_read(device, model):
    inputs = inputs_for(model, device, torch.bfloat16)
    batch, cache = inputs.batch([9], chunks=[(90, 3), (0, 130)])
    trial, feeds = attention_trial(inputs, batch, cache), inputs.linear(128, 128)
    expected = trial.run(KernelOps())[0]
    room = with_room_to_quantise(inputs.normal(192, expected.shape[1]), feeds)
    batch.room.append(room := room._replace(values=room.values[: len(expected)]))
    trial.run(KernelOps())
    assert not batch.room and torch.equal(dequantised(room), expected)


def test_llama_in_half_precision(device):
    check(inputs_for(dense("Llama", 3, 1, 64), device, torch.float16), **STEPS["mixed"])


def test_write_latent(device):
    inputs = inputs_for(POCKET_R1, device)
    assert_matches(write_trial(inputs, *inputs.batch([9, None], 2, [(5, 3)])))


@pytest.mark.parametrize("family", FOR_LONG_CHUNKS)
def test_prefixes_too_long_for_the_workspace(device, family, monkeypatch):
    monkeypatch.setattr(passes, "WORKSPACE_BYTES", 300_000)
    check(inputs_for(SMALL[family][0], device), chunks=[(0, 66), (5, 20), (300, 9), (700, 3)])


def test_a_draft_pass_reads_only_its_ancestors(device):
    """Its window is wider than its tokens, and the slots between them hold NaN."""
    inputs = inputs_for(ODD_MLA, device)
    batch, cache = inputs.batch([61], nodes=7)
    masks = inputs.tensor([[0b0100010, 0b1000010]], torch.int64)
    cache[batch.slots[1]] = 1
    trees = replace(batch.trees, masks=masks)
    batch = replace(batch, trees=trees, positions=batch.positions[5:], slots=batch.slots[5:])
    assert_matches(attention_trial(inputs, batch, cache))


def test_nan_in_one_row_reaches_no_other(device):
    inputs = inputs_for(ODD_MLA, device)
    batch, cache = inputs.batch([70, 20, 90], chunks=[(10, 66), (10, 5)])
    cache[batch.page_table[[2, 5], 0] * batch.page_size] = torch.nan
    mixed, _ = attention_trial(inputs, batch, cache).run(KernelOps())
    assert mixed.isnan().any(1).tolist() == [False, True, False] + [False] * 66 + [True] * 5


LARGE = {
    "long": {"contexts": [40_000]},
    "drafts": {"contexts": [3200], "nodes": 4},
    "two": {"contexts": [100, 5000, None], "nodes": 2, "page_size": 16},
    "agents": {"contexts": [20_480 + 1000 * i for i in range(16)], "nodes": 2},
    "many": {"contexts": [37 * i % 1500 for i in range(300)]},
    "prefill": {"chunks": [(0, 2048), (3000, 1000), *[(i, 65 + i) for i in range(40)]]},
    "a few heads at a time": {"chunks": [(45_000, 200)]},
    "chains": {"contexts": [700], "chunks": [(9000, 37), (3000, 64), (5000, 127), (9000, 300)]},
    "bundled agents": {
        "contexts": [6400 + 500 * i for i in range(15)] + [None],
        "bundles": [Bundle(0, 4, 100), Bundle(4, 4, 30), Bundle(9, 2, 1), Bundle(11, 4, 150)],
    },
    "choices": {"contexts": [5000] * 4, "nodes": 4, "bundles": [Bundle(0, 4, 78)]},
    "a pair": {"contexts": [5000] * 2, "chunks": [(0, 9)], "bundles": [Bundle(0, 2, 78)]},
}


@pytest.mark.parametrize("step", [*STEPS, *LARGE])
@pytest.mark.parametrize(
    "model",
    [V3_SHARD, V2_LITE, V3, POCKET_R1, dense("Qwen3", 32, 8, 128)],
    ids=["v3-shard", "v2-lite", "v3", "pocket-r1", "qwen3"],
)
@pytest.mark.parametrize("fp8_cache", [False, True], ids=["bf16", "fp8"])
def test_attention_at_full_size(gpu, model, step, fp8_cache):
    check(inputs_for(model, gpu, torch.bfloat16, fp8_cache=fp8_cache), **(STEPS | LARGE)[step])


@pytest.mark.parametrize("nodes", [1, 2])
def test_bundles_merge_only_splits_that_were_written(gpu, nodes, monkeypatch):
    """Each prefix ends where a program's run does, so one tile too many would be a split more."""

    def poisoned(*arguments, empty=KvSplits.empty):
        splits = empty(*arguments)
        splits.outputs.fill_(torch.nan)
        return splits

    monkeypatch.setattr(KvSplits, "empty", poisoned)
    bundles = [Bundle(first, 4, 192) for first in range(0, 16, 4)]
    inputs = inputs_for(V3_SHARD, gpu, torch.bfloat16)
    check(inputs, contexts=[28_672] * 16, nodes=nodes, bundles=bundles)


@pytest.mark.parametrize("step", ["uneven", "many"])
def test_fp8_cache_in_half_precision(gpu, step):
    check(inputs_for(V2_LITE, gpu, torch.float16, fp8_cache=True), **(STEPS | LARGE)[step])
