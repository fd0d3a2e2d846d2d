"""How each family writes tool calls, and how to ask for them where a template cannot."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

# As OpenAI's API and chat templates have it: {"type": "function", "function": {"name": ...}}.
Tool: TypeAlias = Mapping[str, Any]
_Messages: TypeAlias = Sequence[Mapping[str, Any]]


class CallSyntax(NamedTuple):
    """The markers with which a family writes tool calls."""

    opener: str  # without one, calls can only begin an answer
    closer: str = ""  # without one, they run to its end
    arguments_key: str = "arguments"
    # A call is a JSON object or, with these, its name, perhaps an id, and its arguments.
    before_id: str = ""
    before_arguments: str = ""

    @property
    def markers(self) -> list[str]:
        return [m for m in (self.opener, self.closer, self.before_id, self.before_arguments) if m]


TAGGED = CallSyntax("<tool_call>", "</tool_call>")  # Qwen, SmolLM and Hermes
BARE = CallSyntax("", arguments_key="parameters")  # Llama 3
LISTED = CallSyntax("[TOOL_CALLS]")  # Mistral
NAMED = CallSyntax(
    "[TOOL_CALLS]", before_id="[CALL_ID]", before_arguments="[ARGS]"
)  # later Mistral

_INSTRUCTIONS = """\
You can call functions. These are the ones that you have:
<tools>{tools}</tools>

To call one or more of them, answer in exactly this form, with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>
When no function is needed, or once you have its result, answer in plain words."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def syntax_of(template: str) -> CallSyntax | None:
    if LISTED.opener in template:
        return NAMED if NAMED.before_arguments in template else LISTED
    if TAGGED.opener in template and "<function=" not in template:
        return TAGGED
    return BARE if "ipython" in template and '"parameters": ' in template else None


def with_calls_inline(messages: _Messages) -> list[dict[str, Any]]:
    turns = [dict(message) for message in messages]
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            functions = to_json([call["function"] for call in calls])
            turn["content"] += f"{TAGGED.opener}{functions}{TAGGED.closer}"
    return turns


def with_short_ids(messages: _Messages) -> list[dict[str, Any]]:
    """Mistral's templates refuse an id of other than nine letters and digits."""

    def short(id: object) -> str:
        return hashlib.sha256(str(id).encode()).hexdigest()[:9]

    turns = [dict(message) for message in messages]
    for turn in turns:
        if turn["role"] == "tool":
            turn["tool_call_id"] = short(turn.get("tool_call_id", ""))
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [{**call, "id": short(call.get("id", ""))} for call in calls]
    return turns


def spelt_out(messages: _Messages, tools: Sequence[Tool]) -> list[dict[str, str]]:
    """The conversation for a template that knows nothing of tools, their calls or their results."""
    turns: list[dict[str, str]] = []
    generator = False
    for message in with_calls_inline(messages):
        role, content = message["role"], message["content"]
        if role == "tool":
            earlier = turns.pop()["content"] + "\n" if generator else ""
            content = f"{earlier}<tool_response>{content}</tool_response>"
        generator = role == "tool"
        turns.append({"role": "user" if generator else role, "content": content})
    if tools:
        own = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
        turns.insert(
            0, {"role": "system", "content": own + _INSTRUCTIONS.format(tools=to_json(tools))}
        )
    return turns
