"""Every option, named as its flag is."""

from typing import Literal

import msgspec

from rorqual.core.errors import ConfigError

_POSITIVE = (
    "context_length", "tp_size", "dp_size", "ep_size", "nnodes", "dist_timeout", "page_size",
    "max_total_tokens", "max_running_requests", "max_queued_requests", "cuda_graph_max_bs",
    "torch_compile_max_bs", "speculative_num_steps", "speculative_eagle_topk",
    "speculative_num_draft_tokens", "watchdog_timeout", "stream_interval",
)  # fmt: skip


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the user asked for. None leaves the choice to the checkpoint or the device."""

    model_path: str
    tokenizer_path: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    device: Literal["auto", "cuda", "cpu"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    context_length: int | None = None
    random_seed: int | None = None

    tp_size: int = 1
    dp_size: int = 1
    ep_size: int = 1
    enable_dp_attention: bool = False
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    dist_timeout: float = 600
    dist_backend: Literal["auto", "nccl", "gloo"] = "auto"
    disable_custom_all_reduce: bool = False

    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    max_running_requests: int | None = None
    max_queued_requests: int = 16384
    chunked_prefill_size: int = 8192
    page_size: int | None = None
    disable_radix_cache: bool = False

    disable_cuda_graph: bool = False
    cuda_graph_max_bs: int | None = None
    enable_torch_compile: bool = False
    torch_compile_max_bs: int = 32

    speculative_algorithm: Literal["NEXTN", "EAGLE", "NONE"] | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_draft_tokens: int | None = None
    disable_adaptive_speculation: bool = False

    host: str = "127.0.0.1"
    port: int = 30000
    served_model_name: str | None = None
    chat_template: str | None = None
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    stream_interval: int = 1
    file_storage_path: str | None = None
    watchdog_timeout: float = 300
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"

    @classmethod
    def of(cls, **options: object) -> "Config":
        """Like the constructor, but checks names and types too."""
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(str(error)) from None

    def __post_init__(self) -> None:
        for option in _POSITIVE:
            value = getattr(self, option)
            if value is not None and not value > 0:
                raise ConfigError(f"{flag(option)} must be above 0, not {value}")
        if self.mem_fraction_static is not None and not 0 < self.mem_fraction_static <= 1:
            raise ConfigError("--mem-fraction-static must be above 0 and at most 1")
        if self.chunked_prefill_size < 1 and self.chunked_prefill_size != -1:
            raise ConfigError("--chunked-prefill-size must be above 0, or -1 for no ceiling")
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port must be from 0 to 65535, not {self.port}")
        if not 0 <= self.node_rank < self.nnodes:
            raise ConfigError(f"--node-rank must be below --nnodes {self.nnodes}, counting from 0")
        if self.nnodes > 1 and not self.dist_init_addr:
            raise ConfigError("--nnodes above 1 needs --dist-init-addr HOST:PORT, node 0's address")
