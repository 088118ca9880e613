"""The detokenizer, the stops and the parsers, as a Choice strings them together."""

import json
import random

import msgspec
import pytest

from rorqual.engine.choice import Choice
from rorqual.engine.params import Chat
from rorqual.engine.reply import joined
from rorqual.protocol.request import Finish, Output
from rorqual.text.calls.format import Call
from tests.text.pocket import EOS, Model, model, spelled_out, tool, user

# One model for each way to write a call. The distill's markers are plain text.
FORMATS = ["r1", "distill-llama", "v3.1", "v3.2", "v4.1", "glm-4.7", "kimi", "qwen3"]
SAY = {"text": {"type": "string"}, "to": {"type": "object"}, "n": {"type": ["integer", "null"]}}
TOOLS = [tool("ping"), tool("say", {"properties": SAY}), tool("add")]
CALLS = [
    ("ping", "{}"),
    ("say", r'{"text": " }``` \"é\" \\ </ <\n", "to": {"a": [1]}, "n": 2}'),
    ("add", '{"a": 1}'),
]


def prepare(name="r1", phase="reasoning", tools=TOOLS, separate=True, **params):
    prepared = model(name).prepare(Chat([user("q")], tools, separate_reasoning=separate), **params)
    thinking = prepared.reading.thinking._replace(phase=phase)
    reading = msgspec.structs.replace(prepared.reading, thinking=thinking)
    return msgspec.structs.replace(prepared, reading=reading)


def parse(tokens, phase="reasoning", name="r1", finish="stop", **options):
    return model(name).read(prepare(name, phase, **options), tokens, finish=finish)


def seen(reply):
    return reply.reasoning, reply.text, [(c.name, c.arguments) for c in reply.tool_calls]


def written(calls, name="r1"):
    return prepare(name).reading.tools.format.write([Call(*call) for call in calls])


def split_anywhere(name, text, rng):
    tokenizer, tokens = model(name).tokenizer, []
    for position, part in enumerate(tokenizer.split_at_markers(text)):
        cut = 0 if position % 2 else rng.randint(0, len(part))
        tokens += spelled_out(part[:cut]) + tokenizer.encode(part[cut:])
    return tokens


@pytest.mark.parametrize("name", ["r1", "distill-llama", "v3.2", "qwen3"])
def test_a_backlog_of_steps_gives_the_reply_that_they_give_one_by_one(name):
    def read(prepared, outputs, most):
        choice, left = Choice(0, prepared, model(name).tokenizer, 1), outputs
        while not choice.finish_reason:
            size = rng.randint(1, most)
            choice.absorb(left[:size])
            left = left[size:]
        reply = joined(choice.take())
        return seen(reply), msgspec.structs.replace(reply, blocks=[])

    rng, call = random.Random(3), written(CALLS[1:], name)
    words = ["so ", "想 ✅", "\n", "\n\n", " <", "<think>", "</think>", "Q:", "of course", call]
    stops = [[], [], ["\n\n"], ["Q:", "<t"], ["</think>"], ["\n of"]]
    for _ in range(150):
        prepared = prepare(
            name,
            rng.choice(["reasoning", "answer", "undecided"]),
            rng.choice([TOOLS, []]),
            rng.random() < 0.7,
            stop=rng.choice(stops),
            min_tokens=rng.choice([0, 9]),
        )
        text = "".join(rng.choices([*words, call[: rng.randrange(len(call))]], k=rng.randint(2, 9)))
        tokens = split_anywhere(name, text, rng) + [EOS] * rng.randrange(2)
        outputs = [Output(1, [token], 1) for token in tokens]
        outputs[-1].finish = Finish("length")
        assert read(prepared, outputs, 7) == read(prepared, outputs, 1), text


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_is_the_same_in_any_tokens_and_any_deltas(name):
    rng, prepared = random.Random(2), prepare(name)
    text = f"\n想一想 < ✅\n\nso <\n</think>\n\nOne  <moment>.\n\n{written(CALLS, name)}"
    for _ in range(60):
        reply = model(name).read(prepared, split_anywhere(name, text, rng), rng)
        assert seen(reply) == ("想一想 < ✅\n\nso <", "One  <moment>.", CALLS)
        assert [call.index for call in reply.tool_calls] == [0, 1, 2]
        assert len({call.id for call in reply.tool_calls}) == 3
        assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_is_the_same_at_every_split(name):
    served, prepared = model(name), prepare(name, "answer")
    parts = served.tokenizer.split_at_markers(f"Hi\n\n{written(CALLS[1:], name)}")
    whole = [served.tokenizer.encode(part) for part in parts]
    for position in range(0, len(parts), 2):
        for cut in range(len(parts[position])):
            halves = [
                served.tokenizer.encode(h) for h in (parts[position][:cut], parts[position][cut:])
            ]
            tokens = [
                t for run in (*whole[:position], *halves, *whole[position + 1 :]) for t in run
            ]
            assert seen(served.read(prepared, tokens)) == ("", "Hi", CALLS[1:])


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_cut_anywhere_shows_no_marker_and_completes_no_call(name):
    served, prepared = model(name), prepare(name, "answer")
    tokens = served.tokenizer.encode(written(CALLS[1:2], name))
    for end in range(1, len(tokens)):
        reply = served.read(prepared, tokens[:end], finish="length")
        assert reply.finish_reason == "length"
        begun = reply.text.strip().removesuffix("�")  # too little to tell from text
        assert any(marker.startswith(begun) for marker in prepared.reading.tools.format.markers)
        for call in reply.tool_calls:
            assert call.name == "say"
            assert CALLS[1][1].startswith(call.arguments.partition("�")[0])


