"""/tokenize and /detokenize, which SGLang and vLLM spell almost alike."""

from typing import Annotated, Any

import msgspec

from rorqual.engine.params import Count, Json
from rorqual.errors import RequestError
from rorqual.server.dialects.exchange import Query
from rorqual.server.dialects.id_lists import is_batch
from rorqual.server.dialects.openai.chat_body import ChatBody
from rorqual.server.dialects.options import Label

MAX_TEXTS = 16384  # in one call


class TokenizeBody(ChatBody, frozen=True, kw_only=True):
    """Either `prompt`, or `messages` with any of a chat's options."""

    messages: list[Json] = []
    prompt: str | Annotated[list[str], msgspec.Meta(max_length=MAX_TEXTS)] | None = None
    add_special_tokens: bool = True  # to a prompt; a chat's are its template's affair


class DetokenizeBody(msgspec.Struct, frozen=True):
    tokens: list[Count | list[Count]]
    skip_special_tokens: bool = True
    model: Label | None = None


class Tokenize(Query):
    body_type = TokenizeBody
    asked: TokenizeBody

    def _answer(self) -> Json:
        asked = self.asked
        if (asked.prompt is None) == (not asked.messages):
            raise RequestError("give either prompt or messages", "prompt")
        answer: Json
        if isinstance(asked.prompt, list):
            each = [self._ids(text) for text in asked.prompt]
            answer = {"tokens": each, "count": [len(ids) for ids in each]}
        else:
            plain = asked.prompt is not None
            ids = self._ids(asked.prompt or "") if plain else list(self.prompt_ids(asked.chat()))
            answer = {"tokens": ids, "count": len(ids)}
        return answer | {"max_model_len": self.service.check_running().max_length}

    def _ids(self, text: str) -> list[int]:
        tokenizer = self.service.intake.needed_for("prompt")
        if not text:
            return list(tokenizer.encode_plain("")) if self.asked.add_special_tokens else []
        ids = list(self.prompt_ids(text))
        return ids if self.asked.add_special_tokens else list(tokenizer.encode(text))


class Detokenize(Query):
    body_type = DetokenizeBody
    asked: DetokenizeBody

    def _answer(self) -> Json:
        tokens: list[Any] = self.asked.tokens
        listed = is_batch(tokens, "tokens", "token ids, or lists of them")
        text = [self._text(ids) for ids in tokens] if listed else self._text(tokens)
        return {"text": text, "prompt": text}  # SGLang's name for it, and vLLM's

    def _text(self, ids: list[int]) -> str:
        tokenizer = self.service.intake.needed_for("tokens")
        self.count(len(ids) or 1, "tokens")
        if ids and max(ids) >= (size := self.service.deployment.model.vocab_size):
            raise RequestError(f"tokens takes token ids from 0 to {size - 1}", "tokens")
        return tokenizer.decode(
            ids, tokenizer.special_ids if self.asked.skip_special_tokens else ()
        )
