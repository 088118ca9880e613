"""A job's prompt, as token ids."""

from array import array
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from rorqual.config.deployment import Deployment
from rorqual.engine.chat import callable_functions, conversation_of
from rorqual.engine.params import Chat, Params, Prompt
from rorqual.engine.work import checkpoint
from rorqual.errors import ContextOverflowError, RequestError
from rorqual.protocol.request import Tokens
from rorqual.text.chat.choose import choose_format
from rorqual.text.prompt_encoder import PromptEncoder
from rorqual.text.reasoning import Phase, opening_phase
from rorqual.text.reply import Tools
from rorqual.text.tokenizer import Tokenizer


class Encoded(NamedTuple):
    ids: Tokens
    phase: Phase  # that the reply starts in


class Prompts:
    """Any thread may use it."""

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        config = deployment.config
        self.format = choose_format(
            tokenizer, config.chat_template, config.tool_call_parser, config.reasoning_parser
        )
        self._tokenizer = tokenizer
        self._encoder = PromptEncoder(tokenizer, checkpoint)
        self._variables = config.template_variables

    def tools(self, chat: Chat) -> Tools | None:
        """The calls that the reply may hold."""
        if not callable_functions(chat):
            return None
        if not (self.format.calls and self.format.markers):
            raise RequestError("tools cannot be used: the model has no known call format", "tools")
        schemas = {t["function"]["name"]: t["function"].get("parameters") for t in chat.tools}
        past = (message.get("tool_calls") for message in chat.messages)
        count = sum(len(calls) for calls in past if isinstance(calls, list))
        return Tools(self.format.calls, self.format.markers, schemas, count)

    def encode(self, prompt: Prompt, params: Params, max_length: int, *, cut: bool) -> Encoded:
        """With `cut`, text beyond `max_length` tokens may be left out instead of refused."""
        if isinstance(prompt, Chat):
            own, effort = prompt.chat_template_kwargs, prompt.reasoning_effort
            variables = self.format.variables(self._variables, effort, own)
            text, phase = self.format.prompt(conversation_of(prompt, variables, params.json_schema))
            return Encoded(self._ids(text, params, max_length, cut), phase)
        if isinstance(prompt, str):
            ids = self._ids(prompt, params, max_length, cut)
            before, after = self._tokenizer.around(ids)
            ids = array("i", before) + ids + array("i", after)
        else:
            ids = given_ids(prompt, self._tokenizer.vocab_size)
        return Encoded(ids, self.phase_after(ids))

    def phase_after(self, ids: Tokens) -> Phase:
        return opening_phase(self._tokenizer.decode(ids[-4:]))

    def _ids(self, text: str, params: Params, max_length: int, cut: bool) -> Tokens:
        if cut or len(text) <= max_length * self._tokenizer.longest_token:
            ids, whole = self._encoder.encode(text, max_length, params.cache_salt)
            if whole or cut:
                if self._tokenizer.has_spare_tokens:
                    check_ids(ids, self._tokenizer.vocab_size, "prompt")
                return ids
        raise ContextOverflowError(f"prompt is over the context of {max_length} tokens", "prompt")


def given_ids(ids: list[int], vocab_size: int) -> Tokens:
    """An agent sends its whole history at each turn, and Python's `min` and `max` are slow."""
    unsigned = array("I")  # several times quicker to fill than a signed one
    try:
        unsigned.fromlist(ids)
    except OverflowError:
        raise _unknown_ids(vocab_size, "prompt") from None
    if unsigned and np.frombuffer(unsigned, np.uint32).max() >= vocab_size:
        raise _unknown_ids(vocab_size, "prompt")
    return array("i", unsigned.tobytes())


def check_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise _unknown_ids(vocab_size, param)


def _unknown_ids(vocab_size: int, param: str) -> RequestError:
    return RequestError(f"{param} takes token ids from 0 to {vocab_size - 1}", param)
