"""Parses the tool calls in one body: the text that a model wrote between a syntax's markers."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from forerun.chat.answers.events import ToolCall
from forerun.chat.tools.call_syntax import CallSyntax, to_json
from forerun.chat.tools.notations import READERS, Types, with_missing_quote
from forerun.chat.tools.tool_offer import NAME_PATTERN
from forerun.utils.checks import replace_lone_surrogates

_DECODER = json.JSONDecoder(strict=False)  # models write unescaped line breaks in strings
_SPACE = re.compile(r"\s*")
_BETWEEN = re.compile(r"[\s;,]*")


class KnownTools(NamedTuple):
    """What the call parser needs to know about a request's tools."""

    offered: Types
    withheld: Collection[str] = ()  # ruled out by `tool_choice`, though the client could run them
    strict: Collection[str] = ()  # these need a marker: only then did the grammar check the call


def read_calls(
    body: str, syntax: CallSyntax, tools: KnownTools, cut: bool = False
) -> list[ToolCall] | None:
    """Returns the calls in `body`, or None if it is not calls. If `cut` off, the complete ones.

    A call of a tool that does not exist still counts, so that the client can correct the model.
    """
    calls = []
    try:
        items = (
            _named_calls(body, syntax, cut)
            if syntax.before_arguments
            else _json_objects(body, syntax)
        )
        if not syntax.is_json:
            items = READERS[syntax.notation](body, tools.offered)
        for item in items:
            if item["name"] not in tools.offered and not _is_unknown_call(item, syntax, tools):
                return None
            calls.append(ToolCall(item["name"], replace_lone_surrogates(to_json(_arguments(item)))))
    except (ValueError, RecursionError):
        return calls if cut else None
    except (TypeError, KeyError):
        return None
    return calls


def read_closed_body(body: str, syntax: CallSyntax, tools: KnownTools) -> list[ToolCall] | None:
    """Like `read_calls` for a body that the model has closed, supplying one missing delimiter."""
    candidates = [body, body + ("</function>" if syntax.notation == "xml" else "}")]
    if syntax.notation == "gemma":
        candidates.append(with_missing_quote(body, tools.offered))
    parses = (read_calls(candidate, syntax, tools) for candidate in candidates)
    return next((calls for calls in parses if calls is not None), None)


def _is_unknown_call(item: dict[str, Any] | Any, syntax: CallSyntax, tools: KnownTools) -> bool:
    """Whether an item is a call of a tool that does not exist.

    Without a marker, an object that merely has a name is an answer in JSON.
    """
    if not re.fullmatch(NAME_PATTERN, item["name"]) or item["name"] in tools.withheld:
        return False
    return bool(syntax.opener) or item.keys() - {"type"} == {"name", syntax.arguments_key}


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _next_call_start(body: str, start: int, syntax: CallSyntax) -> int:
    at = _skip(_BETWEEN, body, start)
    return _skip(_SPACE, body, at + len(syntax.opener) * body.startswith(syntax.opener, at))


def _json_objects(body: str, syntax: CallSyntax) -> Iterator[Any]:
    """Yields JSON objects, alone or in lists. A list may be cut off, so is read item by item."""
    at = _skip(_SPACE, body, 0)
    while True:
        if body.startswith("[", at):
            at = _skip(_SPACE, body, at + 1)
            while not body.startswith("]", at):
                item, at = _DECODER.raw_decode(body, at)
                yield item
                at = _skip(_BETWEEN, body, at)
            at += 1
        else:
            item, at = _DECODER.raw_decode(body, at)
            yield item
        if (at := _next_call_start(body, at, syntax)) == len(body):
            return


def _named_calls(body: str, syntax: CallSyntax, cut: bool) -> Iterator[Any]:
    at = 0
    while True:
        end = body.index(syntax.before_arguments, at)
        name = body[at:end].partition(syntax.before_id)[0].strip()
        at, arguments = _skip(_SPACE, body, end + len(syntax.before_arguments)), None
        if not body.startswith(syntax.opener, at) and (cut or at < len(body)):
            arguments, at = _DECODER.raw_decode(body, at)
        yield {"name": name, "arguments": arguments}
        if (at := _next_call_start(body, at, syntax)) == len(body):
            return


def _arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments.strip() or "null")
    if not isinstance(arguments, dict | None):
        raise TypeError
    return arguments or {}
