"""The Responses API's kinds of tool, as the plain functions that models know."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from forerun.chat.tools.tool_offer import Function
from forerun.server.apis.api_errors import invalid
from forerun.server.apis.common_fields import MAX_TOOLS
from forerun.server.apis.custom_tools import custom_function
from forerun.server.apis.exchange import Json
from forerun.server.apis.responses.response_bodies import Item, Tool
from forerun.server.apis.validation import validated

KINDS = ("function", "custom", "namespace")


class ToolName(NamedTuple):
    """How the client knows a function."""

    name: str
    namespace: str | None
    is_custom: bool


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def flattened(tools: Sequence[Tool], items: Sequence[Item]) -> list[tuple[Function, ToolName]]:
    """The request's tools, after the conversation's items have added and removed some."""
    found = list(_functions(tools, "tools", None))
    known = {pair[0].name: pair for pair in found}
    for item in items:
        added, removed = _changes(item)
        definitions = [validated(Tool, one) for one in added if "reference" not in one]
        new = {pair[0].name: pair for pair in _functions(definitions, "input.tools", None)}
        known |= new
        restored = [one["reference"] for one in added if "reference" in one]
        new |= {name: pair for name, pair in known.items() if _is_among(name, restored)}
        if new or removed is None or removed:
            kept = (pair for pair in found if removed is not None and pair[0].name not in new)
            found = [
                *(pair for pair in kept if not _is_among(pair[0].name, removed)),
                *new.values(),
            ]
    return found


def _changes(item: Item) -> tuple[list[Json], list[Any] | None]:
    """The definitions and references that an item adds, and those that it removes: None is all."""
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
    is_objects = isinstance(added, list) and all(isinstance(one, dict) for one in added)
    if not is_objects or not isinstance(removed, list | None) or len(added) > MAX_TOOLS:
        raise invalid("input", f"the tools of {item.type} must be up to {MAX_TOOLS} objects")
    return [
        one["definition"] if isinstance(one.get("definition"), dict) else one for one in added
    ], removed


def _is_among(name: str, references: Sequence[Any] | None) -> bool:
    """A reference names a function, or a whole namespace."""
    named = (one for one in references or () if isinstance(one, dict))
    prefixes = (qualified(one.get("namespace"), str(one.get("name"))) + "." for one in named)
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
