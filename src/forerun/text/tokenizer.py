"""A checkpoint's tokenizer and chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import tokenizers

from forerun.errors import InputError
from forerun.text.template import ChatTemplate, read_template
from forerun.text.tools import Tool
from forerun.utils.checks import check_text, is_list, refuse
from forerun.weights.checkpoint import SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, Checkpoint

Message: TypeAlias = Mapping[str, Any]

# Longer texts are tokenised in a way that lets other threads run meanwhile.
_LONG_TEXT = 10_000


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        definition = checkpoint.text(TOKENIZER, required=True)
        try:
            self.core = tokenizers.Tokenizer.from_str(definition or "")
        except Exception as error:  # the library raises nothing narrower
            raise checkpoint.damaged(TOKENIZER, error) from None
        self.core.no_padding()
        self.core.no_truncation()
        settings = checkpoint.json(TOKENIZER_CONFIG)
        self._named_tokens = _named_tokens(checkpoint.json(SPECIAL_TOKENS) | settings)
        self.template = read_template(checkpoint, settings, self._named_tokens, "default")
        self._tool_template = read_template(checkpoint, settings, self._named_tokens, "tool_use")

    @property
    def end_token(self) -> int | None:
        text = self._named_tokens.get("eos_token")
        return self.core.token_to_id(text) if text else None

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.core.get_vocab()

    @cached_property
    def added_ids(self) -> set[int]:
        return set(self.core.get_added_tokens_decoder())

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.vocabulary), default=1)

    def warm_up(self) -> None:
        """Builds what is otherwise built on first use, which holds up every thread."""
        _ = self.longest_token, self._controls, self._without_controls

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Text that spells a control token becomes that token."""
        return self._encode(self.core, check_text("the prompt", text), add_special_tokens)

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self.core.decode(list(ids), skip_special_tokens=not keep_special)

    def template_for(self, tools: Sequence[Tool]) -> ChatTemplate:
        template = (self._tool_template if tools else None) or self.template
        if template is None:
            raise InputError(f"{self.name} has no chat template; give it a plain prompt instead")
        return template

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Only the template makes control tokens; in a message, their spelling stays text."""
        # Each spelling hides behind a stand-in while the template's own tokens are found.
        hidden: dict[str, str] = {}

        def hide(found: re.Match[str]) -> str:
            return hidden.setdefault(found[0], secrets.token_hex(16))

        def disguised(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {disguised(key): disguised(inner) for key, inner in value.items()}
            if is_list(value):
                return [disguised(inner) for inner in value]
            return self._controls.sub(hide, value) if isinstance(value, str) else value

        rendered = self.template_for(tools).render(
            *disguised([checked_messages(messages), tools, variables])
        )
        if not hidden:
            return self.encode(rendered, add_special_tokens=False)
        ids = []
        for index, piece in enumerate(self._controls.split(rendered)):
            for spelling, stand_in in hidden.items():
                piece = piece.replace(stand_in, spelling)
            ids += self._encode(self.core if index % 2 else self._without_controls, piece, False)
        return ids

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        added = self.core.get_added_tokens_decoder().values()
        spellings = sorted((t.content for t in added if t.special), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    @cached_property
    def _without_controls(self) -> tokenizers.Tokenizer:
        copy = tokenizers.Tokenizer.from_str(self.core.to_str())
        copy.encode_special_tokens = True
        return copy

    def _encode(self, core: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
        try:
            if len(text) > _LONG_TEXT:
                return core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
            return core.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:  # such as a word outside a vocabulary that has no unknown token
            raise InputError(f"the tokenizer of {self.name} cannot encode this: {error}") from None


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Entries such as eos_token, which are either text or an object with the text as content."""
    named = {}
    for key, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(text, str):
            named[key] = text
    return named


def _check_calls(calls: Any, number: int) -> None:
    if not is_list(calls) or not all(isinstance(c, Mapping) and "function" in c for c in calls):
        raise refuse(f"the tool_calls of message {number}", "objects with a function", calls)


def checked_messages(messages: Sequence[Message]) -> Sequence[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of one or more messages", messages)
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise refuse(f"message {number}", "an object with a role and a content", message)
        for key, value in message.items():
            if key == "tool_calls":
                _check_calls(value, number)
            else:
                check_text(f"the {key} of message {number}", value)
    return messages
