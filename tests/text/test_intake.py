"""What a job's options become in its request."""

import json
import logging
import shutil
from array import array

import pytest

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.engine.intake import Intake, needs_grammar
from rorqual.engine.params import Chat, Job, Params
from rorqual.errors import ContextOverflowError, RequestError
from tests.data import FIXTURES, POCKET
from tests.text.pocket import Model, model, tool, user


def intake_with(folder, generation_config, **options):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(POCKET / name, folder / name)
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return Intake(Deployment.resolve(Config.of(model_path=str(folder), **options), weights=False))


def test_priority_and_salt_reach_the_scheduler_with_a_compact_prompt():
    request = model().prepare([5, 6], priority=-3, cache_salt="a").request
    assert (request.priority, request.cache_salt, request.prompt) == (-3, "a", array("i", [5, 6]))


@pytest.mark.parametrize(("defaults", "expected"), [("model", (0.6, 0.95)), ("openai", (1, 1))])
def test_sampling_defaults_are_chosen_and_logged(tmp_path, caplog, defaults, expected):
    caplog.set_level(logging.INFO, "rorqual")
    intake = intake_with(tmp_path, {"temperature": 0.6, "top_p": 0.95}, sampling_defaults=defaults)
    [prepared] = intake.prepare([Job("a", Params())], 99)
    assert (prepared.request.sampling.temperature, prepared.request.sampling.top_p) == expected
    assert "temperature {}, top_p {}".format(*expected) in caplog.text


def test_an_unused_max_new_tokens_is_logged(tmp_path, caplog):
    intake_with(tmp_path, {"max_new_tokens": 8})
    assert "max_new_tokens" in caplog.text


def test_all_of_glms_stop_ids_end_a_reply(tmp_path):
    shutil.copyfile(FIXTURES / "models" / "GLM-5.2" / "config.json", tmp_path / "config.json")
    config = Config.of(model_path=str(tmp_path), skip_tokenizer_init=True)
    [prepared] = Intake(Deployment.resolve(config, weights=False)).prepare([Job([5], Params())], 99)
    assert prepared.request.stop_token_ids == {154820, 154827, 154829}


def test_auto_truncation_cuts_max_tokens_and_then_the_prompt():
    with pytest.raises(ContextOverflowError):
        model().prepare([5] * 10, 16, max_tokens=14)
    served = Model(allow_auto_truncate=True)
    assert served.prepare([5] * 10, 16, max_tokens=14).request.max_tokens == 6
    text = "Mia owns 32 pens. " * 100_000
    request = served.prepare(text, 16, max_tokens=14).request
    assert (list(request.prompt), request.max_tokens) == (
        served.tokenizer.encode_plain(text[:99])[:15],
        1,
    )


def test_too_many_ids_are_refused_before_any_is_looked_at():
    with pytest.raises(ContextOverflowError, match="17 tokens"):
        model().prepare([-1] * 17, 16)
    assert len(model().prepare([5] * 16, 16, max_tokens=0).request.prompt) == 16


@pytest.mark.parametrize("unknown", [-1, 1664, 2**31, -(2**31), 2**32 + 5, 10**30])
def test_an_id_outside_the_vocabulary_is_refused(unknown):
    assert list(model().prepare([0, 1663]).request.prompt) == [0, 1663]
    with pytest.raises(RequestError, match="from 0 to 1663"):
        model().prepare([5, unknown, 5])


def test_a_calls_prompts_share_what_they_have_in_common():
    jobs = [Job(f"a{i}", Params(logit_bias={5: 1}, regex="a+")) for i in range(3)]
    requests = [prepared.request for prepared in model().intake.prepare(jobs, 99)]
    assert len({(id(r.sampling), id(r.constraint.grammar)) for r in requests}) == 1


def test_schemas_that_only_python_takes_for_equal_are_not_shared():
    jobs = [Job("a", Params(json_schema={"const": value})) for value in (1, True)]
    texts = [model().accepted(p, "1", "true") for p in model().intake.prepare(jobs, 99)]
    assert texts == [["1"], ["true"]]


def test_only_tools_that_need_a_grammar_wait_for_the_compiler():
    def needs(*tools, **chat):
        job = Job(Chat([user("q")], [*tools], **chat), Params())
        [prepared] = model().intake.prepare([job], 999)
        assert needs_grammar(job) == (prepared.request.constraint is not None)
        return needs_grammar(job)

    assert not needs(tool("f")) and not needs(tool("f", strict=True), tool_choice="none")
    assert needs(tool("f", strict=True)) and needs(tool("f"), parallel_tool_calls=False)


@pytest.mark.parametrize("option", ["stop", "stop_regex", "regex", "structural_tag"])
def test_options_that_need_text_are_refused_without_a_tokenizer(option):
    with pytest.raises(RequestError, match=f"^{option} cannot be used with --skip-tokenizer-init"):
        Model(skip_tokenizer_init=True).prepare([5], **{option: "a"})
