"""Writes the grammars of JSON answers and of tool calls, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forerun.chat import reasoning
from forerun.chat.tools import BARE, NAMED, TAGGED, CallSyntax, Tool

MOST_CALLS = 16

# Free white space would let a model pad for ever, and without line breaks it writes worse JSON.
_LAYOUT = {"whitespace_pattern": r"( |\n {0,24})"}


def _value(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def _arguments(tool: Tool) -> str:
    """Parameters that a tool does not declare are left out, unless its schema invites them."""
    schema = {"type": "object", **(tool["function"].get("parameters") or {"properties": {}})}
    return _value({"additionalProperties": False, **schema} if "properties" in schema else schema)


@dataclass(frozen=True)
class AnswerFormat:
    """How one answer is to be written."""

    syntax: CallSyntax = TAGGED
    several_calls: bool = False
    thinking: reasoning.Thinking = "no"
    # Markers that are tokens of their own, which no text in a grammar can stand for.
    marker_ids: Mapping[str, int] = field(default_factory=dict)

    def grammar(self, schema: Mapping[str, Any] | None, tools: Sequence[Tool]) -> str:
        """An answer that is JSON of the schema, or calls of the tools. One must be given."""
        rules = {} if schema is None else {"value": _value(schema)}
        rules |= {"calls": self._calls()} if tools else {}
        rules = {"start": f"{self._thought()} ({' | '.join(rules)})", **rules}
        if self.thinking != "no" and reasoning.CLOSE not in self.marker_ids:
            rules["thought[lazy]"] = r"/(?s:.*)<\/think>/"
        if tools:
            rules["call"] = " | ".join(self._call(index, tool) for index, tool in enumerate(tools))
        rules |= {f"arguments{index}": _arguments(tool) for index, tool in enumerate(tools)}
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _marker(self, text: str) -> str:
        return f"<[{self.marker_ids[text]}]>" if text in self.marker_ids else json.dumps(text)

    def _thought(self) -> str:
        is_token = reasoning.CLOSE in self.marker_ids
        rest = f"/(?s:.+)/? {self._marker(reasoning.CLOSE)}" if is_token else "thought"
        rest += r" /\n\n?/?"
        return {"no": "", "does": rest, "may": f"({self._marker(reasoning.OPEN)} {rest})?"}[
            self.thinking
        ]

    def _calls(self) -> str:
        def repeated(one: str, between: str) -> str:
            return f"{one} ({between} {one}){{0,{MOST_CALLS - 1}}}" if self.several_calls else one

        opener, closer = self._marker(self.syntax.opener), self._marker(self.syntax.closer)
        listed = " ".join(['"["', r'"\n"?', repeated("call", r"/,[ \n]?/"), r'"\n"?', '"]"'])
        if self.syntax == BARE:  # its templates take back only one call
            return "call"
        if self.syntax == NAMED:
            return repeated(f"{opener} call", "")
        if self.syntax != TAGGED:
            return f'{opener} " "? {listed}'
        block = rf'{opener} "\n"? call "\n"? {closer}'
        return f"{opener} {listed} {closer} | " + repeated(block, r'"\n"')

    def _call(self, index: int, tool: Tool) -> str:
        name, syntax = json.dumps(tool["function"]["name"]), self.syntax
        if syntax == NAMED:
            id = f"({self._marker(syntax.before_id)} /[a-zA-Z0-9]{{9}}/)?"
            return f"{name} {id} {self._marker(syntax.before_arguments)} arguments{index}"
        opening = json.dumps(f'{{"name": {name}, "{syntax.arguments_key}": ')
        return f'{opening} arguments{index} "}}"'
