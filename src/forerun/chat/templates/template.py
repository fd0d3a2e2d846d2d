"""Chat templates, rendered as transformers renders them, for any order of messages."""

import contextlib
import logging
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from forerun.chat.answers import reasoning
from forerun.chat.messages import Message, checked_messages
from forerun.chat.templates import repairs
from forerun.chat.templates.efforts import EFFORT, Efforts, probed_efforts
from forerun.chat.templates.repairs import Repair, Turns
from forerun.chat.templates.template_probes import (
    PROBE_TOOL,
    needed_repairs,
    probe_conversation,
    renders_faithfully,
)
from forerun.chat.templates.template_sandbox import (
    OverLimit,
    SandboxedTemplate,
    TemplateFailure,
    start_worker,
)
from forerun.chat.templates.tool_forms import tool_forms
from forerun.chat.templates.tool_results import is_in_order, paired
from forerun.chat.tools.call_syntax import LISTED, TAGGED, XML, CallSyntax, Tool, syntax_of
from forerun.errors import ForerunError, InputError, ModelError, ResourceError
from forerun.text.channels import Style, style_of
from forerun.utils.bugs import one_line
from forerun.utils.portable import Portable
from forerun.weights.checkpoint import CHAT_TEMPLATE, Checkpoint

_SWITCH = "enable_thinking"
# What templates call that switch, with its values for off and on.
_SWITCHES: dict[str, tuple[object, object]] = {
    _SWITCH: (False, True),
    "thinking": (False, True),  # DeepSeek and Granite
    "reasoning": (False, True),  # Cohere
    "thinking_mode": ("disabled", "enabled"),  # MiniMax
    "thinking_budget": (0, -1),  # Seed
}
_CONTINUES = "continue_final_message"
# R1's models always think. Others whose templates only strip past thoughts may never do so.
_R1_TURN = "<｜Assistant｜>"
# How a template turns a conversation down. Not a limit, which every later try would meet too.
_REJECTIONS = (InputError, TemplateFailure)

_log = logging.getLogger("forerun")


