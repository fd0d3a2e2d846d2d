"""Fits a JSON schema to what llguidance can enforce, and refuses one that would overwhelm it."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from forerun.chat.grammars.schema_numbers import check_literal, fit_bounds
from forerun.errors import InputError

MAX_DEPTH = 2000  # of nested schemas, references included. Twice that overflows llguidance's stack
MAX_OPTIONAL = 1000  # optional properties of one object, whose cost grows quadratically
MAX_LITERAL = 1 << 16  # characters of one const or enum value, which each step tokenizes anew

_SUBSCHEMA_KEYWORDS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("allOf", "anyOf", "oneOf"),
)
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")
# llguidance would report these too, but only after compiling, when a stream may have begun.
_UNENFORCED = {
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependentRequired", "dependentSchemas", "dependencies"),
    *("unevaluatedProperties", "not", "if", "then", "else"),
}
DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = ("title", "description", "default", "examples", "$comment")

_Schema = dict[str, Any]


def fitted(schema: Mapping[str, Any], strict: bool) -> tuple[_Schema, set[str]]:
    """Returns a copy of the schema to compile, and the keywords dropped. `strict` refuses any.

    llguidance itself reports or refuses the keywords that it does not know.
    """
    root: _Schema = json.loads(json.dumps(schema))
    relaxed: set[str] = set()
    for node in _nodes(root):
        _check_size(node)
        check_literal([node.get("const"), node.get("enum")])
        for name in ANNOTATIONS:
            node.pop(name, None)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if isinstance(format := node.get("format"), str) and not _knows_format(format[:64]):
            del node["format"]
        _require_tag(node, root)
        relaxed.update(_relax(node, strict))
    if strict and relaxed:
        keyword = min(relaxed)
        fault = "looks around or refers back" if "pattern" in keyword else "is beyond 10^18"
        raise InputError(
            f"a {keyword} {fault}, which cannot be enforced; rewrite it, or leave out strict"
        )
    return root, relaxed


def _nodes(root: _Schema) -> Iterator[_Schema]:
    """Yields each subschema once, depth first and through references, in the compiler's order."""
    seen: set[int] = set()
    stack, defined = [(root, 1)], list[tuple[_Schema, int]]()
    while stack or defined:
        node, depth = (stack or defined).pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if depth > MAX_DEPTH:
            raise InputError(
                f"the schema nests deeper than the limit of {MAX_DEPTH} levels, references "
                "included; flatten it"
            )
        yield node
        children = [child for name in _SUBSCHEMA_KEYWORDS for child in _as_list(node.get(name))]
        children += [*_values(node, _SUBSCHEMA_MAP_KEYWORDS), resolve_ref(node, root)]
        stack += [(child, depth + 1) for child in reversed(children) if isinstance(child, dict)]
        defined += [(child, 1) for child in _values(node, DEFINITIONS) if isinstance(child, dict)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _values(node: _Schema, names: tuple[str, ...]) -> list[Any]:
    return [
        value
        for name in names
        if isinstance(mapping := node.get(name), dict)
        for value in mapping.values()
    ]


def resolve_ref(node: Any, root: _Schema) -> Any:
    """Returns what a node's `$ref` points to within the document, or None."""
    reference = node.get("$ref") if isinstance(node, dict) else None
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _check_size(node: _Schema) -> None:
    required = {name for name in _as_list(node.get("required")) if isinstance(name, str)}
    names = properties.keys() if isinstance(properties := node.get("properties"), dict) else set()
    if (optional := len(names - required)) > MAX_OPTIONAL:
        raise InputError(
            f"an object has {optional} optional properties, and the limit is {MAX_OPTIONAL}; "
            "require some, or nest them"
        )
    for literal in (node.get("const"), *_as_list(node.get("enum")), *names):
        if (length := len(str(literal))) > MAX_LITERAL:
            raise InputError(
                f"a const, enum value or name has {length} characters, and the limit is "
                f"{MAX_LITERAL}; shorten it"
            )


def _require_tag(node: _Schema, root: _Schema) -> None:
    """Makes a discriminated union's tag required, so that its `oneOf` can become an `anyOf`."""
    match node:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)} if (
            "anyOf" not in node
        ):
            for branch in branches:
                match object_ := resolve_ref(branch, root) or branch:
                    case {"properties": dict(properties)} if tag in properties:
                        if tag not in (required := _as_list(object_.get("required"))):
                            object_["required"] = [*required, tag]
            del node["discriminator"]
            node["anyOf"] = node.pop("oneOf")


def _relax(node: _Schema, strict: bool) -> Iterator[str]:
    """Removes and yields the keywords that llguidance refuses even in lenient mode."""
    yield from fit_bounds(node)
    for keyword in () if strict else _UNENFORCED & node.keys():
        del node[keyword]
        yield keyword
    if not strict and _needs_optional_properties(node):
        del node["minProperties"]
        yield "minProperties"
    if isinstance(pattern := node.get("pattern"), str) and _is_unsupported_pattern(pattern):
        del node["pattern"]
        yield "pattern"
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and any(map(_is_unsupported_pattern, patterns)):
        del node["patternProperties"]
        node["additionalProperties"] = {"anyOf": list(patterns.values())}
        yield "patternProperties"
    # llguidance follows references to see whether branches overlap, and fails on a recursive one.
    refers = any(
        isinstance(branch, dict) and "$ref" in branch for branch in _as_list(node.get("oneOf"))
    )
    if refers and not strict and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
        yield "oneOf"


def _needs_optional_properties(node: _Schema) -> bool:
    minimum, required = node.get("minProperties"), _as_list(node.get("required"))
    named = len(_values(node, ("properties",)))
    return isinstance(minimum, int) and max(len(required), 1) < minimum and len(required) < named


def _string_schema_error(**keywords: str) -> str:
    from forerun.sampling.grammar_compiler import grammar_error  # llguidance is slow to import

    return grammar_error(f"start: %json {json.dumps({'type': 'string', **keywords})}")


@functools.lru_cache(64)
def _knows_format(name: str) -> bool:
    return not _string_schema_error(format=name)


def _is_unsupported_pattern(pattern: str) -> bool:
    """Whether a regex is valid but llguidance refuses it, as for look-around or backreferences."""
    if not (fault := _string_schema_error(pattern=pattern)):
        return False
    if re.search("^error: (look-around|backreferences)", fault, re.MULTILINE):
        return True
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True
