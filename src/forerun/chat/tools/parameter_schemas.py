"""What a tool's schema says of its parameters, for notations that write them one by one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from forerun.chat.grammars.json_schemas import ANNOTATIONS, DEFINITIONS, resolve_ref

_MAX_DEPTH = 8  # of nested references and unions
_MAX_BRANCHES = 256  # of one union, once flattened
_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')
_MAX_ENUM_SAMPLE = 16  # values of an enum that are inspected to find its types
_TYPES = {str: "string", type(None): "null", bool: "boolean", list: "array", dict: "object"}


def branches(schema: Any, root: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Flattens a schema to alternatives with at most one type each. None if it is too complex."""
    found: list[dict[str, Any]] = []
    waiting = [(schema, 0)]
    while waiting:
        node, depth = waiting.pop()
        if (
            not isinstance(node, dict)
            or depth > _MAX_DEPTH
            or len(found) + len(waiting) > _MAX_BRANCHES
        ):
            return None
        rest = {key: value for key, value in node.items() if key not in ("$ref", "anyOf", "oneOf")}
        union, kinds = node.get("anyOf", node.get("oneOf")), node.get("type")
        if "$ref" in node:
            union = [resolve_ref(node, dict(root))]
        elif union is None and isinstance(kinds, list):
            union = [{"type": kind} for kind in rest.pop("type")]
        if union is None:
            found.append(node)
        elif (
            union and isinstance(union, list) and all(_can_merge(rest, option) for option in union)
        ):
            waiting += [(rest | option, depth + 1) for option in reversed(union)]
        else:
            return None
    return found


def _can_merge(ours: Mapping[str, Any], theirs: Any) -> bool:
    """Whether merging two schemas' keywords into one schema still enforces both."""
    if not isinstance(theirs, dict):
        return False
    return all(
        ours[key] is theirs[key]
        or key in ANNOTATIONS
        or (key == "type" and ours[key] == theirs[key])
        for key in ours.keys() & theirs.keys()
    )


def detached(schema: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """Makes a subschema of `root` self-contained, with just the definitions that it reaches."""
    numbers: dict[str, int] = {}

    def renamed(found: re.Match[str]) -> str:
        reference = json.loads(found[1])
        if reference not in numbers:
            target = root if reference == "#" else resolve_ref({"$ref": reference}, dict(root))
            if not isinstance(target, Mapping):
                return found[0]
            numbers[reference] = len(waiting)
            waiting.append(target)
        return f'"$ref": "#/$defs/{numbers[reference]}"'

    waiting, parts = [schema], []
    for part in waiting:
        own = {key: value for key, value in part.items() if key not in DEFINITIONS}
        parts.append(json.loads(_REFERENCE.sub(renamed, json.dumps(own))))
    definitions = {str(number): part for number, part in enumerate(parts) if number}
    return {**parts[0], **({"$defs": definitions} if definitions else {})}


def literals(branch: Mapping[str, Any]) -> list[Any] | None:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if listed and isinstance(listed, list) else None


def parameter_types(function: Mapping[str, Any]) -> dict[str, frozenset[str]]:
    """Returns the JSON types that each declared parameter takes. An empty set means any type."""
    root = function.get("parameters") or {}
    found = {}
    for alternative in branches(root, root) or ():
        properties = alternative.get("properties")
        for name, schema in properties.items() if isinstance(properties, Mapping) else ():
            options = branches(schema, root) or []
            kinds = [option["type"] for option in options if isinstance(option.get("type"), str)]
            listed = (
                value for option in options for value in (literals(option) or [])[:_MAX_ENUM_SAMPLE]
            )
            found[name] = frozenset(
                [*kinds, *(_TYPES.get(type(value), "number") for value in listed)]
            )
    return found
