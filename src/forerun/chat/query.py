"""What any way in asks of the chat layer."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from forerun.chat.answer_parser import AnswerParser
from forerun.chat.messages import Prompt
from forerun.chat.tools import Tool
from forerun.engine.request import DEFAULT_OPTIONS, Request, RequestOptions
from forerun.sampling.params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """The form that an answer must have."""

    schema: Mapping[str, Any] | None = None  # JSON of this schema, unless it calls a tool
    must_call: bool = False
    several_calls: bool = True


@dataclass(frozen=True, kw_only=True)
class Query:
    """A request for `n` independent answers to each of some prompts."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    raw: bool = False  # text skips the chat template
    tools: Sequence[Tool] = ()
    constraint: Constraint = field(default_factory=Constraint)
    n: int = 1
    splits_answer: bool = False  # reasoning and tool calls come apart from the text
    options: RequestOptions = DEFAULT_OPTIONS


class Choice(NamedTuple):
    """One answer: a request for the engine, and the parser for its chunks."""

    request: Request
    parser: AnswerParser


# Encloses the work on one part of a query, so that an API can name its own field in an error.
QueryPart: TypeAlias = Literal["prompt", "schema", "tools", "logit_bias"]
Blame: TypeAlias = Callable[[QueryPart], contextlib.AbstractContextManager[object]]
