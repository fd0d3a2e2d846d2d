"""Finds tool calls in an answer as it arrives."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from forerun.chat.events import ToolCall
from forerun.chat.tools import TAGGED, CallSyntax, to_json
from forerun.text.markers import possible_start

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)


class ToolCallParser:
    """Splits an answer into text and calls. What is no call of a known tool stays text."""

    def __init__(self, names: Collection[str], syntax: CallSyntax = TAGGED) -> None:
        self._names, self._syntax = names, syntax
        self._held = ""
        self._called = self._spoke = False

    def push(self, text: str) -> list[str | ToolCall]:
        self._held += text
        found: list[str | ToolCall] = []
        while (start := self._start()) >= 0 and (end := self._block_end(start)):
            found += self._take(start, end - len(self._syntax.closer), end)
        held_from = start if start >= 0 else possible_start(self._held, [self._syntax.opener])
        # White space beside a call is layout, so it waits until text follows.
        return found + self._text(len(self._held[:held_from].rstrip()))

    def finish(self) -> list[str | ToolCall]:
        """Models often end their answer in place of the last closing tag."""
        if (start := self._start()) >= 0:
            return self._take(start, len(self._held), len(self._held))
        return [] if self._called and self._held.isspace() else self._text(len(self._held))

    def _start(self) -> int:
        if self._syntax.opener:
            return self._held.find(self._syntax.opener)
        return 0 if not self._spoke and self._held.lstrip().startswith("{") else -1

    def _block_end(self, start: int) -> int | None:
        """A closing tag within a JSON string closes nothing."""
        closer, end = self._syntax.closer, start
        while closer and (end := self._held.find(closer, end + 1)) >= 0:
            if '"' not in _STRING.sub("", self._held[start:end]):
                return end + len(closer)
        return None

    def _take(self, start: int, body_end: int, end: int) -> list[str | ToolCall]:
        calls = self._calls(self._held[start + len(self._syntax.opener) : body_end])
        if calls is None:
            return self._text(end)
        before, self._held = self._held[:start].rstrip(), self._held[end:]
        self._called = True
        return [before, *calls] if before else [*calls]

    def _text(self, length: int) -> list[str | ToolCall]:
        text, self._held = self._held[:length], self._held[length:]
        self._spoke |= bool(text)
        return [text] if text else []

    def _calls(self, body: str) -> list[ToolCall] | None:
        try:
            calls = [
                ToolCall(item["name"], to_json(_arguments(item))) for item in self._items(body)
            ]
            return calls if all(call.name in self._names for call in calls) else None
        except (ValueError, TypeError, KeyError, RecursionError):
            return None

    def _items(self, body: str) -> Iterator[Any]:
        syntax, rest = self._syntax, body.strip()
        while True:
            name = None
            if syntax.before_arguments:
                head, rest = rest.split(syntax.before_arguments, 1)
                name = head.partition(syntax.before_id)[0].strip()
            value, end = json.JSONDecoder().raw_decode(rest := rest.lstrip())
            if name is not None:
                value = {"name": name, "arguments": value}
            yield from value if isinstance(value, list) else [value]
            if not (rest := rest[end:].lstrip(" \n;,").removeprefix(syntax.opener)):
                return


def _arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise TypeError
    return arguments
