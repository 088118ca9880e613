from dataclasses import replace

import pytest
import torch
import triton.language as tl

from rorqual.config.layout import Layout
from rorqual.config.model import ModelConfig
from rorqual.ops.attention import passes
from rorqual.ops.attention.checks import attention_trial
from rorqual.ops.batch import Chunks, Span, Trees
from rorqual.ops.checks.inputs import Inputs
from rorqual.ops.kernel_ops import KernelOps
from rorqual.ops.runtime import launch
from rorqual.ops.runtime.platform import Platform
from rorqual.ops.sparse import kernel, scores, topk
from rorqual.ops.sparse.checks import (
    random_index_cache,
    random_indexer,
    random_projections,
    select_trial,
    sparse_attention_trial,
    sparse_trials,
    write_index_trial,
)
from rorqual.ops.sparse.encode import encode_queries
from rorqual.ops.sparse.types import Selection
from tests.data import SHAPES
from tests.kernels.trials import assert_matches, changed, inputs_for

V32, GLM = (ModelConfig.load(SHAPES / name) for name in ("v32-shard", "glm52-shard"))
TINY = {
    "fp8": False, "num_attention_heads": 3, "kv_lora_rank": 48, "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16, "v_head_dim": 40, "index_head_dim": 32, "index_topk": 12,
}  # fmt: skip
SMALL_V32, SMALL_GLM = changed(V32, **TINY, index_n_heads=3), changed(GLM, **TINY, index_n_heads=16)
STEPS = {
    "one": {"contexts": [1000]},
    "uneven": {"contexts": [0, 9, 10, None, 130], "nodes": 3, "page_size": 5},
    "short chunks": {"contexts": [40], "chunks": [(0, 3), (7, 5)], "page_size": 4},
    "long chunks": {"contexts": [None], "chunks": [(0, 2), (9, 7), (100, 3)], "page_size": 16},
}


def selecting(inputs, **step):
    batch, cache = inputs.batch(**step)
    return select_trial(inputs, batch, len(cache))


@pytest.mark.parametrize("step", STEPS)
def test_selection_equals_its_twin(device, step):
    """With three heads, an eighth of the scores tie at zero."""
    assert_matches(selecting(inputs_for(SMALL_V32, device), **STEPS[step]))


