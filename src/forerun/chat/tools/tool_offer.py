"""Normalises a request's tools and `tool_choice`, whichever API they came through."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forerun.chat.tools.call_syntax import Tool
from forerun.errors import InputError
from forerun.utils.checks import is_list, refuse

NAME_PATTERN = r"^[\w.:/-]{1,128}$"


class Function(NamedTuple):
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False

    def as_tool(self) -> Tool:
        """Returns OpenAI's form. Templates print it, so the order of keys affects the prompt."""
        given = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def parse_functions(tools: Any) -> list[Function]:
    """Parses a list of tools in OpenAI's form, or of bare function objects."""
    if not is_list(tools):
        raise refuse("tools", "a list", tools)
    return [_parse_function(tool) for tool in tools]


def _parse_function(tool: Any) -> Function:
    match tool.get("function", tool) if isinstance(tool, Mapping) else None:
        case {"name": str(name), **rest} if re.fullmatch(NAME_PATTERN, name):
            description, parameters = rest.get("description"), rest.get("parameters")
            if isinstance(description, str | None) and isinstance(parameters, dict | None):
                return Function(name, description, parameters, rest.get("strict") is True)
    raise refuse("a tool", '{"name": a word, "description": text, "parameters": a schema}', tool)


def offer(
    functions: Sequence[Function], choice: Any, several: bool = True
) -> tuple[list[Tool], dict[str, Any]]:
    """Returns the tools for the prompt, and the `Constraint` arguments that govern calls.

    `choice` is OpenAI's `tool_choice`. It never changes the prompt, so cached prefixes still match.
    """
    names, must_call, allows_several = _parse_tool_choice(
        choice, [function.name for function in functions]
    )
    return [function.as_tool() for function in functions], {
        "must_call": must_call,
        "parallel_calls": several and allows_several,
        "strict_tools": {function.name for function in functions if function.strict} & set(names),
        "withheld_tools": {function.name for function in functions} - set(names),
    }


def check_distinct(functions: Sequence[Function]) -> None:
    if len({function.name for function in functions}) < len(functions):
        raise InputError("two functions have the same name")


def _parse_tool_choice(choice: Any, names: list[str]) -> tuple[list[Any], bool, bool]:
    """Returns the callable names, whether a call is required, and whether several are allowed."""
    match choice:
        case "none" | "auto":
            return names if choice == "auto" else [], False, True
        case "required" if names:
            return names, True, True
        case {"type": "function" | "custom"} if _name_of(choice) in names:
            return [_name_of(choice)], True, False
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):  # the Responses API does not nest it
                case {"mode": "auto" | "required" as mode, "tools": list(listed)}:
                    allowed = list(map(_name_of, listed))
                    if all(name in names for name in allowed) and (allowed or mode == "auto"):
                        return allowed, mode == "required", True
    raise InputError(
        'tool_choice must be "none" or "auto", or with tools "required", '
        '{"type": "function", "function": {"name": one of theirs}}, or of type "allowed_tools" '
        "with a mode and some of them"
    )


def _name_of(tool: Any) -> str | None:
    match tool:
        case (
            {"function": {"name": str(name)}}
            | {"custom": {"name": str(name)}}
            | {"name": str(name)}
        ):
            return name
    return None
