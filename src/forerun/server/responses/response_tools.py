"""The Responses API's kinds of tool, as the plain functions that models know."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.chat.tool_offer import Function
from forerun.server.api_errors import invalid
from forerun.server.common_fields import MAX_TOOLS
from forerun.server.responses.response_bodies import Tool

# A custom tool takes free text, and so becomes a function with this one parameter.
CUSTOM_PARAMETER = "input"
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_PARAMETER: {"type": "string"}},
    "required": [CUSTOM_PARAMETER],
}
KINDS = ("function", "custom", "namespace")


class ToolName(NamedTuple):
    """How the client knows a function."""

    name: str
    namespace: str | None
    is_custom: bool


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def flattened(tools: Sequence[Tool]) -> list[tuple[Function, ToolName]]:
    found = list(_functions(tools, "tools", None))
    if len(found) > MAX_TOOLS:
        raise invalid("tools", f"there are more than the limit of {MAX_TOOLS}; offer fewer")
    return found


def _functions(
    tools: Sequence[Tool], field: str, namespace: str | None
) -> Iterator[tuple[Function, ToolName]]:
    for number, tool in enumerate(tools):
        if tool.type not in KINDS:
            continue
        if tool.name is None:
            raise invalid(f"{field}[{number}].name", "field required")
        name, is_custom = qualified(namespace, tool.name), tool.type == "custom"
        if tool.type == "namespace":
            yield from _functions(tool.tools or (), f"{field}[{number}].tools", name)
            continue
        description = tool.description
        if isinstance(grammar := (tool.format or {}).get("definition"), str):
            description = f"{description or ''}\nThe input follows this grammar:\n{grammar}".strip()
        schema = _CUSTOM_SCHEMA if is_custom else tool.parameters
        yield (
            Function(name, description, schema, bool(tool.strict)),
            ToolName(tool.name, namespace, is_custom),
        )
