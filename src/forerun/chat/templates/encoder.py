"""Turns a conversation into the tokens of a prompt."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from forerun.chat.messages import Message, checked_messages, map_strings
from forerun.chat.templates.control_tokens import ControlTokens, undisguised
from forerun.chat.templates.repairs import KINDS
from forerun.chat.templates.template import ChatTemplate, read_template
from forerun.chat.tools.call_syntax import Tool
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer
from forerun.utils.checks import replace_lone_surrogates
from forerun.utils.portable import Portable
from forerun.weights.checkpoint import TOKENIZER_CONFIG, Checkpoint

_PLACEHOLDER = "\ue000"


class ChatEncoder(Portable):
    """A checkpoint's chat templates together with its tokenizer. `template` may be None.

    `override` is the source of a template that replaces all of the checkpoint's.
    """

    def __init__(
        self, tokenizer: Tokenizer, checkpoint: Checkpoint, override: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        settings, named = checkpoint.json(TOKENIZER_CONFIG), tokenizer.named_tokens
        self.template = read_template(checkpoint, settings, named, "default")
        self._tool_template = read_template(checkpoint, settings, named, "tool_use")
        if override is not None:
            self.template, self._tool_template = (
                ChatTemplate(override, "--chat-template", named),
                None,
            )
        self._templates = [
            template for template in (self.template, self._tool_template) if template
        ]

    @property
    def reads_effort(self) -> bool:
        """Whether the model can be told how hard to think."""
        return bool(self.template and self.template.efforts.levels)

    def warm_up(self) -> None:
        """Builds what is otherwise built on first use. A bad template is reported when used."""
        for template in self._templates:
            template.warm_up()
        _ = self._controls

    def template_for(self, tools: Sequence[Tool]) -> ChatTemplate:
        template = (self._tool_template if tools else None) or self.template
        if template is None:
            raise InputError(
                f"{self.tokenizer.name} has no chat template; give it a plain prompt instead"
            )
        return template

    def text_around_user_message(self) -> tuple[str, str]:
        """Returns what the template writes before and after a user's first message."""
        before, _, after = self._render_placeholder().partition(_PLACEHOLDER)
        return before, after

    def renders_user_message(self) -> bool:
        return _PLACEHOLDER in self._render_placeholder()

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> list[int]:
        """Renders a conversation with the chat template, and tokenizes the prompt.

        Only the template makes control tokens; in a message, their spelling stays text.
        With `continues`, or the variable `continue_final_message`, the last message is left open.
        """
        template, controls = self.template_for(tools), self._controls

        def disguised(value: Any) -> Any:
            return map_strings(
                lambda text: controls.disguised(replace_lone_surrogates(text)), value
            )

        turns = []
        for message in checked_messages(messages):
            role, content = message["role"], message["content"]
            if len(message) > 2 or role not in KINDS:
                message = disguised(message | {"content": ""})
            hide = controls.disguised_answer if role == "assistant" else controls.disguised
            turns.append(message | {"content": hide(content)})
        tools, given = disguised(tools), disguised(variables or {})
        try:
            return controls.encode(template.render_checked(turns, tools, given, continues))
        except InputError as error:  # a template's refusal may quote a message
            raise InputError(undisguised(str(error))) from None

    def _render_placeholder(self) -> str:
        turn = [{"role": "user", "content": _PLACEHOLDER}]
        return self.template.render(turn) if self.template else ""

    @cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, [template.source for template in self._templates])
