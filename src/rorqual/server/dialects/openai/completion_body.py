"""The body of a text completion."""

from typing import Any

from rorqual.engine.params import Choices, Count, TopLogprobs
from rorqual.server.dialects.id_lists import is_batch
from rorqual.server.dialects.options import GenerationBody, ResponseFormat, StreamOptions


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: Count | None = None
    n: Choices = 1
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        prompt, expected = self.prompt, "text, token ids, or a list of either"
        if isinstance(prompt, str) or (prompt and not is_batch(prompt, "prompt", expected)):
            return [prompt]
        return prompt
