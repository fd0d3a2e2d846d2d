"""From a conversation to the tokens of a prompt."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.chat.messages import Message, checked_messages
from forerun.chat.template import ChatTemplate, read_template
from forerun.chat.tools import Tool
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer
from forerun.utils.checks import is_list
from forerun.weights.checkpoint import TOKENIZER_CONFIG, Checkpoint

_PLACEHOLDER = "\ue000"


class ChatEncoder:
    """A checkpoint's chat templates together with its tokenizer. `template` may be None."""

    def __init__(self, tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
        self.tokenizer = tokenizer
        settings, named = checkpoint.json(TOKENIZER_CONFIG), tokenizer.named_tokens
        self.template = read_template(checkpoint, settings, named, "default")
        self._tool_template = read_template(checkpoint, settings, named, "tool_use")

    def template_for(self, tools: Sequence[Tool]) -> ChatTemplate:
        template = (self._tool_template if tools else None) or self.template
        if template is None:
            raise InputError(
                f"{self.tokenizer.name} has no chat template; give it a plain prompt instead"
            )
        return template

    def around_a_question(self) -> tuple[str, str]:
        """What the template writes before and after a user's first message."""
        turn = [{"role": "user", "content": _PLACEHOLDER}]
        rendered = self.template.render(turn) if self.template else ""
        before, _, after = rendered.partition(_PLACEHOLDER)
        return before, after

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Only the template makes control tokens; in a message, their spelling stays text."""
        tokenizer = self.tokenizer
        # Each spelling hides behind a stand-in while the template's own tokens are found.
        hidden: dict[str, str] = {}

        def hide(found: re.Match[str]) -> str:
            return hidden.setdefault(found[0], secrets.token_hex(16))

        def disguised(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {disguised(key): disguised(inner) for key, inner in value.items()}
            if is_list(value):
                return [disguised(inner) for inner in value]
            return tokenizer.controls.sub(hide, value) if isinstance(value, str) else value

        rendered = self.template_for(tools).render(
            *disguised([checked_messages(messages), tools, variables])
        )
        if not hidden:
            return tokenizer.encode(rendered, add_special_tokens=False)
        ids = []
        for index, piece in enumerate(tokenizer.controls.split(rendered)):
            for spelling, stand_in in hidden.items():
                piece = piece.replace(stand_in, spelling)
            ids += tokenizer.encode(piece, False) if index % 2 else tokenizer.encode_as_text(piece)
        return ids
