"""The chat layer's entry point: the server, the commands and `LLM` get their requests here."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from forerun.chat.answers import reasoning
from forerun.chat.answers.annotation import Annotator
from forerun.chat.answers.answer_parser import AnswerParser
from forerun.chat.embedding_inputs import embedding_tokens
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.grammars.structured_output import StructuredOutput
from forerun.chat.infill import Infill
from forerun.chat.messages import Message, Prompt, checked_messages, is_conversation
from forerun.chat.prompt_tokens import PromptTokenizer
from forerun.chat.query import Blame, CheckedQuery, Choice, Query
from forerun.chat.templates.encoder import ChatEncoder
from forerun.chat.tools import tool_offer
from forerun.chat.tools.call_reader import KnownTools
from forerun.chat.tools.parameter_schemas import parameter_types
from forerun.engine.request import Request, RequestOptions
from forerun.errors import InputError, warn
from forerun.models.pooling import Pooling
from forerun.sampling.params import SamplingParams, with_defaults
from forerun.text.stop_strings import ReasoningMarkers
from forerun.utils.checks import check_integer, check_text, refuse
from forerun.utils.portable import Portable

if TYPE_CHECKING:  # slow to import, and only grammars and the server need them
    from forerun.sampling.grammar import Grammar
    from forerun.sampling.grammar_compiler import Mask
    from forerun.system.workers.worker import Worker, Workers

COMPILE_SECONDS = 0.5  # of processor time, allowed for compiling any grammar
COMPILE_SECONDS_PER_MB = 10  # allowed on top, for each MB of the grammar's text

_MAX_ESCAPED_MESSAGES = 8  # the latest messages that lookup also gets as JSON strings
_MAX_ESCAPED_CHARACTERS = 1 << 14  # of those strings together


class ChatProcessor(Portable):
    """Turns queries into engine requests, in three steps: `check`, `compile` and `choices`.

    Any thread may use the processor, and each of its workers has a copy. `context` is the engine's
    context length, and `max_context` the longest that the model allows.
    """

    def __init__(
        self,
        encoder: ChatEncoder,
        *,
        vocabulary: int,
        context: int,
        max_context: int,
        end_tokens: frozenset[int],
        defaults: SamplingParams,
        suppressed: frozenset[int] = frozenset(),
        pooling: Pooling | None = None,
        width: int = 0,
    ) -> None:
        self.pooling, self._width = pooling, width
        self._suppressed = frozenset(token for token in suppressed if token < vocabulary)
        self.encoder, self.tokenizer, self.defaults = encoder, encoder.tokenizer, defaults
        self.structure = StructuredOutput(encoder, vocabulary, end_tokens)
        self.prompts = PromptTokenizer(encoder, vocabulary, context, max_context)
        self.context, self._vocabulary, self._end_tokens = context, vocabulary, end_tokens

    @cached_property
    def workers(self) -> "Workers":
        from forerun.system.workers.worker import Workers

        return Workers(self)

    @cached_property
    def _grammars(self) -> "WeakValueDictionary[tuple[int, str], Grammar]":
        return WeakValueDictionary()

    def preload(self) -> None:
        """Builds what is otherwise built on first use, once for all workers."""
        self.tokenizer.preload()
        self.encoder.warm_up()
        self.prompts.infill.warm_up()

    def warm_up(self) -> None:
        """Builds the compiler of grammars too, which takes a second for a large vocabulary."""
        _ = self.structure.compiler

    def prepare(self, query: Query) -> list[Choice]:
        """Runs all three steps. Running queries with the same grammar share its compiled form."""
        checked = self.check(query)
        if not checked.grammars:
            return self.choices(checked, None)
        key = os.getpid(), checked.grammars[-1][1].text  # a forked child needs workers of its own
        if (grammar := self._grammars.get(key)) is None or grammar.has_failed:
            grammar = self._grammars[key] = self.compile(
                checked, self.workers.new("the grammar", warm=True, lasting=True)
            )
        else:
            grammar.is_shared = True
        if grammar.relaxed:
            warn(f"the schema is enforced without {', '.join(grammar.relaxed)}")
        return self.choices(checked, grammar)

    def request(self, prompt: Prompt, params: SamplingParams | None, raw: bool = False) -> Request:
        """Returns the request for a prompt's first answer."""
        return self.requests(prompt, params, raw)[0]

    def requests(
        self,
        prompt: Prompt | Infill,
        params: SamplingParams | None,
        raw: bool = False,
        tools: Any = None,
        tool_choice: Any = "auto",
    ) -> list[Request]:
        """Returns the requests for a prompt's `n` answers, annotated for the Python API."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise refuse("params", "a SamplingParams", params)
        functions = tool_offer.parse_functions(() if tools is None else tools)
        tool_offer.check_distinct(functions)
        offered, calling = tool_offer.offer(functions, tool_choice)
        is_chat = is_conversation(prompt if raw else self.as_conversation(prompt))
        if offered and not is_chat and tool_choice != "none":
            raise InputError("tools need the chat template; give a conversation, without raw")
        schema = cast(Mapping[str, Any] | None, params.json_schema)
        constraint = Constraint(
            schema=schema,
            regex=params.regex,
            choices=params.choice,
            grammar=params.grammar,
            **calling,
        )
        query = Query(
            prompts=[prompt],
            params=params,
            raw=raw,
            tools=offered if is_chat else (),
            constraint=constraint,
            n=params.n,
            splits_answer=is_chat,
        )
        choices = self.prepare(query)
        for request, parser in choices:
            request.annotate = Annotator(parser)
        return [choice.request for choice in choices]

    def embedding_query(
        self, texts: Sequence[str], dimensions: int | None, truncate: bool
    ) -> Query:
        """The query whose requests each end with an `embedding`. Nothing of it is cached."""
        if not (pooling := self.pooling):
            raise InputError(
                f"{self.tokenizer.name} is not an embedding model, and its vectors would be of no "
                "use; take one that is, such as Qwen/Qwen3-Embedding-0.6B"
            )
        if dimensions is not None:
            check_integer("dimensions", dimensions, 1, self._width * len(pooling.modes))
        return Query(
            prompts=embedding_tokens(texts, self.encoder, pooling, self.context, truncate),
            params=SamplingParams(max_tokens=1, temperature=0, cache_prompt=False),
            raw=True,
            options=RequestOptions(pooling=pooling),
        )

    def as_conversation(self, prompt: Prompt | Infill) -> Prompt | Infill:
        """Wraps text as a user's message, if the model has a chat template."""
        wraps = isinstance(prompt, str) and self.encoder.template
        return [{"role": "user", "content": check_text("the prompt", prompt)}] if wraps else prompt

    def check(self, query: Query, blame: Blame = contextlib.nullcontext) -> CheckedQuery:
        """Renders the template, tokenizes, and writes the grammar."""
        params, options = with_defaults(query.params, self.defaults), query.options
        if self.pooling and not options.pooling:
            raise InputError(
                f"{self.tokenizer.name} is an embedding model, which writes no text; use another "
                "model, or ask this one for embeddings"
            )
        self._check_ids(query, blame)
        if isinstance(query.prompts[0], Infill):
            ends = frozenset() if params.ignore_eos else self.prompts.infill.end_tokens
            options = replace(options, stop_tokens=options.stop_tokens | ends)
        prompts = [
            prompt if query.raw else self.as_conversation(prompt) for prompt in query.prompts
        ]
        variables, is_chat = params.chat_template_kwargs, is_conversation(prompts[0])
        with blame("prompt"):
            tokens = [
                self.prompts.tokens(p, query.tools, variables, query.adds_bos) for p in prompts
            ]
            prediction = self.prompts.prediction(params.prediction or "")
            writes_json = is_chat and (query.tools or query.constraint.schema is not None)
            escaped = self.prompts.prediction(_escaped_messages(prompts[0]) if writes_json else "")
            begun = _partial_answer(prompts[0], variables) if is_chat else None
            thinking = channels = None
            if is_chat:
                thinking = self.structure.thinking(query, tokens[0], begun)
                channels = self.structure.channels(query, begun is not None, thinking == "does")
            format = replace(self.structure.format(query, thinking), channels=channels)
        if query.tools or not options.shows_controls:
            options = replace(options, channels=channels)
        if thinking not in (None, "no"):
            thought = ReasoningMarkers(reasoning.OPEN, reasoning.CLOSE, begun=thinking == "does")
            options = replace(options, reasoning=thought)
        return CheckedQuery(
            prompts=tokens,
            continues=not is_chat or bool(begun),
            prediction=prediction,
            escaped=escaped,
            params=replace(params, prediction=None, chat_template_kwargs={}),
            n=query.n,
            options=options,
            format=format,
            tools=KnownTools(
                {
                    tool["function"]["name"]: parameter_types(tool["function"])
                    for tool in query.callable_tools
                },
                query.constraint.withheld_tools,
                query.constraint.strict_tools,
            ),
            reasoning_limit=self.structure.reasoning_limit(query, params, thinking),
            grammars=self.structure.grammars(query, format, blame),
        )

    def prompt_tokens(self, query: Query) -> list[int]:
        """Tokenizes the query's conversation, whether it fits the context or not."""
        variables = with_defaults(query.params, self.defaults).chat_template_kwargs
        return self.encoder.encode(
            cast(Sequence[Message], query.prompts[0]), query.tools, variables
        )

    def compile(
        self, query: CheckedQuery, worker: "Worker", blame: Blame = contextlib.nullcontext
    ) -> "Grammar":
        """Compiles the query's grammar in `worker`, which must be new and then belongs to it."""
        from forerun.sampling.grammar import Grammar

        for part, grammar in query.grammars:
            seconds = COMPILE_SECONDS + COMPILE_SECONDS_PER_MB * len(grammar.text) / 2**20
            with blame(part):
                mask, relaxed = worker.call(_open_grammar, grammar.text, seconds=seconds)
        return Grammar(worker, mask, self._vocabulary, sorted({*grammar.relaxed, *relaxed}))

    def choices(self, query: CheckedQuery, grammar: "Grammar | None") -> list[Choice]:
        """Returns a request and a parser for each of the `n` answers, prompt by prompt."""
        choices: list[Choice] = []
        forcing = query.reasoning_limit.start(self.tokenizer) if query.reasoning_limit else None
        options = replace(
            query.options, grammar=grammar, forcing=forcing, suppressed=self._suppressed
        )
        for tokens in query.prompts:
            for number in range(query.n):
                request = Request(
                    tokens,
                    query.params,
                    tokenizer=self.tokenizer,
                    end_tokens=self._end_tokens,
                    context=self.context,
                    continues_prompt=query.continues,
                    prediction=query.prediction,
                    escaped=query.escaped,
                    options=replace(options, choice=number),
                    leader=choices[-number].request if number else None,
                )
                choices.append(Choice(request, AnswerParser(query.format, query.tools)))
        return choices

    def _check_ids(self, query: Query, blame: Blame) -> None:
        with blame("logit_bias"):
            self.prompts.checked_ids("logit_bias", query.params.logit_bias)
        with blame("stop_token_ids"):
            self.prompts.checked_ids("stop_token_ids", query.options.stop_tokens)
        with blame("allowed_token_ids"):
            self.prompts.checked_ids("allowed_token_ids", query.options.allowed_tokens or ())


def _escaped_messages(messages: Any) -> str:
    """Returns the latest user and tool messages as JSON strings, for lookup to match against.

    Otherwise, when the model copies a file into a call, the match would break at every line's end.
    """
    latest = checked_messages(messages[-_MAX_ESCAPED_MESSAGES:])
    texts = (
        message["content"][:_MAX_ESCAPED_CHARACTERS]
        for message in latest
        if message["role"] in ("user", "tool")
    )
    quoted = (json.dumps(text, ensure_ascii=False) for text in texts)
    return " ".join(text for text in quoted if "\\" in text)[-_MAX_ESCAPED_CHARACTERS:]


def _partial_answer(messages: Any, variables: Mapping[str, Any]) -> str | None:
    """Returns the last message's text if the model is to continue it, or else None."""
    if variables.get("continue_final_message") is not True:
        return None
    return str(checked_messages(messages[-1:])[0]["content"])


def _open_grammar(chat: ChatProcessor, text: str) -> "tuple[Mask, list[str]]":
    assert chat.structure.compiler
    return chat.structure.compiler.open_grammar(text)
