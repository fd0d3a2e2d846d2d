"""Turns a prompt in any form into tokens that fit the model's vocabulary and context."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forerun.chat.infill import Infill, InfillEncoder
from forerun.chat.messages import Prompt, is_conversation
from forerun.chat.templates.encoder import ChatEncoder
from forerun.chat.tools.call_syntax import Tool
from forerun.errors import InputError, PromptTooLong
from forerun.utils.checks import check_integer, is_list, refuse, replace_lone_surrogates

# Ordinary text averages far fewer. A text longer than this times the context is first counted in
# slices, since tokenizing it whole takes a second and 100 MB for each million characters.
_MAX_CHARACTERS_PER_TOKEN = 8
_SLICE_CHARACTERS = 1 << 15
_MAX_INFILL_SHARE = 7 / 8  # of the context: other files must leave room for the answer


class PromptTokenizer:
    """Tokenizes prompts, and refuses those that leave no room for an answer.

    `context` is the engine's context length, and `max_context` the longest that the model allows.
    """

    def __init__(
        self, encoder: ChatEncoder, vocabulary: int, context: int, max_context: int
    ) -> None:
        self._encoder, self._tokenizer, self._vocabulary = encoder, encoder.tokenizer, vocabulary
        self._context, self._max_context = context, max_context
        self.infill = InfillEncoder(self._tokenizer)

    def tokens(
        self,
        prompt: Prompt | Infill,
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        adds_bos: bool = True,
    ) -> list[int]:
        """Returns a prompt's checked tokens. Only a conversation goes through the chat template."""
        tokens = self._encode(prompt, tools, variables, adds_bos)
        if not tokens:
            raise InputError("the prompt is empty; give at least one token")
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens", len(tokens))
        return self.checked_ids("the prompt", tokens)

    def checked_ids(self, field: str, ids: Iterable[int]) -> list[int]:
        name, size = f"a token id in {field}", self._vocabulary
        return [
            id if type(id) is int and 0 <= id < size else check_integer(name, id, 0, size - 1)
            for id in ids
        ]

    def prediction(self, text: str) -> list[int]:
        """Tokenizes a prediction, keeping only as much as an answer is likely to use."""
        if not text:
            return []
        tokens = self._tokenizer.encode(text[: self._context * _MAX_CHARACTERS_PER_TOKEN], False)
        return [token for token in tokens[: self._context] if token < self._vocabulary]

    def _encode(
        self,
        prompt: Any,
        tools: Sequence[Tool],
        variables: Mapping[str, Any] | None,
        adds_bos: bool,
    ) -> list[int]:
        if isinstance(prompt, str):
            self._check_text(prompt, len(prompt))
            return self._tokenizer.encode(prompt, adds_bos)
        if isinstance(prompt, Infill):
            text = f"{prompt.prefix}{prompt.suffix}"
            self._check_text(text, len(text))
            return self.infill.encode(prompt, int(self._context * _MAX_INFILL_SHARE))
        if is_conversation(prompt):
            size = sum(len(str(value)) for part in (*prompt, *tools) for value in part.values())
            # A template may leave out an earlier answer's reasoning.
            contents = (
                message.get("content") for message in prompt if message.get("role") != "assistant"
            )
            self._check_text("".join(text for text in contents if isinstance(text, str)), size)
            return self._encoder.encode(prompt, tools, variables)
        if not is_list(prompt):
            raise refuse("a prompt", "text, token ids or messages", prompt)
        return list(prompt)

    def _check_text(self, text: str, characters: int) -> None:
        """Refuses what cannot possibly fit before spending seconds on tokenizing it."""
        context = self._context
        if characters > context and characters > context * self._tokenizer.max_token_length:
            raise self._too_long(f"{characters} characters", context + 1)
        if len(text) <= max(context * _MAX_CHARACTERS_PER_TOKEN, _SLICE_CHARACTERS):
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(
                self._tokenizer.encode(
                    replace_lone_surrogates(text[start : start + _SLICE_CHARACTERS])
                )
            )
            if count > 2 * context:  # far more than slicing the text could add
                raise self._too_long(f"{characters} characters", count)

    def _too_long(self, size: str, tokens: int) -> PromptTooLong:
        error = PromptTooLong(
            f"the prompt has {size}, which leaves no room for an answer in a context of "
            f"{self._context} tokens; shorten it"
            + f", or raise --context, up to {self._max_context}"
            * (self._context < self._max_context)
        )
        error.tokens, error.context = tokens, self._context
        return error
