"""The options with which a model is loaded."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from forerun.checks import check_choice, check_integer, is_list, refuse
from forerun.errors import InputError
from forerun.machine import parse_size, physical_cores
from forerun.models.layout import PRECISIONS
from forerun.speculation.drafter import Drafter
from forerun.speculation.verifiers import VERIFIERS

DraftChoice: TypeAlias = str | os.PathLike[str] | Drafter
DRAFT_KEYWORDS = ("auto", "none", "lookup", "self")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MAX_DRAFT_TOKENS = 64
_MAX_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    drafts: Sequence[DraftChoice]
    draft_tokens: int | None
    verify: str
    precision: str
    context: int | None
    threads: int
    memory: int | None


def checked_settings(
    *,
    draft: DraftChoice | Sequence[DraftChoice] | None,
    draft_tokens: int | Literal["auto"],
    verify: str,
    precision: str,
    context: int | None,
    threads: int | None,
    memory: int | str | None,
) -> Settings:
    """Takes the options as `LLM` documents them."""
    check_choice("precision", precision, ["auto", *PRECISIONS])
    length = None
    if draft_tokens != "auto":
        length = check_integer("draft_tokens", draft_tokens, 0, MAX_DRAFT_TOKENS)
    threads = physical_cores() if threads is None else threads
    return Settings(
        drafts=_checked_drafts(draft),
        draft_tokens=length,
        verify=check_choice("verify", verify, VERIFIERS),
        precision="q8" if precision == "auto" else precision,
        context=None if context is None else check_integer("context", context, 2),
        threads=check_integer("threads", threads, 1, _MAX_THREADS),
        memory=None if memory is None else parse_size("memory", memory),
    )


def _checked_drafts(draft: Any) -> list[DraftChoice]:
    choices: list[DraftChoice] = []
    for choice in draft if is_list(draft) else ["none" if draft is None else draft]:
        if not isinstance(choice, str | os.PathLike | Drafter):
            raise refuse("draft", "auto, none, lookup, self, a model or a Drafter", choice)
        if choice not in choices:
            choices.append(choice)
    if "none" in choices and len(choices) > 1:
        raise InputError("draft cannot be both none and something else; leave one out")
    return choices