class ChatTemplate(Portable):
    """A template's source, and what probing has shown of it."""

    def __init__(self, text: str, model: str, named_tokens: Mapping[str, str]) -> None:
        self.source = text
        self._model = model
        self._named_tokens = named_tokens

    @property
    def syntax(self) -> CallSyntax:
        with self._failing_clearly():
            return self._own_syntax or TAGGED

    @property
    def thinks(self) -> bool:
        return reasoning.OPEN in self.source or reasoning.CLOSE in self.source

    @cached_property
    def channel_style(self) -> Style | None:
        return style_of(self.source)

    @cached_property
    def efforts(self) -> Efforts:
        def render(**variables: Any) -> str:
            return self._probe(probe_conversation("u")[0], (), enable_thinking=True, **variables)

        with self._failing_clearly():
            return probed_efforts(self.source, self._compiled.names, render)

    @property
    def has_switch(self) -> bool:
        with self._failing_clearly():
            return self._switch is not None

    def warm_up(self) -> None:
        """Compiles and probes. A bad template is reported when it is used."""
        with contextlib.suppress(ForerunError), self._failing_clearly():
            _ = self._repairs, self._repairs_with_tools, self._switch, self.efforts

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> str:
        """The prompt as text. With `continues` it ends inside the last message."""
        return self.render_checked(checked_messages(messages), tools, variables or {}, continues)

    def render_checked(
        self, turns: Turns, tools: Sequence[Tool], variables: Mapping[str, Any], continues: bool
    ) -> str:
        """As `render`, for turns that `checked_messages` has returned."""
        with self._failing_clearly():
            # Templates of tagged calls name no result, so several messages of calls may come first.
            if self._own_syntax not in (TAGGED, XML) or not is_in_order(turns):
                turns = paired(turns)
            if EFFORT in variables:
                variables = {**variables, **self.efforts.variables(variables[EFFORT])}
            if self.channel_style:
                turns = repairs.with_reasoning_fields(turns)
            thinking = variables.get(_SWITCH)
            if isinstance(thinking, bool) and self._switch:
                variables = {self._switch: _SWITCHES[self._switch][thinking], **variables}
            if continues or variables.get(_CONTINUES) is True:
                return self._render_continued(turns, tools, variables)
            prompt = self._render_first_fit(turns, tools, variables)
            if thinking is False and variables.get("add_generation_prompt", True):
                opens_itself = self.thinks and not self._switch and _R1_TURN in self.source
                return reasoning.closed(prompt, opens_itself, self.channel_style)
            return prompt

    def _render_continued(
        self, turns: Turns, tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> str:
        *earlier, last = turns
        if "tool_calls" in last:
            raise InputError("a message with tool calls cannot be continued; send their results")
        # The template sees a mark in place of the text, so that it trims and cuts nothing.
        text, mark = last["content"].lstrip() or last["content"], secrets.token_hex(16)
        marked = {**last, "content": last["content"].removesuffix(text) + mark}
        variables = {**variables, "add_generation_prompt": False}
        before, found, _ = self._render_first_fit([*earlier, marked], tools, variables).partition(
            mark
        )
        if not found:
            raise InputError("the chat template drops the last message, so it cannot be continued")
        return reasoning.continued(before, text)

    def _render_first_fit(
        self, turns: Turns, tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> str:
        """Renders the first form that the template takes, which is nearly always the first."""
        failure: Exception | None = None
        for form, offered, fallback in self._forms(turns, tools):
            try:
                prompt = self._run(form, offered, variables)
            except _REJECTIONS as error:
                failure = failure or error
            else:
                if not offered or _names_a_tool(prompt, offered):
                    if fallback and failure:  # its message may quote the request
                        cause = (
                            failure.args[0] if isinstance(failure, TemplateFailure) else "a refusal"
                        )
                        _log.warning("the chat template failed (%s), so %s", cause, fallback)
                    elif fallback:
                        _log.warning("the chat template shows no tools, so %s", fallback)
                    return prompt
        assert failure
        raise failure

    def _forms(
        self, turns: Turns, tools: Sequence[Tool]
    ) -> Iterator[tuple[Turns, Sequence[Tool], str]]:
        """The forms of a conversation to try, best first, each with a note if it is a fallback."""
        syntax, plain = self._own_syntax, "the conversation is given as plain turns"
        in_words = "the tools are described in the system prompt" if tools and syntax else ""
        if tools and syntax:
            repaired = _repaired(turns, self._repairs_with_tools)
            yield from ((repaired, form, "") for form in tool_forms(tools))
            alternating = repairs.alternating(turns, syntax)
            yield from ((alternating, form, plain) for form in tool_forms(tools))
        if tools:
            turns = repairs.with_tools_described(turns, tools, syntax)
        yield _repaired(turns, self._repairs), (), in_words
        yield repairs.alternating(turns, syntax), (), in_words or plain

    def _run(self, turns: Turns, tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        if self._syntax_in_source and self._syntax_in_source.opener == LISTED.opener:
            turns = repairs.with_short_ids(turns)
        if self._wants_parts:
            turns = repairs.content_as_parts(turns)
        prompt = self._run_as_given(turns, tools, variables)
        prompt = repairs.notes_restored(prompt, self._syntax_in_source)
        # With thinking off, the template has put one there too.
        return prompt.replace(2 * repairs.EMPTY_REASONING, repairs.EMPTY_REASONING)

    def _run_as_given(
        self, turns: Turns, tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> str:
        given = {**self._named_tokens, "add_generation_prompt": True}
        given |= {**variables, "messages": turns, "tools": list(tools) or None}
        return self._compiled.render(given)

    def _probe(self, turns: Turns, tools: Sequence[Tool], **variables: Any) -> str:
        with contextlib.suppress(*_REJECTIONS):
            return self._run(turns, tools, variables)
        return ""

    @contextlib.contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except (InputError, ResourceError):
            raise
        except Exception as error:
            if isinstance(error, OverLimit | RecursionError):
                limit = error if isinstance(error, OverLimit) else "recursion"
                problem = f"went past the limit of {limit}"
            elif isinstance(error, TemplateFailure):
                problem = "failed ({}: {})".format(*error.args)
            else:
                problem = f"failed ({one_line(error)})"
            raise ModelError(
                f"the chat template of {self._model} {problem}; mend it, or use --raw"
            ) from None

    @cached_property
    def _compiled(self) -> SandboxedTemplate:
        return SandboxedTemplate(self.source)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether content must be a list of parts, as in some templates for images."""
        turns, [text], _ = probe_conversation("u")
        for as_parts in (False, True):
            with contextlib.suppress(*_REJECTIONS):
                form = repairs.content_as_parts(turns) if as_parts else turns
                if text in self._run_as_given(form, (), {}):
                    return as_parts
        return False

    @cached_property
    def _syntax_in_source(self) -> CallSyntax | None:
        return syntax_of(self.source) if "tools" in self._compiled.names else None

    @cached_property
    def _own_syntax(self) -> CallSyntax | None:
        """The syntax of calls. None if the template shows no tools, or we cannot read them."""
        if self._syntax_in_source and renders_faithfully(self._probe, "u", ()):
            prompt = self._probe(probe_conversation("u")[0], [PROBE_TOOL])
            return self._syntax_in_source if _names_a_tool(prompt, [PROBE_TOOL]) else None
        return self._syntax_in_source

    @cached_property
    def _repairs(self) -> list[Repair]:
        return needed_repairs(self._probe, (), self._own_syntax, self.source)

    @cached_property
    def _repairs_with_tools(self) -> list[Repair]:
        syntax = self._own_syntax
        return needed_repairs(self._probe, [PROBE_TOOL], syntax, self.source) if syntax else []

    @cached_property
    def _switch(self) -> str | None:
        """The variable that turns thinking off and on, if there is one."""
        for name, values in _SWITCHES.items():
            if name in self._compiled.names:
                off, on = (
                    self._probe(probe_conversation("u")[0], (), **{name: one}) for one in values
                )
                if off and off != on:
                    return name
        return None


def _repaired(turns: Turns, needed: Sequence[Repair]) -> Turns:
    for repair in needed:
        turns = repair(turns)
    return turns


def _names_a_tool(prompt: str, tools: Sequence[Tool]) -> bool:
    name = str(tools[0].get("function", tools[0]).get("name", ""))
    return name in prompt or not (name.isascii() and name.replace("-", "_").isidentifier())


def template_source(checkpoint: Checkpoint, settings: Mapping[str, Any], name: str) -> str | None:
    """The checkpoint's template of that name. Most have only one, which is "default"."""
    given = checkpoint.text(CHAT_TEMPLATE) or settings.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = (one for one in listed if isinstance(one, dict) and one.get("name") == name)
    text = next(named, {}).get("template")
    return text if isinstance(text, str) else None


def read_template(
    checkpoint: Checkpoint, settings: Mapping[str, Any], named_tokens: Mapping[str, str], name: str
) -> ChatTemplate | None:
    if (text := template_source(checkpoint, settings, name)) is None:
        return None
    start_worker()
    return ChatTemplate(text, checkpoint.name, named_tokens)
