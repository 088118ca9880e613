"""pocket-r1's tokenizer, and copies of it with other models' markers and templates."""

import functools
import json
import tempfile
from pathlib import Path

from llguidance import LLTokenizer

from rorqual.config.deployment import Deployment
from rorqual.config.options import Config
from rorqual.engine.choice import Choice
from rorqual.engine.intake import Intake
from rorqual.engine.params import Chat, Job, Params
from rorqual.engine.reply import joined
from rorqual.protocol.request import Finish, Output
from rorqual.text import grammar
from rorqual.text.calls import CALL_FORMATS
from rorqual.text.tokenizer import Tokenizer
from tests.data import FIXTURES, POCKET

VOCAB = 1664
EOS = 1
TOKENIZER = Tokenizer(POCKET, VOCAB)
TEMPLATES = FIXTURES / "chat"

_QWEN = ["<tool_call>", "</tool_call>"]
_DISTILL = {"add": _QWEN, "drop": "<｜tool"}
_GLM = {"add": CALL_FORMATS["glm47"].markers, "drop": "<｜tool"}
# Each model's template, and how its added tokens differ from R1's.
MODELS = {
    "v3": {"template": "deepseek-v3", "drop": "think>"},
    "r1": {"template": "deepseek-r1"},
    "r1-0528": {"template": "deepseek-r1-0528-qwen3-8b"},
    "r1-0528-qwen3": {"template": "deepseek-r1-0528-qwen3-8b", **_DISTILL},
    "distill-qwen": {"template": "deepseek-r1-distill-qwen-7b", **_DISTILL},
    "distill-llama": {"template": "deepseek-r1-distill-qwen-7b", "drop": "<｜tool"},
    "v3.1": {"template": "deepseek-v3.1"},
    "v3.2": {"add": ["｜DSML｜"]},
    "v4": {"add": ["｜DSML｜", "<｜latest_reminder｜>"]},
    "v4.1": {"add": ["｜DSML｜", "<｜latest_reminder｜>", "<｜System｜>"]},
    "glm-4.7": {"template": "glm-4.7-flash", **_GLM},
    "glm-5.2": {"template": "glm-5.2", **_GLM},
    "kimi": {"template": "kimi-k2", "add": CALL_FORMATS["kimi_k2"].markers, "drop": "<｜tool"},
    "qwen2.5": {"template": "qwen-2.5", **_DISTILL},
    "qwen3": {"template": "qwen-3", **_DISTILL},
}
_FOLDERS = tempfile.TemporaryDirectory()


def tokenizer_folder(template=None, add=(), drop=None):
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    described = json.loads((POCKET / "tokenizer.json").read_bytes())
    tokens = described["added_tokens"]
    for token in tokens:
        if drop and drop in token["content"]:
            token["content"] = f"<unused {token['id']}>"
    tokens += [
        tokens[-1] | {"id": tokens[-1]["id"] + i, "content": c} for i, c in enumerate(add, 1)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    settings = json.loads((POCKET / "tokenizer_config.json").read_bytes())
    settings["chat_template"] = template and (TEMPLATES / f"{template}.jinja").read_text("utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


class Model:
    """The way from a request to its prompt and grammar, and from tokens to its reply."""

    def __init__(self, folder=POCKET, **options):
        config = Config.of(model_path=str(POCKET), tokenizer_path=str(folder), **options)
        self.intake = Intake(Deployment.resolve(config, weights=False))
        self.tokenizer = self.intake.tokenizer

    def prepare(self, prompt, max_length=8192, **params):
        [prepared] = self.intake.prepare([Job(prompt, Params(**params))], max_length)
        return prepared

    def prompt(self, messages, tools=(), **chat):
        return self.tokenizer.decode(self.prepare(Chat(messages, [*tools], **chat)).request.prompt)

    def read(self, prepared, tokens, rng=None, finish="stop"):
        """With `rng`, the tokens come in runs of any length, and the reader looks now and then."""
        tokens = self.tokenizer.encode(tokens) if isinstance(tokens, str) else tokens
        choice = Choice(0, prepared, self.tokenizer, 1)
        left, deltas = [*tokens, EOS] if finish == "stop" else tokens, []
        while not choice.finish_reason:
            size = rng.randint(1, 9) if rng else len(left)
            run, left = left[:size], left[size:]
            choice.absorb([Output(1, run, finish=None if left else Finish(finish))])
            if choice.finish_reason or (rng and choice.has_news and rng.random() < 0.7):
                deltas += choice.take()
        return joined(deltas)

    @functools.cached_property
    def matcher_tokenizer(self) -> LLTokenizer:
        return grammar.matcher_tokenizer(self.tokenizer, [EOS])

    def matcher(self, prepared):
        matcher = grammar.matcher(self.matcher_tokenizer, prepared.request.constraint.grammar)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepted(self, prepared, *texts):
        """Those of `texts` that the request's grammar lets a model write, mask by mask."""
        start = self.matcher(prepared)

        def passes(matcher, token):
            allowed = matcher.compute_bitmask()[token // 8] >> token % 8 & 1
            assert not matcher.is_error(), matcher.get_error()
            return allowed and (token == EOS or matcher.consume_token(token))

        def accepts(matcher, text):
            return all(passes(matcher, token) for token in [*self.tokenizer.encode(text), EOS])

        return [text for text in texts if accepts(start.deep_copy(), text)]


@functools.cache
def model(name="pocket"):
    return Model(tokenizer_folder(**MODELS[name]) if name in MODELS else POCKET)


def user(text):
    return {"role": "user", "content": text}


def tool(name, parameters=None, **more):
    given = {} if parameters is None else {"parameters": parameters}
    return {"type": "function", "function": {"name": name, **given, **more}}


def spelled_out(text):
    """`text` as one token for each byte, so that even a marker is plain text."""
    return [_BYTES[byte] for byte in text.encode()]


_BYTES = [TOKENIZER.token_bytes.index(bytes([byte])) for byte in range(256)]
