"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun.errors import InputError, ModelError
from forerun.models.source import CHAT_TEMPLATE, Source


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


class ChatTemplate:
    def __init__(self, text: str, model: str, named_tokens: Mapping[str, str]) -> None:
        self._text = text
        self._model = model
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return self._compiled.render(
                messages=messages, tools=None, add_generation_prompt=True, **self._named_tokens
            )
        except InputError:
            raise
        except (TemplateError, ArithmeticError, RecursionError, TypeError, ValueError) as error:
            raise ModelError(
                f"the chat template of {self._model} failed ({error}); mend it, or use --raw"
            ) from None

    @cached_property
    def _compiled(self) -> Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse_messages
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self._text)


def read_template(
    source: Source, settings: Mapping[str, Any], named_tokens: Mapping[str, str]
) -> ChatTemplate | None:
    text = source.text(CHAT_TEMPLATE) or settings.get("chat_template")
    if isinstance(text, list):
        defaults = (one for one in text if isinstance(one, dict) and one.get("name") == "default")
        text = next(defaults, {}).get("template")
    return ChatTemplate(text, source.name, named_tokens) if isinstance(text, str) else None
