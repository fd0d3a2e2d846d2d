"""Exact speculative decoding. Only the names listed here are public."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forerun.drafter import Drafter, DraftRequest, Proposal
    from forerun.engine.results import Chunk, Completion, Stats, TokenLogprob, ToolCall
    from forerun.errors import ForerunError
    from forerun.llm import LLM
    from forerun.sampling.params import SamplingParams

    __version__: str

__all__ = [
    "LLM",
    "Chunk",
    "Completion",
    "DraftRequest",
    "Drafter",
    "ForerunError",
    "Proposal",
    "SamplingParams",
    "Stats",
    "TokenLogprob",
    "ToolCall",
]

# Imported on first use, so that the command can handle Ctrl-C from its first moment.
_MODULES = ("errors", "sampling.params", "engine.results", "drafter", "llm")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("forerun")
    if name in __all__:
        for path in _MODULES:
            module = importlib.import_module(f"forerun.{path}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'forerun' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
