import pytest
import torch
import triton
import triton.language as tl

from rorqual.ops import state
from rorqual.ops.runtime.launch import launch
from rorqual.ops.sampling import kernel as sampling
from rorqual.ops.sampling import twin
from rorqual.ops.sampling.checks import propose_trial, sample_trial
from rorqual.protocol.plan import FAULT, NO_TOKEN
from tests.kernels.trials import POCKET_R1, V3, assert_matches, changed, inputs_for

THREE_TILES = changed(POCKET_R1, vocab_size=9001)


@triton.jit
def _uniforms(seeds, positions, out, VOCAB: tl.constexpr):
    row, token = tl.program_id(0), tl.program_id(1) * 4096 + tl.arange(0, 4096)
    values = sampling.uniforms(tl.load(seeds + row), tl.load(positions + row), token)
    tl.store(out + row * VOCAB + token, values, token < VOCAB)


def test_uniforms_have_the_twins_bits(device):
    seeds = torch.tensor([0, -1, 2**63 - 1, 123456789012345], device=device)
    positions = torch.tensor([0, 1, 163839, 77], dtype=torch.int32, device=device)
    values = torch.empty(4, V3.vocab_size, device=device)
    launch(_uniforms, (4, 32), seeds, positions, values, V3.vocab_size)
    assert torch.equal(values, twin.uniforms(seeds, positions, V3.vocab_size))
    assert values.min() > 0 and values.max() < 1


@pytest.mark.parametrize(("model", "trees", "nodes"), [(POCKET_R1, 30, 1), (THREE_TILES, 7, 4)])
def test_every_mode_samples_the_twins_tokens(device, model, trees, nodes):
    assert_matches(sample_trial(inputs_for(model, device), trees, nodes))


def test_sampling_at_v3s_vocabulary(gpu):
    assert_matches(sample_trial(inputs_for(V3, gpu), 210, 4))
    assert_matches(propose_trial(inputs_for(V3, gpu), 12, 8))


def plain_sample(inputs, logits, edit):
    """Both implementations' tokens, for rows with no options but those that `edit` sets."""
    count = len(logits)
    table, masks = inputs.sampling_table(count), inputs.token_masks(count)
    table.floats[:, :3] = inputs.tensor([1, 1, 0])
    table.ints[:, 1:] = masks.active[:] = 0
    edit(table, masks)
    rows = inputs.tensor(range(count))
    arguments = (logits, rows, rows, inputs.trees(count, 1), table, masks)
    return [sample(*arguments).flatten().tolist() for sample in (sampling.sample, twin.sample)]


def test_bad_logits_and_empty_masks_stop_only_their_nodes(device):
    inputs = inputs_for(THREE_TILES, device)
    logits = inputs.normal(6, 9001)
    logits[0, 9000], logits[1, 5000], logits[2, 0] = torch.nan, torch.inf, -torch.inf

    def edit(table, masks):
        table.floats[:, state.TOP_P] = 0.5
        masks.active[3:5], masks.words[3:5] = 1, 0
        masks.words[4, 281] = 1 << 8

    ours, expected = plain_sample(inputs, logits, edit)
    assert ours == expected
    assert ours[:5] == [FAULT, FAULT, FAULT, NO_TOKEN, 9000]


def test_filters_keep_ties(device):
    inputs = inputs_for(THREE_TILES, device)
    logits = inputs.normal(8, 9001).clamp(max=2)
    logits[:, [7, 4500, 9000]] = 3

    def edit(table, _):
        table.ints[:4, state.TOP_K], table.floats[4:, state.TOP_P] = 1, 1e-6

    ours, expected = plain_sample(inputs, logits, edit)
    assert ours == expected
    assert set(ours) == {7, 4500, 9000}


@pytest.mark.parametrize("spread", [0.1, 5], ids=["flat", "peaked"])
def test_filters_that_reject_most_draws(device, spread):
    inputs = inputs_for(THREE_TILES, device)
    logits = spread * inputs.normal(6, 9001)
    logits[1, 5:4096:256] += 3 * spread  # all in one lane, whose peak hides the rest

    def edit(table, _):
        table.floats[:2, state.TOP_P], table.floats[2:4, state.MIN_P] = 0.2, 0.9
        table.ints[4:, state.TOP_K] = inputs.tensor([2, 1000])

    ours, expected = plain_sample(inputs, logits, edit)
    assert ours == expected


@pytest.mark.parametrize(("model", "topk"), [(POCKET_R1, 1), (THREE_TILES, 3)])
def test_proposals_are_the_twins(device, model, topk):
    assert_matches(propose_trial(inputs_for(model, device), 3, topk))


def test_proposals_survive_any_logits(device):
    inputs = inputs_for(THREE_TILES, device)
    logits = inputs.normal(4, 9001)
    logits[0], logits[1], logits[2, ::2], logits[3, 5] = torch.nan, -torch.inf, torch.inf, torch.nan
    rows = inputs.tensor(range(4))
    tokens, logprobs = sampling.propose(logits, rows, rows, 1, 2, inputs.sampling_table(4))
    assert ((tokens >= 0) & (tokens < 9001)).all()
    assert (logprobs.isfinite() & (logprobs <= 0)).all()
