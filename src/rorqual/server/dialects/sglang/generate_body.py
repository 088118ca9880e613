"""The body of /generate, and the jobs that it asks for."""

import secrets
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, UnsetType

from rorqual.engine.params import (
    AskedIds,
    CacheSalt,
    Choices,
    Count,
    Job,
    Priority,
    Seed,
    SharedParams,
    TopLogprobs,
    checked,
)
from rorqual.errors import RequestError
from rorqual.server.dialects.id_lists import is_batch
from rorqual.server.dialects.options import Label, first_given, salt

Start = Annotated[int, Meta(ge=-1)]

_DEFAULT_MAX_TOKENS = 128


class SamplingParams(SharedParams, frozen=True, kw_only=True, forbid_unknown_fields=False):
    max_new_tokens: Count | UnsetType | None = UNSET  # null fills the context
    min_new_tokens: Count = 0
    n: Choices = 1
    sampling_seed: Seed | None = None
    spaces_between_special_tokens: bool = True  # it only ever meant anything to slow tokenizers


class GenerateBody(msgspec.Struct, frozen=True, kw_only=True):
    """With a list of prompts, an option is one value for all of them or a list of one each."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] = SamplingParams()
    thinking_budget: Count | None = None
    stream: bool = False
    rid: Label | list[Label] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] = -1
    top_logprobs_num: TopLogprobs | list[TopLogprobs] = 0
    token_ids_logprob: list[Count | AskedIds | None] = []
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    data_parallel_rank: Count | None = None
    priority: Priority = 0
    cache_salt: CacheSalt | list[CacheSalt | None] | None = None
    extra_key: CacheSalt | list[CacheSalt | None] | None = None
    model: Label | None = None  # routers add it

    def prompts(self) -> tuple[list[Any], bool]:
        """The prompts, and whether they came as a list."""
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("give either text or input_ids", "text")
        if self.text is not None:
            return ([self.text], False) if isinstance(self.text, str) else (self.text, True)
        ids = self.input_ids or []
        listed = is_batch(ids, "input_ids", "token ids, or lists of them")
        return (ids, True) if listed else ([ids], False)

    def jobs(self, prompts: list[Any]) -> list[Job]:
        def each(name: str) -> list[Any]:
            value = getattr(self, name)
            if name == "token_ids_logprob" and all(isinstance(item, int) for item in value):
                return [checked(value, AskedIds, name)] * len(prompts)
            if not isinstance(value, list):
                return [value] * len(prompts)
            if len(value) != len(prompts):
                problem = f"{name} has {len(value)} items for {len(prompts)} prompts"
                raise RequestError(problem, name)
            return value

        jobs = []
        for prompt, sampling, rid, cache_salt, scored, start, top, ids in zip(
            prompts,
            each("sampling_params"),
            each("rid"),
            map(salt, each("cache_salt"), each("extra_key")),
            each("return_logprob"),
            each("logprob_start_len"),
            each("top_logprobs_num"),
            each("token_ids_logprob"),
        ):
            if isinstance(ids, int):
                problem = "token_ids_logprob must be ids, or lists of them"
                raise RequestError(problem, "token_ids_logprob")
            limited = sampling.max_new_tokens is not UNSET
            params = sampling.to_params(
                max_tokens=sampling.max_new_tokens if limited else None,
                min_tokens=sampling.min_new_tokens,
                seed=sampling.sampling_seed,
                thinking_budget=first_given(sampling.thinking_budget, self.thinking_budget),
                logprobs=top if scored else None,
                logprob_token_ids=ids if scored and ids else [],
                prompt_logprobs_from=start + 1 if scored and start >= 0 else None,
                priority=self.priority,
                cache_salt=cache_salt,
            )
            ceiling, label = None if limited else _DEFAULT_MAX_TOKENS, rid or secrets.token_hex(16)
            jobs.append(Job(prompt, params, sampling.n, ceiling, self.data_parallel_rank, label))
        return jobs