@pytest.mark.parametrize("native", [True, False], ids=["fp8", "bytes"])
def test_selection_from_fp8_keys(device, native, monkeypatch):
    if not native:
        monkeypatch.setattr(scores, "_multiplies_e4m3", lambda: False)
    inputs = inputs_for(SMALL_GLM, device, torch.bfloat16)
    assert_matches(selecting(inputs, contexts=[70], nodes=3, chunks=[(60, 5)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", [V32, GLM], ids=["v32", "glm"])
def test_write_index(device, model, dtype):
    inputs = inputs_for(model, device, dtype)
    batch, cache = inputs.batch([9, None], chunks=[(5, 2)])
    assert_matches(write_index_trial(inputs, batch, len(cache)))


def test_scores_that_overflow_the_workspace_take_turns(device, monkeypatch):
    monkeypatch.setattr(kernel, "WORKSPACE_FLOATS", 2500)
    inputs = inputs_for(SMALL_GLM, device)
    assert_matches(selecting(inputs, contexts=[30, 50, 20], nodes=2, chunks=[(40, 5), (20, 2)]))


@pytest.mark.parametrize("step", ["uneven", "short chunks", "long chunks"])
def test_attention_equals_its_twin(device, step, monkeypatch):
    monkeypatch.setattr(kernel, "HEADS_AT_ONCE", 24)
    inputs = inputs_for(SMALL_GLM, device)
    assert_matches(sparse_attention_trial(inputs, *inputs.batch(**STEPS[step])))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_chunks_under_a_mask_equal_their_twin(device, few_sharers, dtype, monkeypatch):
    """Most tokens see nothing in their keys' second piece. The tree is too long for a mask."""
    masks, expand = [], kernel.attend_expanded
    monkeypatch.setattr(kernel, "_masking_pays", lambda *_: True)
    monkeypatch.setattr(kernel, "attend_expanded", lambda *a: (masks.append(a[-1]), expand(*a)))
    monkeypatch.setattr(passes, "_piece_tiles", lambda *_: 1)
    inputs = inputs_for(changed(SMALL_GLM, num_attention_heads=1), device, dtype)
    step = {"contexts": [3000], "chunks": [(128, 5), (0, 2), (27, 3)], "page_size": 16}
    assert_matches(sparse_attention_trial(inputs, *inputs.batch(**step)))
    assert len(masks) == 1 and masks[0] is not None


def test_dense_chunks_beside_trees_give_a_quantised_result_as_trees_alone_do(device):
    """A graph is captured for the form that one token's result takes."""
    results = []

    class Keeping(KernelOps):
        def sparse_attention(self, *arguments):
            results.append(super().sparse_attention(*arguments))
            return results[-1]

    model = changed(V32, num_attention_heads=1, kv_lora_rank=128, index_n_heads=3, index_topk=12)
    inputs = inputs_for(model, device, torch.bfloat16)
    trial = sparse_attention_trial(inputs, *inputs.batch(**STEPS["short chunks"]))
    assert trial.error(Keeping()) <= trial.tolerance
    assert results[0].quantised is not None


ROWS = {
    "normal": torch.randn,
    "equal": torch.zeros,
    "few values": lambda n: torch.randint(-1, 2, (n,)) * torch.randint(0, 2, (n,)).float(),
    "rising": lambda n: torch.arange(n).float(),
    "falling": lambda n: -torch.arange(n).float(),
    "every size": lambda n: torch.randn(n) * 10 ** torch.empty(n).uniform_(-28, 28),
    "one outlier": lambda n: torch.cat([torch.tensor([2e30]), torch.randn(n - 1)]),
    "adjacent": lambda n: 1 + torch.randint(0, 3, (n,)) * 2.0**-23,
}


def assert_top_k(row, k, window, mask):
    """The row ends in a tree's window. Gives the row as the kernel left it."""
    inputs, context = inputs_for(SMALL_GLM, row.device), len(row) - window
    identity = torch.arange(len(row), dtype=torch.int32, device=row.device)[None]
    batch = replace(inputs.batch([0])[0], page_table=identity, page_size=1)
    padded = row.new_full((1, topk.row_size(len(row))), torch.nan)
    padded[0, : len(row)] = row
    masks = inputs.tensor([[mask]], torch.int64)
    trees = Trees(inputs.tensor([0]), inputs.tensor([context]), masks, window)
    rest = Trees(inputs.tensor([-1]), inputs.tensor([-1]), masks.clone(), window=1)
    topk.choose(padded, batch, trees, 0, out := Selection(identity.new_empty(1, k), rest))

    row[[context + bit for bit in range(window) if not mask >> bit & 1]] = -torch.inf
    best = row.argsort(descending=True, stable=True)[: min(k, context + mask.bit_count())]
    assert out.slots[0, : rest.context[0] + 1].tolist() == sorted(best.tolist()), context
    return padded[0]


@pytest.fixture
def few_sharers(device, monkeypatch):
    if device.type != "cuda":  # the interpreter runs them one by one
        monkeypatch.setattr(topk, "MOST_SHARERS", tl.constexpr(3))


@pytest.mark.parametrize("kind", ROWS)
def test_top_k_is_exact_and_ties_go_to_the_earlier(device, few_sharers, kind):
    k, longer = (2048, [30 * 2048, 1 << 20]) if device.type == "cuda" else (16, [])
    for context in [k - 3, k - 1, 8 * k - 5, 8 * k - 4, 64 * k + 1, *longer]:
        assert_top_k(ROWS[kind](context + 5).to(device), k, window=5, mask=0b10001)


@pytest.mark.parametrize("misleads", [False, True])
def test_a_long_row_takes_the_short_cut_unless_its_sample_misleads(device, few_sharers, misleads):
    """Some programs list many scores, and others none. Only the long way writes a second level."""
    k = 2048 if device.type == "cuda" else 512
    row = (torch.arange(72 * k + 1, device=device) % (17 * k + 5)).float()  # with ties
    row[: 36 * k] -= 17 * k
    row[::36] += misleads * 100 * k  # where the samples are
    left = assert_top_k(row, k, window=1, mask=1)
    assert left[82 * k].isnan() != misleads


@pytest.mark.parametrize("model", [V32, GLM], ids=["v32", "glm"])
def test_if_invariant_a_token_scores_alike_in_a_chunk_alone_and_in_a_branch(
    gpu, model, monkeypatch
):
    inputs, start, length = inputs_for(model, gpu, torch.bfloat16), 9000, 12
    whole, latents = inputs.batch(chunks=[(start, length)])
    indexer, cache = random_indexer(inputs, whole), random_index_cache(inputs, whole, len(latents))
    projections, found = random_projections(inputs, length), []

    def choose(scores, *rest):
        found.append(scores[:length, :start].clone())
        topk.choose(scores, *rest)

    def scored(tokens, **fields):
        batch = replace(
            whole, positions=whole.positions[tokens], slots=whole.slots[tokens], **fields
        )
        kernel.select(*(x[tokens] for x in projections), indexer, cache, batch)
        return found.pop()[: len(tokens)]

    monkeypatch.setattr(kernel, "choose", choose)
    launch.keep_batch_invariant(True)
    try:
        expected = scored(list(range(length)))
        part = Chunks((Span(1, start + 3, 5),), gpu)
        assert torch.equal(scored(list(range(3, 8)), chunks=part), expected[3:8])
        for masks, tokens in (([1], [5]), ([0b001, 0b011, 0b101], [5, 7, 6])):
            masks = inputs.tensor([masks], torch.int64)
            tree = Trees(inputs.tensor([1]), inputs.tensor([start + 5]), masks, len(tokens))
            assert torch.equal(scored(tokens, trees=tree, chunks=None), expected[tokens])
    finally:
        launch.keep_batch_invariant(False)


@pytest.mark.parametrize("page_size", [64, 192])
@pytest.mark.parametrize("nodes", [1, 3, 16])
@pytest.mark.parametrize("model", [V32, GLM], ids=["v32", "glm"])
def test_hopper_s_scores_equal_the_portable_kernel_s(gpu, model, nodes, page_size, monkeypatch):
    if not launch.platform().has_gluon:
        pytest.skip("needs Hopper")
    inputs, contexts = inputs_for(model, gpu, torch.bfloat16), [2047, None, 150_001, 70, 2111, 4096]
    batch, latents = inputs.batch(contexts, nodes, [(2040, 29), (0, 3), (9000, 301)], page_size)
    indexer, cache = random_indexer(inputs, batch), random_index_cache(inputs, batch, len(latents))
    queries = encode_queries(*random_projections(inputs, len(batch.slots)), indexer, cache, batch)

    def rows():
        for found, trees, _ in kernel.score_in_turns(queries, cache, batch, indexer.topk):
            lengths = (trees.context + trees.window).repeat_interleave(trees.masks.shape[1])
            yield from (row[:n] for row, n in zip(found, lengths.tolist()) if n > indexer.topk)

    actual = torch.cat(list(rows()))
    monkeypatch.setattr(kernel, "_scorer", lambda *_: scores)
    torch.testing.assert_close(actual, torch.cat(list(rows())), atol=2e-3, rtol=0)


def compiled(target, model, steps):
    platform = Platform.named(target)
    inputs = inputs_for(model, torch.device("meta"), torch.bfloat16, platform)
    with launch.compile_only(platform) as report:
        for trial, step in steps:
            trial(inputs, **step).run(KernelOps())
    return report


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942"])
def test_the_indexer_compiles_and_fits(target):
    report = compiled(target, V32, [(selecting, {"contexts": [5], "chunks": [(9, 1)]})])
    scorer = "_score_hopper" if target == "sm90" else "_score_index"
    assert {row.name for row in report} == {"_encode_index", scorer, "_choose_top_k"}
    assert [row for row in report if row.error] == []


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942"])
def test_attention_at_glm_s_head_sizes_compiles_and_fits(target):
    def dense(inputs, **step):
        return attention_trial(inputs, *inputs.batch(**step))

    steps = [{"contexts": [5] * 128, "nodes": 4}, {"contexts": [5], "chunks": [(0, 300)]}]
    report = compiled(target, GLM, [(dense, step) for step in steps])
    suffix = "_hopper" if target == "sm90" else ""
    assert {f"_project{suffix}", f"_flash{suffix}"} < {row.name for row in report}
    assert [row for row in report if row.error] == []


def test_no_length_or_count_needs_a_kernel_that_warming_up_missed(monkeypatch):
    def attending(inputs, **step):
        return sparse_attention_trial(inputs, *inputs.batch(**step))

    monkeypatch.setattr(launch, "_check", lambda kernel, *_: kernel.__name__)
    warm_up = [{"contexts": [0] * trees} for trees in (1, 2, 4, 8, 16, 32)]
    warm_up += [{"contexts": [0], "chunks": [(3000, 1)]}, {"chunks": [(0, 2049)]}]
    traffic = [{"contexts": [100_000] * trees} for trees in (1, 3, 17)]
    traffic += [{"contexts": [7] * 19, "chunks": [(131_072, 8191), (0, 65)]}]
    traffic += [{"contexts": [7] * 3, "chunks": [(9001, 777), (0, 65)]}]
    warm, used = (
        compiled("sm90", V32, [(attending, step) for step in steps])
        for steps in (warm_up, warm_up + traffic)
    )
    assert used == warm


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("model", [V32, GLM], ids=["v32", "glm"])
def test_at_full_size(gpu, model, fp8_cache):
    inputs = Inputs(model, Layout().rank(0), gpu, torch.bfloat16, fp8_cache=fp8_cache)
    for trial in sparse_trials(inputs):
        assert_matches(trial)
    step = {"contexts": [140_000, 17], "nodes": 3, "chunks": [(70_000, 1501), (0, 2100)]}
    assert_matches(selecting(inputs, **step))
    step = {"contexts": [9000], "chunks": [(20_001, 530), (0, 2100)]}
    assert_matches(sparse_attention_trial(inputs, *inputs.batch(**step)))
