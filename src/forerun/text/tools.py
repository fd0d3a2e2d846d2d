"""Tool calls as `<tool_call>` blocks of JSON: how to ask for them, enforce them and read them."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

# As OpenAI's API and chat templates have it: {"type": "function", "function": {"name": ...}}.
Tool: TypeAlias = Mapping[str, Any]

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_INSTRUCTIONS = """\
You can call functions. These are the ones that you have:
<tools>{tools}</tools>

To call one or more of them, answer in exactly this form, with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
When no function is needed, or once you have its result, answer in plain words."""
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def spelt_out(messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool]) -> list[dict[str, str]]:
    """The conversation for a template that knows nothing of tools, their calls or their results."""
    turns: list[dict[str, str]] = []
    answering = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            content += f"{OPEN}{_json([call['function'] for call in calls])}{CLOSE}"
        if role == "tool":
            earlier = turns.pop()["content"] + "\n" if answering else ""
            content = f"{earlier}<tool_response>{content}</tool_response>"
        answering = role == "tool"
        turns.append({"role": "user" if answering else role, "content": content})
    if tools:
        own = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
        turns.insert(
            0, {"role": "system", "content": own + _INSTRUCTIONS.format(tools=_json(tools))}
        )
    return turns


class CallStream:
    """Splits an answer into text and calls. A block that is no call of a known tool stays text."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._called = False

    def push(self, text: str) -> list[str | Call]:
        self._held += text
        found: list[str | Call] = []
        while (start := self._held.find(OPEN)) >= 0 and (end := self._block_end(start)):
            found += self._take(start, end, self._held[start + len(OPEN) : end - len(CLOSE)])
        # White space beside a call is layout, so it waits until text follows.
        safe = len(self._held[: start if start >= 0 else self._possible_start()].rstrip())
        return found + self._text(safe)

    def finish(self) -> list[str | Call]:
        """Models often end their answer in place of the last closing tag."""
        if (start := self._held.find(OPEN)) >= 0:
            return self._take(start, len(self._held), self._held[start + len(OPEN) :])
        return [] if self._called and self._held.isspace() else self._text(len(self._held))

    def _possible_start(self) -> int:
        start = self._held.rfind("<")
        return start if start >= 0 and OPEN.startswith(self._held[start:]) else len(self._held)

    def _block_end(self, start: int) -> int | None:
        """A closing tag within a JSON string closes nothing."""
        end = start
        while (end := self._held.find(CLOSE, end + 1)) >= 0:
            if '"' not in _STRING.sub("", self._held[start:end]):
                return end + len(CLOSE)
        return None

    def _take(self, start: int, end: int, body: str) -> list[str | Call]:
        calls = self._calls(body)
        if calls is None:
            return self._text(end)
        before, self._held = self._held[:start].rstrip(), self._held[end:]
        self._called = True
        return [before, *calls] if before else [*calls]

    def _text(self, length: int) -> list[str | Call]:
        text, self._held = self._held[:length], self._held[length:]
        return [text] if text else []

    def _calls(self, body: str) -> list[Call] | None:
        try:
            parsed = json.loads(body)
            items = parsed if isinstance(parsed, list) else [parsed]
            calls = [Call(item["name"], _json(_arguments(item))) for item in items]
            return calls if all(call.name in self._names for call in calls) else None
        except (ValueError, TypeError, KeyError, RecursionError):
            return None


def _arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise TypeError
    return arguments
