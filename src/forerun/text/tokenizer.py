"""A checkpoint's tokenizer and chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import tokenizers

from forerun.checks import check_text, refuse
from forerun.errors import InputError
from forerun.models.source import SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, Source
from forerun.text.template import ChatTemplate, read_template

Message: TypeAlias = Mapping[str, str]


class Tokenizer:
    def __init__(self, source: Source) -> None:
        self.name = source.name
        definition = source.text(TOKENIZER, required=True)
        try:
            self.core = tokenizers.Tokenizer.from_str(definition or "")
        except Exception as error:  # the library raises nothing narrower
            raise source.damaged(TOKENIZER, error) from None
        self.core.no_padding()
        self.core.no_truncation()
        settings = source.json(TOKENIZER_CONFIG)
        self._named_tokens = _named_tokens(source.json(SPECIAL_TOKENS) | settings)
        self.template: ChatTemplate | None = read_template(source, settings, self._named_tokens)

    @property
    def end_token(self) -> int | None:
        text = self._named_tokens.get("eos_token")
        return self.core.token_to_id(text) if text else None

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.core.get_vocab()

    @cached_property
    def longest_token(self) -> int:
        return max(map(len, self.vocabulary), default=1)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Text that spells a control token becomes that token."""
        return self._encode(self.core, check_text("the prompt", text), add_special_tokens)

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self.core.decode(list(ids), skip_special_tokens=not keep_special)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Only the template makes control tokens; in a message, their spelling stays text."""
        if self.template is None:
            raise InputError(f"{self.name} has no chat template; give it a plain prompt instead")
        # Each spelling hides behind a stand-in while the template's own tokens are found.
        hidden: dict[str, str] = {}

        def hide(found: re.Match[str]) -> str:
            return hidden.setdefault(found[0], secrets.token_hex(16))

        rendered = self.template.render(
            [
                {key: self._controls.sub(hide, value) for key, value in message.items()}
                for message in checked_messages(messages)
            ]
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


def checked_messages(messages: Sequence[Message]) -> Sequence[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of one or more messages", messages)
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise refuse(f"message {number}", "an object with a role and a content", message)
        for key, value in message.items():
            check_text(f"the {key} of message {number}", value)
    return messages
