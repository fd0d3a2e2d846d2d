"""The options with which a model is loaded."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from forerun.drafter import Drafter
from forerun.errors import InputError
from forerun.speculation.verifiers import VERIFIERS
from forerun.utils.checks import check_choice, check_integer, is_list, refuse
from forerun.utils.machine import parse_size, physical_cores
from forerun.weights.layout import PRECISIONS

DraftChoice: TypeAlias = str | os.PathLike[str] | Drafter
DRAFT_KEYWORDS = ("auto", "none", "lookup", "self")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_DRAFT_TOKENS = 64
_MAX_THREADS = 1024


@dataclass(frozen=True)
class EngineConfig:
    drafts: Sequence[DraftChoice]
    draft_tokens: int | None
    verify: str
    precision: str
    context: int | None
    threads: int
    memory: int | None
    backend: str
    device: str | None
    draft_device: str | None


def checked_settings(
    *,
    draft: DraftChoice | Sequence[DraftChoice] | None,
    draft_tokens: int | Literal["auto"],
    verify: str,
    precision: str,
    context: int | None,
    threads: int | None,
    memory: int | str | None,
    backend: str = "auto",
    device: str | None = None,
    draft_device: str | None = None,
) -> EngineConfig:
    """Takes the options as `LLM` documents them."""
    check_choice("precision", precision, ["auto", *PRECISIONS, "fp16", "fp32"])
    length = None
    if draft_tokens != "auto":
        length = check_integer("draft_tokens", draft_tokens, 0, MAX_DRAFT_TOKENS)
    threads = physical_cores() if threads is None else threads
    return EngineConfig(
        drafts=checked_drafts(draft),
        draft_tokens=length,
        verify=check_choice("verify", verify, VERIFIERS),
        precision=precision,
        context=None if context is None else check_integer("context", context, 2),
        threads=check_integer("threads", threads, 1, _MAX_THREADS),
        memory=None if memory is None else parse_size("memory", memory),
        backend=check_choice("backend", backend, ["auto", "native", "torch"]),
        device=_checked_device("device", device),
        draft_device=_checked_device("draft_device", draft_device),
    )


def _checked_device(name: str, device: object) -> str | None:
    if device is None or device == "auto":
        return None
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]{0,2}))?", str(device)):
        raise refuse(name, "cpu, mps, cuda, or one GPU such as cuda:1", device)
    return str(device)


def checked_drafts(draft: Any) -> list[DraftChoice]:
    choices: list[DraftChoice] = []
    for choice in draft if is_list(draft) else ["none" if draft is None else draft]:
        if not isinstance(choice, str | os.PathLike | Drafter):
            raise refuse("draft", "auto, none, lookup, self, a model or a Drafter", choice)
        if choice not in choices:
            choices.append(choice)
    if "none" in choices and len(choices) > 1:
        raise InputError("draft cannot be both none and something else; leave one out")
    return choices
