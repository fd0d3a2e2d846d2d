"""Forms of a tool for templates that fail on a schema which is valid but unusual."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forerun.chat.tools.call_syntax import Tool

_MAX_DEPTH = 16  # a schema that is nested deeper becomes {"type": "any"}


def tool_forms(tools: Sequence[Tool]) -> Iterator[Sequence[Tool]]:
    """Yields the tools as given, and then with every field that templates take for granted."""
    yield tools
    yield [_completed(tool) for tool in tools]


def _completed(tool: Tool) -> Tool:
    function = tool.get("function", tool)
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    filled = {
        "description": function.get("description") or "",
        "parameters": _simplified(parameters, 0),
    }
    return {"type": "function", "function": {"name": function.get("name"), **filled}}


def _simplified(schema: Any, depth: int) -> dict[str, Any]:
    """Gives each subschema a single type string, and makes text of what templates concatenate."""
    if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
        return {"type": "any"}
    plain = dict(schema)
    kind = plain.get("type") or "any"
    plain["type"] = " | ".join(map(str, kind)) if isinstance(kind, list) else str(kind)
    joined = {"description", *["default"] * bool(plain.keys() & {"enum", "oneOf"})}
    for name in joined & plain.keys():
        if not isinstance(plain[name], str):
            plain[name] = json.dumps(plain[name], ensure_ascii=False)
    if "properties" in plain:
        named = plain["properties"] if isinstance(plain["properties"], Mapping) else {}
        plain["properties"] = {name: _simplified(child, depth + 1) for name, child in named.items()}
    if "items" in plain:
        plain["items"] = _simplified(plain["items"], depth + 1)
    for name in ("required", "enum", "oneOf", "anyOf"):
        if not isinstance(plain.get(name, []), list):
            del plain[name]
        elif name.endswith("Of") and name in plain:
            plain[name] = [_simplified(child, depth + 1) for child in plain[name]]
    return plain
