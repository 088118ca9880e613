"""The serve flags: one for each field of `Config`, which gives their types and defaults."""

import argparse
import os
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import msgspec

from rorqual.cli.sglang_flags import add_sglang_flags, apply_sglang_flags
from rorqual.core.config import Config, flag
from rorqual.core.deployment import Deployment
from rorqual.core.errors import ConfigError

API_KEY_VARIABLE = "RORQUAL_API_KEY"

HELP = {
    "model": {
        "model_path": "a checkpoint's folder, or its id on the Hugging Face hub (required)",
        "tokenizer_path": "take the tokenizer from here instead",
        "skip_tokenizer_init": "load no tokenizer; requests and replies hold token ids",
        "trust_remote_code": "accepted, though no code from a checkpoint is ever run",
        "load_format": "dummy fills the weights at random, and needs only config.json",
        "device": "auto takes a GPU if there is one; cuda covers AMD too",
        "dtype": "the type of activations, of the KV cache and of weights that are not FP8",
        "context_length": "the most tokens in a request, prompt and output (default: the model's)",
        "random_seed": "makes requests that bring no seed repeatable",
    },
    "parallelism": {
        "tp_size": "GPUs that one copy of the model spans, over all nodes",
        "dp_size": "replicas; with --enable-dp-attention, attention groups within --tp",
        "ep_size": "groups that the experts are divided among, within --tp",
        "enable_dp_attention": "give each of --dp attention groups its own requests and KV cache",
        "nnodes": "machines; each runs the same line but for --node-rank",
        "node_rank": "this machine's number; node 0 serves HTTP",
        "dist_init_addr": "node 0's HOST:PORT, on a trusted network",
        "dist_timeout": "seconds to wait for another rank",
        "dist_backend": "auto is NCCL (RCCL on AMD) on GPUs, and Gloo on CPUs",
        "disable_custom_all_reduce": "use NCCL for small all-reduces too",
    },
    "memory and scheduling": {
        "mem_fraction_static": "share of GPU memory for weights and KV cache (default: measured)",
        "max_total_tokens": "the most tokens in the KV cache",
        "max_running_requests": "the most requests that run at once",
        "max_queued_requests": "past this many waiting requests, new ones get a 429",
        "chunked_prefill_size": "a ceiling on prefill tokens in a step, or -1 for none",
        "page_size": "tokens in a page of the KV cache",
        "disable_radix_cache": "reuse no prefixes between requests",
    },
    "graphs and compilation": {
        "disable_cuda_graph": "launch every kernel from Python",
        "cuda_graph_max_bs": "the largest batch that decodes in a CUDA graph",
        "enable_torch_compile": "compile decode on a CPU; a GPU runs fused kernels either way",
        "torch_compile_max_bs": "the largest batch that decodes in compiled code",
    },
    "speculation": {
        "speculative_algorithm": "NEXTN and EAGLE are one (default: on if there is an MTP layer)",
        "speculative_draft_model_path": "an exported MTP layer (default: the checkpoint's own)",
        "speculative_num_steps": "the depth of the draft tree (default: 3)",
        "speculative_eagle_topk": "branches kept at each depth; 1 is a chain (default: 1)",
        "speculative_num_draft_tokens": "tokens verified, the root included (default: steps + 1)",
        "disable_adaptive_speculation": "always draft the whole tree, even where that is slower",
    },
    "server": {
        "host": "the address to listen on",
        "port": "the port to listen on",
        "served_model_name": "the name in /v1/models and in metrics (default: --model-path)",
        "chat_template": "a template file to use instead of the checkpoint's",
        "reasoning_parser": "such as deepseek-r1 (default: detected from the checkpoint)",
        "tool_call_parser": "such as deepseekv3 (default: detected from the checkpoint)",
        "stream_interval": "tokens to gather for each streamed event",
        "file_storage_path": "the folder that keeps uploaded files and batch jobs",
        "watchdog_timeout": "seconds without progress before the workers are restarted",
        "log_level": "the least severe messages to log",
    },
}

# SGLang's own aliases, and the prefixes of its flags that people type.
ALIASES = {
    "model_path": ["--model"],
    "trust_remote_code": ["--trust-remote"],
    "tp_size": ["--tp", "--tensor-parallel-size"],
    "dp_size": ["--dp", "--data-parallel-size"],
    "ep_size": ["--ep", "--expert-parallel-size"],
    "dist_init_addr": ["--nccl-init-addr"],
    "mem_fraction_static": ["--mem-fraction"],
    "disable_radix_cache": ["--disable-radix"],
    "cuda_graph_max_bs": ["--cuda-graph-max-bs-decode"],
    "speculative_algorithm": ["--speculative-algo"],
    "speculative_draft_model_path": ["--speculative-draft", "--speculative-draft-model"],
}
_SYNONYMS = {"half": "float16", "float": "float32", "warn": "warning"}
_METAVARS = {int: "N", float: "X", "path": "PATH", "addr": "HOST:PORT", "template": "FILE"}


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    """Every flag of `rorqual serve`, so that a launch line can be given to any command."""
    fields = {field.name: field for field in msgspec.structs.fields(Config)}
    groups = {title: parser.add_argument_group(title) for title in HELP}
    for title, options in HELP.items():
        for option, text in options.items():
            names = flag(option), *ALIASES.get(option, ())
            groups[title].add_argument(*names, **_argument(fields[option], text))
    groups["server"].add_argument(
        "--api-key",
        metavar="KEY",
        help=f"the bearer token that clients send; {API_KEY_VARIABLE} keeps it out of `ps`",
    )
    add_sglang_flags(parser)


def config_from(args: argparse.Namespace) -> Config:
    if not args.model_path:
        raise ConfigError("--model-path is required: a checkpoint's folder, or its id on the hub")
    options = {option: getattr(args, option) for option in Config.__struct_fields__}
    return apply_sglang_flags(args, Config.of(**options))


def deployment_on_paper(args: argparse.Namespace) -> Deployment:
    """For commands that start nothing, and so need neither weights nor node 0's address."""
    address = {"dist_init_addr": args.dist_init_addr or "localhost:1"}
    return Deployment.resolve(
        config_from(argparse.Namespace(**vars(args) | address)), weights=False
    )


def api_key_from(args: argparse.Namespace) -> str | None:
    """The key is no part of `Config`, which is logged, reported and sent to workers."""
    key = os.environ.get(API_KEY_VARIABLE) if args.api_key is None else args.api_key
    # An empty key is usually an unset shell variable, and must not leave the server open.
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        source = API_KEY_VARIABLE if args.api_key is None else "--api-key"
        raise ConfigError(f"{source} must be printable ASCII, not empty, with no space around it")
    return key


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type."""

    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def _argument(field: msgspec.structs.FieldInfo, text: str) -> dict[str, Any]:
    kind = field.type
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": "store_true", "help": text}
    default = None if field.required else field.default
    common = {
        "default": default,
        "help": text if default is None else f"{text} (default: {default})",
    }
    if get_origin(kind) is Literal:
        return common | {"choices": get_args(kind), "type": _spelled_as(get_args(kind))}
    metavar = _METAVARS.get(kind) or _METAVARS.get(field.name.rpartition("_")[2], "NAME")
    return common | {"type": kind, "metavar": metavar}


def _spelled_as(choices: tuple[str, ...]) -> Callable[[str], str]:
    spellings = _SYNONYMS | {choice.lower(): choice for choice in choices}
    return lambda text: spellings.get(text.lower(), text)
