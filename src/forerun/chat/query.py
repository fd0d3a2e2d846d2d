"""The chat layer's inputs and outputs, shared by the server, the commands and `LLM`."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.answers.answer_parser import AnswerParser
from forerun.chat.answers.reasoning_budget import ReasoningLimit
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.grammars.grammar_writer import GrammarText
from forerun.chat.infill import Infill
from forerun.chat.messages import Prompt
from forerun.chat.tools.call_reader import KnownTools
from forerun.chat.tools.call_syntax import Tool
from forerun.engine.request import DEFAULT_OPTIONS, Request, RequestOptions
from forerun.sampling.params import SamplingParams

QueryPart: TypeAlias = Literal[
    "prompt", "constraint", "tools", "logit_bias", "stop_token_ids", "allowed_token_ids"
]
# Wraps the work on one part of a query, so that an API can name its own field in an error.
Blame: TypeAlias = Callable[[QueryPart], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True, kw_only=True)
class Query:
    """A request for `n` independent answers to one conversation, or to each of some raw prompts."""

    prompts: Sequence[Prompt | Infill]
    params: SamplingParams
    raw: bool = False  # text skips the chat template
    adds_bos: bool = True  # raw text gets a BOS token, if the tokenizer adds one
    tools: Sequence[Tool] = ()
    constraint: Constraint = field(default_factory=Constraint)
    n: int = 1
    splits_answer: bool = False  # parse reasoning and tool calls out of the text
    streams: bool = False  # stream a long call's arguments while the model writes them
    options: RequestOptions = DEFAULT_OPTIONS

    @property
    def callable_tools(self) -> list[Tool]:
        withheld = self.constraint.withheld_tools
        return [tool for tool in self.tools if tool["function"]["name"] not in withheld]


@dataclass(frozen=True, kw_only=True)
class CheckedQuery:
    """A tokenized query. It holds none of the user's nested data, so it is cheap to pickle."""

    prompts: Sequence[list[int]]
    continues: bool  # the answer goes on from the prompt's text
    prediction: list[int]
    escaped: list[int]  # the latest messages as JSON strings, for lookup
    params: SamplingParams
    n: int
    options: RequestOptions
    format: AnswerFormat
    tools: KnownTools
    reasoning_limit: ReasoningLimit | None
    # Only the last grammar is enforced. An earlier one is a subset, compiled to attribute errors.
    grammars: Sequence[tuple[QueryPart, GrammarText]]


class Choice(NamedTuple):
    """One answer: a request for the engine, and the parser for its chunks."""

    request: Request
    parser: AnswerParser
