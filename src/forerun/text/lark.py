"""Writes the grammars of JSON answers and of tool calls, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.text.tools import CLOSE, OPEN, Tool

MOST_CALLS = 16

# Free white space would let a model pad for ever, and without line breaks it writes worse JSON.
_LAYOUT = {"whitespace_pattern": r"( |\n {0,24})"}


def _value(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def _arguments(tool: Tool) -> str:
    """Parameters that a tool does not declare are left out, unless its schema invites them."""
    schema = {"type": "object", **(tool["function"].get("parameters") or {"properties": {}})}
    return _value({"additionalProperties": False, **schema} if "properties" in schema else schema)


def answer_grammar(schema: Mapping[str, Any] | None, tools: Sequence[Tool], several: bool) -> str:
    """An answer that is JSON of the schema, or calls of the tools. One of them must be given."""
    rules = []
    if schema is not None:
        rules.append(f"value: {_value(schema)}")
    if tools:
        more = f"{{0,{MOST_CALLS - 1}}}"
        rules += [
            "calls: listed | block" + (rf' ("\n" block){more}' if several else ""),
            rf'listed: "{OPEN}" "[" "\n"? call'
            + (rf" (/,[ \n]?/ call){more}" if several else "")
            + rf' "\n"? "]" "{CLOSE}"',
            rf'block: "{OPEN}" "\n"? call "\n"? "{CLOSE}"',
            "call: " + " | ".join(f"call{index}" for index in range(len(tools))),
        ]
    for index, tool in enumerate(tools):
        opening = f'{{"name": {json.dumps(tool["function"]["name"])}, "arguments": '
        rules += [
            f'call{index}: {json.dumps(opening)} arguments{index} "}}"',
            f"arguments{index}: {_arguments(tool)}",
        ]
    starts = ["value"] * (schema is not None) + ["calls"] * bool(tools)
    return "\n".join([f"start: {' | '.join(starts)}", *rules])
