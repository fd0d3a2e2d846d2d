"""Reads the calls in one block: what a model wrote between a syntax's markers."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from forerun.chat.events import ToolCall
from forerun.chat.notations import OPENINGS, READERS, Texts
from forerun.chat.tools import CallSyntax, to_json
from forerun.utils.checks import whole_characters

_DECODER = json.JSONDecoder(strict=False)  # models write line breaks into strings as they are
_SPACE = re.compile(r"\s*")
_BETWEEN = re.compile(r"[\s;,]*")


def read_calls(body: str, syntax: CallSyntax, names: Texts, cut: bool) -> list[ToolCall] | None:
    """None if it is no calls of these tools. If it was cut off, the calls that are whole."""
    calls = []
    try:
        items = _named(body, syntax, cut) if syntax.before_arguments else _objects(body, syntax)
        if not syntax.is_json:
            items = READERS[syntax.notation](body, names)
        for item in items:
            if item["name"] not in names:
                return None
            calls.append(ToolCall(item["name"], whole_characters(to_json(_arguments(item)))))
    except (ValueError, RecursionError):
        return calls if cut and (calls or _opens_a_call(body, syntax, names)) else None
    except (TypeError, KeyError):
        return None
    return calls


def _past(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _past_gap(body: str, start: int, syntax: CallSyntax) -> int:
    """Where the next call begins."""
    at = _past(_BETWEEN, body, start)
    return _past(_SPACE, body, at + len(syntax.opener) * body.startswith(syntax.opener, at))


def _objects(body: str, syntax: CallSyntax) -> Iterator[Any]:
    """Objects, alone or in lists. A list is read item by item, as its end may be missing."""
    at = _past(_SPACE, body, 0)
    while True:
        if body.startswith("[", at):
            at = _past(_SPACE, body, at + 1)
            while not body.startswith("]", at):
                item, at = _DECODER.raw_decode(body, at)
                yield item
                at = _past(_BETWEEN, body, at)
            at += 1
        else:
            item, at = _DECODER.raw_decode(body, at)
            yield item
        if (at := _past_gap(body, at, syntax)) == len(body):
            return


def _named(body: str, syntax: CallSyntax, cut: bool) -> Iterator[Any]:
    at = 0
    while True:
        end = body.index(syntax.before_arguments, at)
        name = body[at:end].partition(syntax.before_id)[0].strip()
        at, arguments = _past(_SPACE, body, end + len(syntax.before_arguments)), None
        if not body.startswith(syntax.opener, at) and (cut or at < len(body)):
            arguments, at = _DECODER.raw_decode(body, at)
        yield {"name": name, "arguments": arguments}
        if (at := _past_gap(body, at, syntax)) == len(body):
            return


def _arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments.strip() or "null")
    if not isinstance(arguments, dict | None):
        raise TypeError
    return arguments or {}


def _opens_a_call(body: str, syntax: CallSyntax, names: Collection[str]) -> bool:
    """Tells half a call from prose that mentions a marker, and from an answer in JSON."""
    if syntax.before_arguments:
        openings = [name + m for name in names for m in (syntax.before_id, syntax.before_arguments)]
    elif not syntax.is_json:
        openings = [OPENINGS[syntax.notation]]
    elif syntax.opener:
        openings = ["{", "["]
    else:
        openings = [f'{{"name":{to_json(name)}' for name in names] + ['{"type":"function"']
    start = "".join(body.split())
    return any(one.startswith(start) or start.startswith(one) for one in openings)
