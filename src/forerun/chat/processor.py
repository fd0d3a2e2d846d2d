"""Checks a user's prompt and parameters, and makes a request of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from forerun.engine.request import DEFAULT_OPTIONS, Request, RequestOptions
from forerun.errors import InputError, PromptTooLong
from forerun.runtime.loaders.native_loaders import TargetLoader
from forerun.sampling.params import SamplingParams, with_defaults
from forerun.text.tokenizer import Message
from forerun.text.tools import Tool
from forerun.utils.checks import check_integer, is_integer, is_list, refuse

# Text, token ids or a conversation.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]


def is_conversation(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and all(isinstance(one, Mapping) for one in value)


def is_one_prompt(value: Any) -> bool:
    return not is_list(value) or is_conversation(value) or any(map(is_integer, value[:1]))


class ChatProcessor:
    def __init__(self, part: TargetLoader, context: int) -> None:
        self._part = part
        self._model = model = part.model
        self._context = context
        self.defaults = model.sampling_defaults()
        self._end_tokens = model.end_tokens()

    def request(self, prompt: Prompt, params: SamplingParams | None, raw: bool = False) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise refuse("params", "a SamplingParams", params)
        prompt = prompt if raw else self.as_turn(prompt)
        tokens = self.tokens(prompt, variables=params.chat_template_kwargs)
        [request] = self.choices(tokens, params, not is_conversation(prompt))
        return request

    def as_turn(self, prompt: Prompt) -> Prompt:
        """Text becomes a user's message, if the model has a chat template."""
        chats = isinstance(prompt, str) and self._model.tokenizer.template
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

    def choices(
        self,
        tokens: Sequence[int],
        params: SamplingParams,
        continues_prompt: bool,
        options: RequestOptions = DEFAULT_OPTIONS,
        count: int = 1,
    ) -> list[Request]:
        """Independent answers to one prompt."""
        self._checked_ids("logit_bias", params.logit_bias)
        prediction = self._encode_prediction(params.prediction or "")
        params = with_defaults(params, self.defaults)
        return [
            Request(
                tokens,
                params,
                tokenizer=self._model.tokenizer,
                end_tokens=self._end_tokens,
                context=self._context,
                continues_prompt=continues_prompt,
                prediction=prediction,
                options=replace(options, choice=choice),
            )
            for choice in range(count)
        ]

    def _checked_ids(self, place: str, ids: Iterable[int]) -> list[int]:
        highest = self._part.vocabulary - 1
        return [check_integer(f"a token id in {place}", token, 0, highest) for token in ids]

    def _encode_prediction(self, text: str) -> list[int]:
        """Only as much as an answer could use is kept."""
        if not text:
            return []
        tokenizer = self._model.tokenizer
        text = text[: self._context * tokenizer.longest_token]
        tokens = tokenizer.encode(text, add_special_tokens=False)[: self._context]
        return [token for token in tokens if token < self._part.vocabulary]

    def _encode(
        self, prompt: Any, tools: Sequence[Tool], variables: Mapping[str, Any] | None
    ) -> list[int]:
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return tokenizer.encode(prompt)
        if is_conversation(prompt):
            values = (value for part in (*prompt, *tools) for value in part.values())
            self._check_characters(sum(len(str(value)) for value in values))
            return tokenizer.encode_chat(prompt, tools, variables)
        if not is_list(prompt):
            raise refuse("a prompt", "text, token ids or messages", prompt)
        return list(prompt)

    def _check_characters(self, count: int) -> None:
        """Refuses what cannot possibly fit before spending seconds on tokenising it."""
        if count > self._context and count > self._context * self._model.tokenizer.longest_token:
            raise self._too_long(f"{count} characters")

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {size}, which leaves no room for an answer in a context of "
            f"{self._context} tokens; shorten it"
            + (", or raise --context" if self._context < self._part.context else "")
        )
