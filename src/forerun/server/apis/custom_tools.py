"""OpenAI's custom tools take free text. Models see each as a function with one parameter."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from forerun.chat.tools.tool_offer import Function

_PARAMETER = "input"
_SCHEMA = {
    "type": "object",
    "properties": {_PARAMETER: {"type": "string"}},
    "required": [_PARAMETER],
}


def custom_function(
    name: str, description: str | None, format: Mapping[str, Any] | None
) -> Function:
    nested = (format or {}).get("grammar")  # Chat Completions nests the definition here
    grammar = (nested if isinstance(nested, Mapping) else format or {}).get("definition")
    if isinstance(grammar, str):
        description = f"{description or ''}\nThe input follows this grammar:\n{grammar}".strip()
    return Function(name, description, _SCHEMA)


def custom_arguments(input: object) -> dict[str, object]:
    return {_PARAMETER: input}


def custom_input(arguments: str, is_whole: bool = True) -> str:
    """Extracts a custom tool's input from a call's JSON arguments, which may be partial.

    Complete arguments that lack the parameter are themselves taken as the input.
    """
    try:
        given = from_json(arguments, allow_partial="trailing-strings").get(_PARAMETER)
    except ValueError:
        given = None
    return given if isinstance(given, str) else arguments * is_whole
