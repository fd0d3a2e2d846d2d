"""What a tool's schema says of its parameters, for notations that write them one by one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from forerun.chat.grammars.json_schemas import ANNOTATIONS, DEFINITIONS, referent

# Of references and unions within each other.
_DEEPEST = 8
_MOST_BRANCHES = 256
_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')
# Of an enum, so many values show what kinds it has.
_SAMPLE = 16
_TYPES = {str: "string", type(None): "null", bool: "boolean", list: "array", dict: "object"}


def branches(schema: Any, root: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The alternatives of a union, each with at most one type. None if it is too tangled."""
    found: list[dict[str, Any]] = []
    waiting = [(schema, 0)]
    while waiting:
        node, depth = waiting.pop()
        if (
            not isinstance(node, dict)
            or depth > _DEEPEST
            or len(found) + len(waiting) > _MOST_BRANCHES
        ):
            return None
        rest = {key: value for key, value in node.items() if key not in ("$ref", "anyOf", "oneOf")}
        union, kinds = node.get("anyOf", node.get("oneOf")), node.get("type")
        if "$ref" in node:
            union = [referent(node, dict(root))]
        elif union is None and isinstance(kinds, list):
            union = [{"type": kind} for kind in rest.pop("type")]
        if union is None:
            found.append(node)
        elif union and isinstance(union, list) and all(_agree(rest, one) for one in union):
            waiting += [(rest | one, depth + 1) for one in reversed(union)]
        else:
            return None
    return found


def _agree(ours: Mapping[str, Any], theirs: Any) -> bool:
    """Whether both hold if their keywords are simply put together."""
    if not isinstance(theirs, dict):
        return False
    return all(
        ours[key] is theirs[key]
        or key in ANNOTATIONS
        or (key == "type" and ours[key] == theirs[key])
        for key in ours.keys() & theirs.keys()
    )


def detached(schema: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of `root` that stands alone, with just the definitions that it reaches."""
    numbers: dict[str, int] = {}

    def renamed(found: re.Match[str]) -> str:
        reference = json.loads(found[1])
        if reference not in numbers:
            target = root if reference == "#" else referent({"$ref": reference}, dict(root))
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
    """The JSON types that each declared parameter takes. None are listed if it takes any."""
    root = function.get("parameters") or {}
    found = {}
    for alternative in branches(root, root) or ():
        properties = alternative.get("properties")
        for name, schema in properties.items() if isinstance(properties, Mapping) else ():
            options = branches(schema, root) or []
            kinds = [one["type"] for one in options if isinstance(one.get("type"), str)]
            listed = (value for one in options for value in (literals(one) or [])[:_SAMPLE])
            found[name] = frozenset([*kinds, *(_TYPES.get(type(one), "number") for one in listed)])
    return found
