"""Converts the Responses API's tool types to the plain functions that models know."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from forerun.chat.tools.tool_offer import Function
from forerun.server.apis.api_errors import invalid
from forerun.server.apis.common_fields import MAX_TOOLS
from forerun.server.apis.custom_tools import custom_function
from forerun.server.apis.responses.response_bodies import Item, Tool
from forerun.server.apis.validation import validated
from forerun.server.apis.wire_format import Json

KINDS = ("function", "custom", "namespace")


class ToolName(NamedTuple):
    """The client's name for a function, and whether it is a custom tool."""

    name: str
    namespace: str | None
    is_custom: bool


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def flatten_tools(tools: Sequence[Tool], items: Sequence[Item]) -> list[tuple[Function, ToolName]]:
    """Returns the request's tools as functions, after the items' additions and removals."""
    found = list(_functions(tools, "tools", None))
    known = {pair[0].name: pair for pair in found}
    for item in items:
        added, removed = _tool_changes(item)
        definitions = [validated(Tool, entry) for entry in added if "reference" not in entry]
        new = {pair[0].name: pair for pair in _functions(definitions, "input.tools", None)}
        known |= new
        restored = [entry["reference"] for entry in added if "reference" in entry]
        new |= {name: pair for name, pair in known.items() if _is_among(name, restored)}
        if new or removed is None or removed:
            kept = (pair for pair in found if removed is not None and pair[0].name not in new)
            found = [
                *(pair for pair in kept if not _is_among(pair[0].name, removed)),
                *new.values(),
            ]
    return found


def _tool_changes(item: Item) -> tuple[list[Json], list[Any] | None]:
    """Returns the tools that an item adds, and those that it removes (None means all)."""
    removed: Any = []
    match item.type, item.tools:
        case "additional_tools" | "tool_search_output", list(added):
            pass
        case "configuration_update", {"replace": list(added)}:
            removed = None
        case "configuration_update", dict(changes):
            added, removed = changes.get("add") or [], changes.get("remove") or []
        case _:
            return [], []
    is_objects = isinstance(added, list) and all(isinstance(entry, dict) for entry in added)
    if not is_objects or not isinstance(removed, list | None) or len(added) > MAX_TOOLS:
        raise invalid("input", f"the tools of {item.type} must be up to {MAX_TOOLS} objects")
    return [
        entry["definition"] if isinstance(entry.get("definition"), dict) else entry
        for entry in added
    ], removed


def _is_among(name: str, references: Sequence[Any] | None) -> bool:
    """Whether a function is named by one of the references, directly or through its namespace."""
    named = (ref for ref in references or () if isinstance(ref, dict))
    prefixes = (qualified(ref.get("namespace"), str(ref.get("name"))) + "." for ref in named)
    return f"{name}.".startswith(tuple(prefixes))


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
        function = Function(name, tool.description, tool.parameters, bool(tool.strict))
        if is_custom:
            function = custom_function(name, tool.description, tool.format)
        yield function, ToolName(tool.name, namespace, is_custom)
