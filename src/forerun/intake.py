"""Checks a user's prompt and parameters, and makes a request of them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from forerun.checks import check_integer, is_integer, is_list, refuse
from forerun.engine.request import Request
from forerun.errors import InputError
from forerun.loading import Model
from forerun.sampling.params import SamplingParams, with_defaults
from forerun.text.tokenizer import Message

# Text, token ids or a conversation.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]


def is_conversation(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and all(isinstance(one, Mapping) for one in value)


def is_one_prompt(value: Any) -> bool:
    return not is_list(value) or is_conversation(value) or any(map(is_integer, value[:1]))


class Intake:
    def __init__(self, model: Model, context: int) -> None:
        self._model = model
        self._context = context
        self._defaults = model.sampling_defaults()
        self._end_tokens = model.end_tokens()

    def request(self, prompt: Prompt, params: SamplingParams | None, raw: bool = False) -> Request:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise refuse("params", "a SamplingParams", params)
        tokenizer, highest = self._model.tokenizer, self._model.spec.vocabulary - 1
        if isinstance(prompt, str) and not raw and tokenizer.template:
            prompt = [{"role": "user", "content": prompt}]
        tokens = self._encode(prompt)
        if not tokens:
            raise InputError("the prompt is empty; give at least one token")
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens")
        for token in params.logit_bias:
            check_integer("a token id in logit_bias", token, 0, highest)
        return Request(
            [check_integer("a token id in the prompt", token, 0, highest) for token in tokens],
            with_defaults(params, self._defaults),
            tokenizer=tokenizer,
            end_tokens=self._end_tokens,
            context=self._context,
            continues_prompt=not is_conversation(prompt),
            prediction=self._encode_prediction(params.prediction or ""),
        )

    def _encode_prediction(self, text: str) -> list[int]:
        """Only as much as an answer could use is kept."""
        if not text:
            return []
        tokenizer = self._model.tokenizer
        text = text[: self._context * tokenizer.longest_token]
        tokens = tokenizer.encode(text, add_special_tokens=False)[: self._context]
        return [token for token in tokens if token < self._model.spec.vocabulary]

    def _encode(self, prompt: Any) -> list[int]:
        tokenizer = self._model.tokenizer
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return tokenizer.encode(prompt)
        if is_conversation(prompt):
            self._check_characters(sum(len(str(message.get("content"))) for message in prompt))
            return tokenizer.encode_chat(prompt)
        if not is_list(prompt):
            raise refuse("a prompt", "text, token ids or messages", prompt)
        return list(prompt)

    def _check_characters(self, count: int) -> None:
        """Refuses what cannot possibly fit before spending seconds on tokenising it."""
        if count > self._context and count > self._context * self._model.tokenizer.longest_token:
            raise self._too_long(f"{count} characters")

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt has {size}, which leaves no room for an answer in a context of "
            f"{self._context} tokens; shorten it"
            + (", or raise --context" if self._context < self._model.spec.context else "")
        )
