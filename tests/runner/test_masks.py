import random
import threading

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.runner.sampling import masks as masks_module
from rorqual.runner.sampling.masks import MaskBuilder
from rorqual.text import grammar
from rorqual.text.grammar import trial
from tests.data import POCKET
from tests.serving import eventually
from tests.text.pocket import TOKENIZER, VOCAB

EOS = 1
DIGIT = {digit: TOKENIZER.encode(str(digit))[0] for digit in range(10)}
MATCHER_TOKENIZER = grammar.matcher_tokenizer(TOKENIZER, [EOS])


@pytest.fixture(scope="module")
def builder():
    return MaskBuilder(Deployment.resolve(Config(model_path=str(POCKET))))


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(masks_module, "_WAIT", 100)


def opened(builder, rules=None, regex=None):
    state = builder.open(rules or LLMatcher.grammar_from_regex(regex))
    state._job.result()  # masks are withheld until the grammar has compiled
    return state


def ids(words):
    bits = np.unpackbits(words.view(np.uint8), bitorder="little")
    return set(np.flatnonzero(bits).tolist())


def allowed(builder, state, drafts=(), parents=None):
    parents = range(len(drafts)) if parents is None else parents
    return list(map(ids, builder.masks([(state, [0, *drafts], [-1, *parents])])[0]))


@pytest.mark.parametrize("slow_seconds", [100, -1], ids=["quick grammar", "slow grammar"])
def test_every_node_of_any_tree_gets_the_mask_of_its_own_path(
    builder, patient, monkeypatch, slow_seconds
):
    monkeypatch.setattr(masks_module, "_SLOW_SECONDS", slow_seconds)
    rng = random.Random(4)
    rules = 'start: %json {"type": "array", "items": {"enum": [1, 22, "a"]}, "maxItems": 3}'

    def oracle(tokens):
        matcher = LLMatcher(MATCHER_TOKENIZER, rules, log_level=0)
        if EOS in tokens or not matcher.consume_tokens(tokens):
            return set()
        return ids(np.frombuffer(matcher.compute_bitmask(), np.int32))

    for _ in range(6):
        state, emitted = opened(builder, rules), []
        while EOS not in emitted:
            paths, parents = [[]], []
            for _ in range(7):
                parents.append(rng.randrange(len(paths)))
                fitting = sorted(oracle(emitted + paths[parents[-1]]))
                token = rng.choice(fitting if fitting and rng.random() < 0.8 else range(VOCAB))
                paths.append([*paths[parents[-1]], token])
            masks = allowed(builder, state, [path[-1] for path in paths[1:]], parents)
            assert masks == [oracle(emitted + path) for path in paths]
            path, mask = rng.choice([pair for pair in zip(paths, masks) if pair[1]])
            run = [*path, rng.choice(sorted(mask))]
            state.advance(run)
            emitted += run
        assert state.error is None


def test_a_slow_grammar_holds_up_only_its_own_request(builder, monkeypatch):
    compiled = threading.Event()

    def compile_slowly(*arguments):
        compiled.wait()
        return grammar.matcher(*arguments)

    quick = opened(builder, regex="12")
    monkeypatch.setattr(masks_module, "matcher", compile_slowly)
    slow = builder.open(LLMatcher.grammar_from_regex("3"))
    try:
        masks = builder.masks([(slow, [0], [-1]), (quick, [0], [-1])])
        assert [ids(mask[0]) for mask in masks] == [set(), {DIGIT[1]}]
    finally:
        compiled.set()
    assert eventually(lambda: allowed(builder, slow)[0]) == {DIGIT[3]}


def test_requests_with_one_slow_grammar_take_turns_on_one_thread(builder, monkeypatch):
    go_on, compiles = threading.Event(), []

    def compile_slowly(tokenizer, rules):
        if rules == slow_rules:
            compiles.append(rules)
            go_on.wait()
        return grammar.matcher(tokenizer, rules)

    monkeypatch.setattr(masks_module, "matcher", compile_slowly)
    slow_rules = LLMatcher.grammar_from_regex("4")
    try:
        slow = [builder.open(slow_rules) for _ in range(masks_module._THREADS + 1)]
        builder.open(LLMatcher.grammar_from_regex("5"))._job.result(120)
    finally:
        go_on.set()
    slow[-1]._job.result(120)
    assert all(allowed(builder, state) == [set(TOKENIZER.encode("4"))] for state in slow)
    assert len(compiles) == 1


@pytest.mark.parametrize(("costly_seconds", "kept"), [(100, True), (-1, False)])
def test_only_a_cheap_lexer_outlives_its_requests(builder, monkeypatch, costly_seconds, kept):
    monkeypatch.setattr(masks_module, "_COSTLY_SECONDS", costly_seconds)
    first, second = (opened(builder, regex="6") for _ in range(2))
    compiled = first._grammar
    for state, expected in ((first, True), (second, kept)):
        state.close()
        compiled.submit(lambda: None).result()
        assert (compiled._start is not None) == expected
    again = opened(builder, regex="6")
    assert allowed(builder, again) == [{DIGIT[6]}]
    again.close()


def test_leaving_a_cheap_grammar_starts_no_job(builder, monkeypatch):
    state = opened(builder, regex="7")
    monkeypatch.setattr(masks_module, "_COSTLY_SECONDS", 100)
    monkeypatch.setattr(state._grammar, "submit", pytest.fail)
    state.close()


def test_a_broken_grammar_fails_its_request_without_raising(builder):
    assert opened(builder, regex="(").error.startswith(grammar.UNFINISHABLE)


def test_a_full_lexer_fails_neither_its_reply_nor_the_next(builder, patient, monkeypatch):
    monkeypatch.setattr(trial, "_LIMITS", LLParserLimits(max_lexer_states=8000))
    rules = 'start: %json {"type": "string", "maxLength": 99999}'
    for text in ("whales eat krill " * 200, "more"):  # 1,300 characters fill it
        state = opened(builder, rules)
        for token in TOKENIZER.encode(f'"{text}"'):
            assert token in allowed(builder, state)[0], state.error
            state.advance([token])
        assert allowed(builder, state) == [{EOS}]
