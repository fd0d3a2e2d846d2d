"""The chat layer's entrance: every way in gets its requests here."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from forerun.chat.answer_parser import AnswerParser
from forerun.chat.encoder import ChatEncoder
from forerun.chat.messages import Prompt, is_conversation
from forerun.chat.query import Blame, Choice, Query
from forerun.chat.structured_output import StructuredOutput
from forerun.chat.tools import Tool
from forerun.engine.request import Request
from forerun.errors import InputError, PromptTooLong
from forerun.sampling.params import SamplingParams, with_defaults
from forerun.utils.checks import check_integer, is_list, refuse


class ChatProcessor:
    """Checks prompts and parameters, and makes requests of them. Any thread may use it.

    `context` is the engine's, and `longest_context` the most that the model would allow.
    """

    def __init__(
        self,
        encoder: ChatEncoder,
        *,
        vocabulary: int,
        context: int,
        longest_context: int,
        end_tokens: frozenset[int],
        defaults: SamplingParams,
    ) -> None:
        self.encoder, self.tokenizer, self.defaults = encoder, encoder.tokenizer, defaults
        self.structure = StructuredOutput(encoder, vocabulary, end_tokens)
        self._vocabulary, self._end_tokens = vocabulary, end_tokens
        self._context, self._longest_context = context, longest_context

    def warm_up(self) -> None:
        """Builds what is otherwise built on first use, which holds up every thread."""
        self.tokenizer.warm_up()
        _ = self.structure.compiler

    def prepare(self, query: Query, blame: Blame = contextlib.nullcontext) -> list[Choice]:
        """The choices for one prompt after another."""
        with blame("logit_bias"):
            self._checked_ids("logit_bias", query.params.logit_bias)
        params = with_defaults(query.params, self.defaults)
        choices: list[Choice] = []
        format, options = None, query.options
        for given in query.prompts:
            prompt = given if query.raw else self.as_turn(given)
            with blame("prompt"):
                tokens = self.tokens(prompt, query.tools, params.chat_template_kwargs)
                prediction = self._encode_prediction(params.prediction or "")
                earlier, format = format, self.structure.format(query, tokens)
            if format != earlier:
                options = replace(options, grammar=self.structure.grammar(query, format, blame))
            for number in range(query.n):
                request = Request(
                    tokens,
                    params,
                    tokenizer=self.tokenizer,
                    end_tokens=self._end_tokens,
                    context=self._context,
                    continues_prompt=not is_conversation(prompt),
                    prediction=prediction,
                    options=replace(options, choice=number),
                )
                choices.append(Choice(request, AnswerParser(format, query.tools)))
        return choices

    def request(self, prompt: Prompt, params: SamplingParams | None, raw: bool = False) -> Request:
        """For one answer that is wanted as the model writes it."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise refuse("params", "a SamplingParams", params)
        return self.prepare(Query(prompts=[prompt], params=params, raw=raw))[0].request

    def as_turn(self, prompt: Prompt) -> Prompt:
        """Text becomes a user's message, if the model has a chat template."""
        chats = isinstance(prompt, str) and self.encoder.template
        return [{"role": "user", "content": prompt}] if chats else prompt

    def tokens(
        self, prompt: Prompt, tools: Sequence[Tool] = (), variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Text is taken as it is, without the chat template."""
        tokens = self._encode(prompt, tools, variables)
        if not tokens:
            raise InputError("the prompt is empty; give at least one token")
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens")
        return self._checked_ids("the prompt", tokens)

    def _checked_ids(self, place: str, ids: Iterable[int]) -> list[int]:
        highest = self._vocabulary - 1
        return [check_integer(f"a token id in {place}", token, 0, highest) for token in ids]

    def _encode_prediction(self, text: str) -> list[int]:
        """Only as much as an answer could use is kept."""
        if not text:
            return []
        tokenizer = self.tokenizer
        text = text[: self._context * tokenizer.longest_token]
        tokens = tokenizer.encode(text, add_special_tokens=False)[: self._context]
        return [token for token in tokens if token < self._vocabulary]

    def _encode(
        self, prompt: Any, tools: Sequence[Tool], variables: Mapping[str, Any] | None
    ) -> list[int]:
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return tokenizer.encode(prompt)
        if is_conversation(prompt):
            values = (value for part in (*prompt, *tools) for value in part.values())
            self._check_characters(sum(len(str(value)) for value in values))
            return self.encoder.encode(prompt, tools, variables)
        if not is_list(prompt):
            raise refuse("a prompt", "text, token ids or messages", prompt)
        return list(prompt)

    def _check_characters(self, count: int) -> None:
        """Refuses what cannot possibly fit before spending seconds on tokenising it."""
        if count > self._context and count > self._context * self.tokenizer.longest_token:
            raise self._too_long(f"{count} characters")

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {size}, which leaves no room for an answer in a context of "
            f"{self._context} tokens; shorten it"
            + (", or raise --context" if self._context < self._longest_context else "")
        )
