"""Reading a body that was written for OpenAI, Anthropic, SGLang or vLLM.

A field is one of five kinds. The body's struct declares it; it is another spelling of one that the
struct declares; it cannot change the answer; it would change the answer in a way that we do not
offer, and is refused; or it is unknown, and is named to the client and in the log.
"""

from collections.abc import Container
from functools import cache
from typing import Any, TypeVar, get_args

import msgspec

from rorqual.engine.params import Json, checked
from rorqual.errors import RequestError
from rorqual.server.dialects.encoding import encode
from rorqual.server.dialects.reasoning import ConversationBody

Body = TypeVar("Body", bound=msgspec.Struct)

_ALIASES = {
    "request_id": "rid",
    "routed_dp_rank": "data_parallel_rank",
    "include_stop_str_in_output": "no_stop_trim",
    "thinking_token_budget": "thinking_budget",
    "max_thinking_tokens": "thinking_budget",
    "custom_params.thinking_budget": "thinking_budget",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_grammar": "ebnf",
    "structured_outputs.json": "json_schema",
    "structured_outputs.regex": "regex",
    "structured_outputs.grammar": "ebnf",
    "structured_outputs.choice": "guided_choice",
    "structured_outputs.structural_tag": "structural_tag",
}
# Each API has its own name for these, and takes the others' too.
_SYNONYMS = (
    ("max_tokens", "max_new_tokens", "max_output_tokens", "max_completion_tokens"),
    ("min_tokens", "min_new_tokens"),
    ("seed", "sampling_seed"),
    ("stop", "stop_sequences"),
)
_CONTAINERS = ("custom_params", "structured_outputs")  # whose keys count as fields

_HARMLESS = frozenset({
    # Who is asking, and how it is billed, logged or routed.
    "user", "metadata", "safety_identifier", "client_metadata", "store", "service_tier", "speed",
    "session_id", "conversation_id", "routing_key", "custom_labels", "no_logs", "log_metrics",
    "inference_geo", "external_trace_header", "include_obfuscation", "billing_policy",
    "storage_routing", "access_programs", "diagnostics", "fallbacks",
    # Hints that affect speed alone. Every prefix is cached, and drafts are the server's affair.
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control",
    "prediction", "guided_decoding_backend", "kv_hints",
    # Controls that only OpenAI's own models and hosted tools have.
    "verbosity", "summary", "generate_summary", "max_tool_calls", "truncation",
    "spaces_between_special_tokens",  # it only ever meant anything to slow tokenizers
})  # fmt: skip

# Those that some body takes, so that one in the wrong place is refused and not ignored.
_OPTIONS = {*ConversationBody.__struct_fields__}.union(*_SYNONYMS) - _HARMLESS - {"model", "stream"}

_MEDIA = ("image_data", "video_data", "audio_data")

# Each is accepted at the value that asks for nothing, and when it is empty, false or zero.
_UNSUPPORTED: Json = {
    "n": 1,
    "best_of": 1,
    "beam_width": 1,
    "length_penalty": 1,
    "modalities": ["text"],
    "tool_choice": "none",
    "resumption": {"type": "disabled"},
} | dict.fromkeys(
    """
    tools response_format continue_final_message compaction thread
    suffix audio functions function_call web_search_options moderation background conversation
    prompt context_management container mcp_servers echo logprobs top_logprobs input_ids task
    use_beam_search bad_words allowed_token_ids truncate_prompt_tokens prompt_logprobs documents
    logprob_token_ids chat_template add_special_tokens repetition_detection logits_processors
    guided_whitespace_pattern kv_transfer_params vllm_xargs prompt_embeds watermark watermarking
    lora_path lora_id session_params custom_logit_processor input_embeds
    require_reasoning bootstrap_host bootstrap_port bootstrap_room
    positional_embed_overrides bidir_prefix_len multi_item_delimiter_indices token_indices_to_pool
    return_bytes return_entropy return_hidden_states return_routed_experts return_indexer_topk
    return_sampling_mask return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs
    return_tokens_as_token_ids return_prompt_text return_token_strs token_ids_logprob_rows
    """.split()  # noqa: SIM905
    + list(_MEDIA)
)

# SGLang's documented thinking budget is a pickled class in hex. We only look for its name.
_BUDGET_PROCESSOR = b"ThinkingBudgetLogitProcessor".hex()


