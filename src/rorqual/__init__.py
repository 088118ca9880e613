"""A fast inference server for DeepSeek's models."""

from importlib import import_module
from typing import TYPE_CHECKING

from rorqual.errors import ConfigError, EngineError, OverloadedError, RequestError, RorqualError
from rorqual.version import __version__ as __version__

if TYPE_CHECKING:
    from rorqual.engine.engine import Engine
    from rorqual.engine.params import Chat, Params
    from rorqual.engine.reply import Completion
    from rorqual.protocol.request import TokenLogprob
    from rorqual.text.reply import ToolCall

__all__ = [
    "Chat", "Completion", "ConfigError", "Engine", "EngineError", "OverloadedError", "Params",
    "RequestError", "RorqualError", "TokenLogprob", "ToolCall",
]  # fmt: skip

# Imported on first use, so that the command line and the workers don't pay for them.
_MODULES = {
    "Chat": "engine.params",
    "Completion": "engine.reply",
    "Engine": "engine.engine",
    "Params": "engine.params",
    "TokenLogprob": "protocol.request",
    "ToolCall": "text.reply",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'rorqual' has no attribute {name!r}")
    return getattr(import_module(f"rorqual.{_MODULES[name]}"), name)
