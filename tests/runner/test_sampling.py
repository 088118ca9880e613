from collections import Counter

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from rorqual.ops.sampling.twin import uniforms
from rorqual.protocol.request import LogprobQuery
from tests.data import GOLDEN
from tests.local import LocalEngine, fixed_tree

VOCAB = 1664
PROMPT = GOLDEN["code-0"]["prompt_token_ids"]
EVERY_TOKEN = LogprobQuery(token_ids=tuple(range(VOCAB)))


@pytest.fixture(scope="module")
def engine():
    return LocalEngine(page_size=1, **fixed_tree("3/1/4"))


def distribution(logprobs, temperature, top_k=VOCAB, top_p=1.0, min_p=0.0):
    probs = (torch.tensor(logprobs, dtype=torch.float64) / temperature).softmax(0).tolist()
    kept, mass = {}, 0.0
    for token in sorted(range(VOCAB), key=lambda token: -probs[token])[:top_k]:
        if mass < top_p and probs[token] >= min_p * max(probs):
            kept[token] = probs[token]
        mass += probs[token]
    return {token: prob / sum(kept.values()) for token, prob in kept.items()}


@pytest.mark.parametrize("filters", [{}, {"top_k": 6}, {"top_p": 0.7}, {"min_p": 0.2}])
def test_tokens_follow_the_models_distribution(engine, filters):
    prompt, draws, temperature = PROMPT[:2], 1000, 1.3
    [entry] = engine.generate(prompt, 1, logprobs=EVERY_TOKEN).logprobs
    expected = distribution(entry.asked, temperature, **filters)
    ids = [
        engine.submit(prompt, 1, temperature=temperature, seed=s, **filters) for s in range(draws)
    ]
    drawn = Counter(reply.tokens[0] for reply in engine.finish(ids))

    assert len(expected) > 2 and drawn.keys() <= expected.keys()
    common = [token for token, prob in expected.items() if prob * draws >= 8]
    bins = [tokens for tokens in (*([t] for t in common), expected.keys() - common) if tokens]
    observed = [sum(drawn[token] for token in tokens) for tokens in bins]
    wanted = [draws * sum(expected[token] for token in tokens) for tokens in bins]
    assert chisquare(observed, wanted).pvalue > 0.001


@pytest.mark.slow
def test_later_tokens_are_distributed_as_without_drafts(engine):
    def counts(engine, seeds):
        ids = [engine.submit(PROMPT[:2], 4, temperature=1.0, seed=seed) for seed in seeds]
        return Counter(reply.tokens[-1] for reply in engine.finish(ids))

    drafted, plain = (
        counts(engine, range(500)),
        counts(LocalEngine(**fixed_tree(None)), range(500, 1000)),
    )
    common = [token for token, count in (drafted + plain).items() if count >= 12]
    table = [[c[t] for t in common] + [500 - sum(c[t] for t in common)] for c in (drafted, plain)]
    assert len(common) > 3 and chi2_contingency(table).pvalue > 0.001


def test_noise_is_uniform_and_strictly_inside_the_unit_interval():
    seeds = torch.tensor([0, 0, 1, -1, 2**32, 2**63 - 1, -(2**63)])
    values = uniforms(seeds, torch.tensor([0, 1, 0, 0, 0, 163_839, 5], dtype=torch.int32), 129_280)
    assert values.min() > 0 and values.max() < 1
    assert all(chisquare(row.histc(100, 0, 1).double()).pvalue > 1e-4 for row in values)
    assert (values.corrcoef() - torch.eye(len(seeds))).abs().max() < 0.015


def test_penalties_and_biases_follow_their_definitions(engine):
    options = {"frequency_penalty": 0.6, "presence_penalty": 0.9}
    reply = engine.generate(PROMPT, 40, logit_bias={10: 2.5}, logprobs=EVERY_TOKEN, **options)
    for index, entry in enumerate(reply.logprobs):
        scores = torch.tensor(entry.asked)
        scores[10] += 2.5
        for token, count in Counter(reply.tokens[:index]).items():
            scores[token] -= 0.6 * count + 0.9
        assert reply.tokens[index] == scores.argmax()
    assert reply.tokens != GOLDEN["code-0"]["output_token_ids"][:40]


@pytest.mark.parametrize("temperature", [1e-4, 1e-8, 1e-40])
def test_a_tiny_temperature_tends_to_greedy(engine, temperature):
    row = GOLDEN["math-0"]
    reply = engine.generate(row["prompt_token_ids"], 12, temperature=temperature, top_p=0.9)
    assert reply.tokens == row["output_token_ids"][:12]


@pytest.mark.parametrize("least", [1, 2, 3, 6])
def test_min_tokens_bars_stop_ids_for_exactly_that_long(engine, least):
    options = {"logit_bias": {1: 100.0}, "stop_token_ids": frozenset({1})}
    assert engine.generate(PROMPT, 20, min_tokens=least, **options).tokens.index(1) == least
