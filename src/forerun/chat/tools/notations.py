"""Reads and writes the calls of families that do not use JSON for them.

A reader yields each call as {"name": ..., "arguments": ...}, and raises ValueError at bad syntax.
"""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

GEMMA_QUOTE = '<|"|>'

Call: TypeAlias = Mapping[str, Any]
# For each tool, the JSON types that each of its parameters takes.
Types: TypeAlias = Mapping[str, Mapping[str, frozenset[str]]]

_DECODER = json.JSONDecoder(strict=False)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
_FUNCTION_END = re.compile(r"\s*</function>\s*")
# A value may mention the closing tag, so the tag counts only before another parameter or the end.
_PARAMETER_END = re.compile(
    r"\n?</parameter>(?=\s*(<parameter=|</function>))|\n?(?=</function>\s*(<function=|\Z))"
)
_NEXT_PARAMETER = re.compile(r"\n?<parameter=([^>\n]+)>")
_QUOTE_POSITION = re.compile(r"(?<=[:\[,])|(?=[,\]}])")  # where Gemma's missing quote could go
_MAX_QUOTE_POSITIONS = 48  # tried at each end of a call
_GEMMA_CALL = re.compile(r"\s*call:([^\s{]+)\s*")
_GEMMA_PART = re.compile(
    r'<\|"\|>(?P<text>.*?)(?:<\|"\|>|(?P<open>\Z))|"(?:[^"\\]|\\.)*+"?'
    r'|(?<=[{,])(?P<key>[^{},"<]+?)(?=:\s*(?:[-<"{\[\d]|true|false|null|True|False|None))'
    r"|[A-Z]\w+|.",
    re.DOTALL,
)
_PYTHON_START = re.compile(r"\s*\[?")
_PYTHON_CALL = re.compile(r"\s*([\w.-]+)\(")
_PYTHON_KEY = re.compile(r"\s*([^\s=,()]+)\s*=")
_PYTHON_END = re.compile(r"\s*\)[\s,]*\]?\s*")
_PYTHON_PART = re.compile(r"""(?:"(?:[^"\\]|\\.)*+"?)|'(?:[^'\\]|\\.)*+'?|[][(){},]""", re.DOTALL)
_CONSTANTS = {
    "true": True,
    "false": False,
    "null": None,
    "True": True,
    "False": False,
    "None": None,
}


def read_xml(body: str, types: Types) -> Iterator[Call]:
    """Reads calls in Qwen's XML. Only the tool's schema says whether 42 is a number or a string."""
    at = 0
    while function := _FUNCTION.match(body, at):
        name, at = function[1].strip(), function.end()
        declared, arguments = types.get(name, {}), dict[str, Any]()
        if (start := _skip_space(body, at)) < len(body) and body[start] == "{":
            arguments, at = _DECODER.raw_decode(body, start)
        while (parameter := _PARAMETER.match(body, at)) and (
            end := _PARAMETER_END.search(body, parameter.end())
        ):
            key, value, at = parameter[1].strip(), body[parameter.end() : end.start()], end.end()
            if inner := _unclosed_before(value, {*arguments, key}, declared, body, at):
                value, at = value[: inner.start()], parameter.end() + inner.start()
            with contextlib.suppress(LookupError):
                arguments[key] = _typed(value, declared.get(key, frozenset()))
        if not (end := _FUNCTION_END.match(body, at)):
            break
        yield {"name": name, "arguments": arguments}
        if (at := end.end()) == len(body):
            return
    raise ValueError


