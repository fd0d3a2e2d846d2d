"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun.chat import reasoning
from forerun.chat.tools import (
    LISTED,
    TAGGED,
    CallSyntax,
    Tool,
    spelt_out,
    syntax_of,
    with_calls_inline,
    with_short_ids,
)
from forerun.errors import InputError, ModelError
from forerun.utils.portable import Portable
from forerun.weights.checkpoint import CHAT_TEMPLATE, Checkpoint


class _GenerationTag(Extension):
    """{% generation %} marks text for training; here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse_messages(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse_messages
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _is_about_tools(message: Mapping[str, Any]) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


class ChatTemplate(Portable):
    def __init__(self, text: str, model: str, named_tokens: Mapping[str, str]) -> None:
        self._text = text
        self._model = model
        self._named_tokens = named_tokens

    @property
    def syntax(self) -> CallSyntax:
        return self._own_syntax or TAGGED

    @property
    def thinks(self) -> bool:
        return reasoning.CLOSE in self._text

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        with self._failing_clearly():
            if tools or any(map(_is_about_tools, messages)):
                if self._own_syntax is None:
                    messages, tools = spelt_out(messages, tools), ()
                elif self._own_syntax.opener == LISTED.opener:
                    messages = with_short_ids(messages)
                elif "tool_calls" not in self._text:
                    messages = with_calls_inline(messages)
            given = {**self._named_tokens, "add_generation_prompt": True, **(variables or {})}
            return self._compiled.render(given, messages=messages, tools=list(tools) or None)

    @contextlib.contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (TemplateError, ArithmeticError, RecursionError, TypeError, ValueError) as error:
            raise ModelError(
                f"the chat template of {self._model} failed ({error}); mend it, or use --raw"
            ) from None

    @cached_property
    def _own_syntax(self) -> CallSyntax | None:
        """None if the template takes no tools, or asks for calls in a form that we cannot read."""
        with self._failing_clearly():
            names = {node.name for node in _environment().parse(self._text).find_all(nodes.Name)}
        return syntax_of(self._text) if "tools" in names else None

    @cached_property
    def _compiled(self) -> Template:
        return _environment().from_string(self._text)


def read_template(
    checkpoint: Checkpoint, settings: Mapping[str, Any], named_tokens: Mapping[str, str], name: str
) -> ChatTemplate | None:
    """A checkpoint has one template, the default, or several by name."""
    given = checkpoint.text(CHAT_TEMPLATE) or settings.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = (one for one in listed if isinstance(one, dict) and one.get("name") == name)
    text = next(named, {}).get("template")
    return ChatTemplate(text, checkpoint.name, named_tokens) if isinstance(text, str) else None
