"""Reads the calls in one block: what a model wrote between a syntax's markers."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from forerun.chat.answers.events import ToolCall
from forerun.chat.tools.call_syntax import CallSyntax, to_json
from forerun.chat.tools.notations import READERS, Types, with_missing_quote
from forerun.chat.tools.tool_offer import NAME_PATTERN
from forerun.utils.checks import whole_characters

_DECODER = json.JSONDecoder(strict=False)  # models write line breaks into strings as they are
_SPACE = re.compile(r"\s*")
_BETWEEN = re.compile(r"[\s;,]*")


class KnownTools(NamedTuple):
    """What the reading of calls needs to know of a request's tools."""

    offered: Types
    withheld: Collection[str] = ()  # by `tool_choice`. The client could run them, and must not
    strict: Collection[str] = ()  # only a call with its marker has been held to their schemas


def read_calls(
    body: str, syntax: CallSyntax, tools: KnownTools, cut: bool = False
) -> list[ToolCall] | None:
    """None if it is no calls. If it was `cut` off, the calls that are whole.

    The call of a tool that does not exist is a call, so that the client can correct the model.
    """
    calls = []
    try:
        items = _named(body, syntax, cut) if syntax.before_arguments else _objects(body, syntax)
        if not syntax.is_json:
            items = READERS[syntax.notation](body, tools.offered)
        for item in items:
            if item["name"] not in tools.offered and not _is_unknown_call(item, syntax, tools):
                return None
            calls.append(ToolCall(item["name"], whole_characters(to_json(_arguments(item)))))
    except (ValueError, RecursionError):
        return calls if cut else None
    except (TypeError, KeyError):
        return None
    return calls


def read_closed_block(body: str, syntax: CallSyntax, tools: KnownTools) -> list[ToolCall] | None:
    """The model has finished this block, so one marker that it lacks is filled in."""
    mended = [body, body + ("</function>" if syntax.notation == "xml" else "}")]
    if syntax.notation == "gemma":
        mended.append(with_missing_quote(body, tools.offered))
    readings = (read_calls(one, syntax, tools) for one in mended)
    return next((calls for calls in readings if calls is not None), None)


def _is_unknown_call(item: dict[str, Any] | Any, syntax: CallSyntax, tools: KnownTools) -> bool:
    """Without a marker, an object that merely has a name is an answer in JSON."""
    if not re.fullmatch(NAME_PATTERN, item["name"]) or item["name"] in tools.withheld:
        return False
    return bool(syntax.opener) or item.keys() - {"type"} == {"name", syntax.arguments_key}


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