def _skip_space(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at


def _unclosed_before(
    value: str, given: Collection[str], declared: Collection[str], body: str, rest: int
) -> re.Match[str] | None:
    """Finds the next parameter's tag inside a value, if the value lacks its closing tag."""
    for inner in _NEXT_PARAMETER.finditer(value, max(value.rfind("</parameter>"), 0)):
        key = inner[1].strip()
        is_lacking = key not in given and body.find(f"<parameter={key}>", rest) < 0
        if is_lacking and (key in declared or not declared):
            return inner
    return None


def _typed(value: str, kinds: Collection[str]) -> Any:
    """Converts an XML value to one of the JSON types in `kinds`.

    Raises LookupError for a value that is empty, and can be neither a string nor null.
    """
    if "string" in kinds:
        return None if "null" in kinds and value in ("null", "None") else value
    if kinds and not value.strip():
        if "null" not in kinds:
            raise LookupError
        return None
    if "boolean" in kinds and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    try:
        found = _read_value(value.strip()) if kinds else _DECODER.decode(value)
        json.dumps(found, allow_nan=False)
    except (ValueError, TypeError):
        return _CONSTANTS.get(value.strip(), value)
    return _typed(found, kinds) if kinds and isinstance(found, str) else found


def read_gemma(body: str, types: Types) -> Iterator[Call]:
    """Reads a call in Gemma's notation: JSON with bare keys, and a special token for quotes."""
    if not (call := _GEMMA_CALL.match(body)):
        raise ValueError
    yield {"name": call[1], "arguments": _gemma_arguments(body[call.end() :])}


def with_missing_quote(body: str, types: Types) -> str:
    """Adds a quote that Gemma's call lacks, if just one position gives the most arguments."""
    if body.count(GEMMA_QUOTE) % 2 == 0 or not (call := _GEMMA_CALL.match(body)):
        return body
    positions = [found.start() for found in _QUOTE_POSITION.finditer(body, call.end())]
    declared, parses = types.get(call[1]), dict[int, dict[str, str]]()
    for at in {*positions[:_MAX_QUOTE_POSITIONS], *positions[-_MAX_QUOTE_POSITIONS:]}:
        repaired = body[:at] + GEMMA_QUOTE + body[at:]
        with contextlib.suppress(ValueError):
            found = _gemma_arguments(repaired[call.end() :])
            if isinstance(found, dict) and (not declared or found.keys() <= declared.keys()):
                parses.setdefault(len(found), {})[repr(found)] = repaired
    best = list(parses[max(parses)].values()) if parses else []
    return best[0] if len(best) == 1 else body


def _gemma_arguments(source: str) -> Any:
    def as_json(part: re.Match[str]) -> str:
        if part["text"] is not None:
            return '"' if part["open"] is not None else json.dumps(part["text"])
        if part["key"]:
            return json.dumps(part["key"].strip())
        return json.dumps(_CONSTANTS[part[0]]) if part[0] in _CONSTANTS else part[0]

    return _DECODER.decode(_GEMMA_PART.sub(as_json, source))


def read_python(body: str, types: Types) -> Iterator[Call]:
    """Reads a list of Python calls with keyword arguments.

    The list is not parsed as Python, since names such as `from` and `get-it` occur.
    """
    at = _PYTHON_START.match(body).end()  # type: ignore[union-attr]  # it matches anywhere
    while name := _PYTHON_CALL.match(body, at):
        at, arguments = name.end(), {}
        while key := _PYTHON_KEY.match(body, at):
            at = _end_of_value(body, key.end())
            arguments[key[1]] = _read_value(body[key.end() : at].strip())
            at += body[at] == ","
        if not (end := _PYTHON_END.match(body, at)):
            break
        yield {"name": name[1], "arguments": arguments}
        if (at := end.end()) == len(body):
            return
    raise ValueError


def _end_of_value(body: str, start: int) -> int:
    depth = 0
    for part in _PYTHON_PART.finditer(body, start):
        if not depth and part[0] in (",", ")"):
            return part.start()
        depth += (part[0] in ("(", "[", "{")) - (part[0] in (")", "]", "}"))
    raise ValueError


def _read_value(source: str) -> Any:
    """Parses a value as JSON, which grammars produce, or as a Python literal. Nothing is run."""
    with contextlib.suppress(ValueError):
        return _DECODER.decode(source)
    # Models write unescaped line breaks in strings.
    source = _PYTHON_PART.sub(lambda part: part[0].replace("\n", "\\n"), source)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _python_value(ast.parse(source, mode="eval").body)
    except (SyntaxError, MemoryError):
        raise ValueError from None


def _python_value(node: ast.expr | None) -> Any:
    match node:
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(items) | ast.Tuple(items):
            return list(map(_python_value, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_python_value, keys), map(_python_value, values), strict=True))
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _items(call: Call) -> Collection[tuple[str, Any]]:
    given = call["arguments"]
    return given.items() if isinstance(given, Mapping) else [("arguments", given)]


def _write_xml(calls: Sequence[Call], opener: str, closer: str) -> str:
    def written(call: Call) -> str:
        texts = (
            (key, value if isinstance(value, str) else _to_json(value))
            for key, value in _items(call)
        )
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts)
        return f"{opener}\n<function={call['name']}>\n{parameters}</function>\n{closer}"

    return "\n".join(map(written, calls))


def gemma_value(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(gemma_value, value))}]"
    return _to_json(value)


def _write_gemma(calls: Sequence[Call], opener: str, closer: str) -> str:
    return "".join(
        f"{opener}call:{call['name']}{gemma_value(dict(_items(call)))}{closer}" for call in calls
    )


def _write_python(calls: Sequence[Call], opener: str, closer: str) -> str:
    def written(call: Call) -> str:
        return f"{call['name']}({', '.join(f'{k}={_to_json(v)}' for k, v in _items(call))})"

    return f"{opener}[{', '.join(map(written, calls))}]{closer}"


READERS: dict[str, Callable[[str, Types], Iterator[Call]]] = {
    "xml": read_xml,
    "gemma": read_gemma,
    "python": read_python,
}
WRITERS: dict[str, Callable[[Sequence[Call], str, str], str]] = {
    "xml": _write_xml,
    "gemma": _write_gemma,
    "python": _write_python,
}