@pytest.mark.parametrize("name", FORMATS)
def test_even_nonsense_is_the_same_in_any_deltas(name):
    rng, served = random.Random(3), model(name)
    markers = prepare(name).reading.tools.format.markers
    words = ["function", "{", "}", '"', "\n", " ", "a", "鲸", "<think>", "</think>", *markers * 2]
    words += ["```json", ' name="a">', ' name="a" string="false">', "｜DSML｜", "<"]
    runs = [served.tokenizer.encode(word) for word in words]
    phases = ["undecided", "reasoning", "answer"]
    jobs = [prepare(name, p, t, stop=["a}", "鲸a"]) for p in phases for t in (TOOLS, TOOLS, [])]
    for _ in range(200):
        tokens, prepared = [t for run in rng.choices(runs, k=30) for t in run], rng.choice(jobs)
        whole, split = (served.read(prepared, tokens, r) for r in (None, rng))
        assert seen(whole) == seen(split)
        assert (whole.token_ids, whole.finish_reason) == (split.token_ids, split.finish_reason)
        json.dumps(seen(whole), ensure_ascii=False).encode()  # no stand-in has got out
        if name in ("v3.2", "v4.1", "glm-4.7"):
            assert all(isinstance(json.loads(call.arguments), dict) for call in whole.tool_calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "r1",
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>ping\n```json\n\n```<｜tool▁call▁end｜>",
        ),
        ("v3.1", "<｜tool▁call▁begin｜>ping<｜tool▁sep｜><｜tool▁call▁end｜>"),
        ("kimi", "<|tool_call_begin|>functions.ping:0<|tool_call_end|>"),
        ("qwen3", '<tool_call>\n{"name": "ping"}\n</tool_call>'),
        ("qwen3", '<tool_call>{"arguments": {}, "name": "ping"}</tool_call>'),
    ],
)
def test_a_call_without_arguments_gets_an_empty_object_and_blocks_no_other(name, text):
    reply = parse(text + written(CALLS[2:], name), "answer", name)
    assert seen(reply) == ("", "", [("ping", "{}"), CALLS[2]])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "2", "2"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, "2", 2),
        ({"type": "integer"}, "two", "two"),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "2", "2"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "number"]}, "2", 2),
        ({"$ref": "#/properties/v"}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
        ({}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", float("inf")),
    ],
)
def test_glm_values_are_typed_by_the_schema(schema, text, value):
    tools = [tool("f", {"properties": {"v": schema}, "$defs": {"Code": {"type": "string"}}})]
    call = f"<tool_call>f<arg_key>v</arg_key><arg_value>{text}</arg_value></tool_call>"
    [call] = parse(call, "answer", "glm-4.7", tools=tools).tool_calls
    assert json.loads(call.arguments) == {"v": value}