class FieldReader:
    def __init__(self) -> None:
        self.unknown: list[str] = []
        self.spellings: dict[str, str] = {}  # the client's name for an option, where ours differs

    def read(self, fields: Json, kind: type[Body]) -> Body:
        """Numbers and booleans may come as strings, as pydantic lets them in the other servers."""
        declared = self._declared(fields, kind, "")
        try:
            return checked(declared, kind, strict=False)
        except RequestError as error:
            raise self.respelled(error) from None

    def respelled(self, error: RequestError) -> RequestError:
        """`error` with the field at fault under the name that the client used."""
        ours = error.param or ""
        head, bracket, rest = ours.partition("[")
        if head not in self.spellings:
            return error
        theirs = self.spellings[head] + bracket + rest
        message = str(error)
        if message.startswith(ours):
            message = theirs + message.removeprefix(ours)
        return type(error)(message, theirs)

    def _declared(self, fields: Json, kind: type[msgspec.Struct], place: str) -> Json:
        inner_kinds, declared = _inner_kinds(kind), dict[str, Any]()
        for given, value in _asked(fields).items():
            name = given if given in inner_kinds else _our_name(given, inner_kinds)
            if name not in inner_kinds:
                self._set_aside(given, value, place)
                continue
            if inner := inner_kinds[name]:
                value = self._descend(value, inner, f"{place}{name}.")
            if declared.setdefault(name, value) != value:
                raise RequestError(f"{place}{given} is given twice, under two names", place + given)
            if name != given:
                self.spellings[name] = given
        return declared

    def _descend(self, value: object, kind: type[msgspec.Struct], place: str) -> object:
        if isinstance(value, list):
            return [self._declared(v, kind, place) if isinstance(v, dict) else v for v in value]
        return self._declared(value, kind, place) if isinstance(value, dict) else value

    def _set_aside(self, name: str, value: object, place: str) -> None:
        ours = _ALIASES.get(name, name)
        if ours in _OPTIONS:
            raise RequestError(f"{place}{name} is not taken at this place", place + name)
        if name in _UNSUPPORTED or name.partition(".")[0] in _CONTAINERS:
            idle = _UNSUPPORTED.get(name)
            each = value if isinstance(value, list) else [value]  # /generate has one a prompt
            if value and value != idle and any(item not in (None, "", []) for item in each):
                allowed = f", except as {encode(idle).decode()}" if idle else ""
                reason = ": the model takes only text" if name in _MEDIA else ""
                param = place + name[:100]
                raise RequestError(f"{param} is not supported{allowed}{reason}", param)
        elif name not in _HARMLESS:
            self.unknown.append(place + name)


def _our_name(given: str, declared: Container[str]) -> str:
    alike = next((names for names in _SYNONYMS if given in names), [_ALIASES.get(given, given)])
    return next((name for name in alike if name in declared), given)


def _asked(fields: Json) -> Json:
    """`fields` without the values that ask for nothing, and with the containers opened."""
    asked = dict(fields)
    for container in _CONTAINERS:
        if isinstance(inner := asked.get(container), dict):
            del asked[container]
            asked |= {f"{container}.{name}": value for name, value in inner.items()}
    if asked.pop("structured_outputs.json_object", False):
        asked.setdefault("structured_outputs.json", {"type": "object"})
    if _BUDGET_PROCESSOR in str(asked.get("custom_logit_processor")):
        del asked["custom_logit_processor"]
    if asked.get("thinking_token_budget") == -1:
        del asked["thinking_token_budget"]
    if asked.get("logprobs") is False:  # a chat's default, which clients send to completions too
        del asked["logprobs"]
    for name in ("stop", "stop_sequences", "stop_regex"):
        if isinstance(stops := asked.get(name), str | list):
            asked[name] = [s for s in stops if s != ""] if isinstance(stops, list) else stops or []
    # SGLang gives a null max_new_tokens a meaning of its own.
    return {name: v for name, v in asked.items() if v is not None or name == "max_new_tokens"}


@cache
def _inner_kinds(kind: type[msgspec.Struct]) -> dict[str, type[msgspec.Struct] | None]:
    """`kind`'s fields, each with the struct that it holds, unless that refuses unknown fields."""

    def inner(annotation: Any) -> type[msgspec.Struct] | None:
        for option in (annotation, *get_args(annotation)):
            if isinstance(option, type) and issubclass(option, msgspec.Struct):
                return None if option.__struct_config__.forbid_unknown_fields else option
        return None

    return {field.name: inner(field.type) for field in msgspec.structs.fields(kind)}