@pytest.mark.parametrize(
    ("phase", "text", "reasoning", "answer"),
    [
        ("reasoning", "a\n</think>\n\nb", "a", "b"),
        ("reasoning", "<think>\na</think>b", "a", "b"),
        ("reasoning", "never ends ", "never ends", ""),
        ("reasoning", "a</think>b </think> c", "a", "b </think> c"),
        ("undecided", "<think>\na\n</think>\n\nb", "a", "b"),
        ("undecided", " b <think>c</think> ", "", " b <think>c</think> "),
        ("answer", "<think>b", "", "<think>b"),
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_reasoning_is_split_from_the_answer(phase, text, reasoning, answer, tools):
    assert seen(parse(text, phase, tools=tools)) == (reasoning, answer, [])


@pytest.mark.parametrize(
    ("name", "marker"), [("qwen3", "<tool_call>"), ("v3.2", "<｜DSML｜function_calls>")]
)
def test_a_marker_that_is_only_spelled_out_is_text(name, marker):
    end = model(name).tokenizer.encode("</think>")
    tokens = spelled_out("a</think>b") + end + spelled_out(marker)
    assert seen(parse(tokens, name=name)) == ("a</think>b", marker, [])


def test_a_call_that_cannot_be_read_is_shown_as_text():
    reply = parse("<tool_call>ping()</tool_call>", "answer", "qwen3")
    assert (seen(reply), reply.finish_reason) == (("", "ping()", []), "stop")


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "distill-llama"])
@pytest.mark.parametrize("ending", ["", "</think>"])
def test_a_call_that_begins_before_the_end_of_reasoning_is_a_call(name, ending):
    reply = parse(f"I need it.\n\n{written(CALLS[2:], name)}{ending}", name=name)
    assert (seen(reply), reply.finish_reason) == (("I need it.", "", CALLS[2:]), "tool_calls")


def test_markers_that_are_plain_text_do_not_end_reasoning():
    text = written(CALLS[:1])
    assert seen(parse(f"{text}</think>b", name="distill-llama")) == (text, "b", [])


def test_reasoning_can_stay_in_the_text():
    assert seen(parse("a\n</think>\n\nb", separate=False)) == ("", "a\n</think>\n\nb", [])


def test_without_a_reasoning_parser_budgets_and_grammars_still_wait_for_the_answer():
    served = Model(reasoning_parser="none")
    prepared = served.prepare(Chat([user("q")]), thinking_budget=3, regex="b")
    constraint = prepared.request.constraint
    assert (constraint.thinking_budget, constraint.think_end_id) == (3, 1633)
    assert seen(served.read(prepared, "a</think>b")) == ("", "a</think>b", [])


def test_a_regex_keeps_its_leading_space():
    assert parse("a</think> b", tools=[], regex=" b").text == " b"


def test_reasoning_tokens_stop_at_the_end_of_the_reply():
    reply = parse([*spelled_out("abc"), EOS, *spelled_out("def")])
    assert (reply.reasoning_tokens, reply.completion_tokens) == (3, 4)


@pytest.mark.parametrize("tools", [[], TOOLS])
@pytest.mark.parametrize(
    ("stops", "reasoning", "answer", "matched"),
    [
        ({"stop": "\n\n"}, "one\n\ntwo 3", "four 56", "\n\n"),
        ({"stop": "two"}, "one\n\ntwo 3", "four 56\n\nseven ", 1),
        ({"stop": "n "}, "one\n\ntwo 3", "four 56\n\nseve", "n "),
        ({"stop": "</think>"}, "one\n\ntwo 3", "", "</think>"),
        ({"stop_regex": r" \d"}, "one\n\ntwo 3", "four", " 5"),
        ({"stop": "r", "no_stop_trim": True}, "one\n\ntwo 3", "four", "r"),
    ],
)
def test_stops_apply_to_the_answer(stops, reasoning, answer, matched, tools):
    reply = parse("one\n\ntwo 3\n</think>\n\nfour 56\n\nseven ", tools=tools, **stops)
    assert (reply.reasoning, reply.text, reply.matched_stop) == (reasoning, answer, matched)


def test_stops_apply_to_all_of_a_reply_that_keeps_its_reasoning():
    assert parse("one\n\ntwo</think>b", separate=False, stop="\n\n").text == "one"


def test_only_a_stop_that_names_a_marker_ends_calls():
    text = f"a</think>b\n\n{written(CALLS)}"
    assert seen(parse(text, stop=["\n", "ping"])) == ("a", "b", CALLS)
    assert seen(parse(text, stop="<｜tool▁call▁end｜>")) == ("a", "b", CALLS[:1])
