"""Converts the Responses API's items to the chat layer's messages."""

from collections.abc import Sequence

from forerun.chat.content_parts import ContentReader
from forerun.server.apis.api_errors import blaming
from forerun.server.apis.custom_tools import custom_arguments
from forerun.server.apis.responses.response_bodies import (
    CALLS,
    HOSTED_CALLS,
    NOTICES,
    RESULTS,
    Item,
)
from forerun.server.apis.responses.response_tools import qualified
from forerun.server.apis.wire_format import Json

_BOOKKEEPING_FIELDS = {
    "type",
    "id",
    "call_id",
    "status",
    "execution",
    "agent",
    "caller",
    "fingerprint",
}
_RESULT_FIELDS = {"results", "result", "outputs", "output", "error"}


def turns_of(
    instructions: str | None, items: Sequence[Item], first_own: int, reader: ContentReader
) -> list[Json]:
    """Converts items to messages. Items before `first_own` come from a previous response."""
    turns: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for number, item in enumerate(items):
        field = "output" if item.type in RESULTS else "content"
        with blaming(f"input[{number - first_own}].{field}" if number >= first_own else "input"):
            _add_item(turns, item, reader, is_last=number == len(items) - 1)
    return turns


def _add_item(turns: list[Json], item: Item, reader: ContentReader, is_last: bool) -> None:
    details = item.model_dump(exclude_none=True, exclude=_BOOKKEEPING_FIELDS)
    if item.type in CALLS:
        _add_call(turns, item, details, reader)
    elif item.type in RESULTS:
        given = next((details[name] for name in _RESULT_FIELDS if name in details), details)
        is_parts = item.type in ("function_call_output", "custom_tool_call_output")
        content = reader.text(given) if is_parts else reader.data(given)
        turns.append({"role": "tool", "content": content, "tool_call_id": item.call_id or item.id})
        if item.name and not item.call_id:
            turns[-1]["name"] = qualified(item.namespace, item.name)
    elif item.type in NOTICES:
        text = (
            reader.note("encrypted_content") if item.type == "compaction" else reader.data(details)
        )
        turns.append({"role": "system", "content": f"{item.type}: {text}"})
    elif item.type == "agent_message":
        heading = f"Message from {details.get('author')} to {details.get('recipient')}:"
        turns.append({"role": "user", "content": f"{heading}\n{reader.text(item.content)}"})
    elif item.type == "message" and item.role != "assistant":
        is_question = is_last and not (turns and turns[-1]["role"] == "tool")
        turns.append({"role": item.role, "content": reader.text(item.content, is_question)})
    elif item.type == "message":
        _assistant_turn(turns, may_start_turn=True)["content"] += reader.text(item.content)
    elif item.type == "reasoning" and (text := reader.text(item.content or item.summary or "")):
        answer = _assistant_turn(turns, may_start_turn=True)
        answer["reasoning_content"] = answer.get("reasoning_content", "") + text
    elif item.type == "compaction_trigger":
        reader.omitted.add(item.type)


def _assistant_turn(turns: list[Json], may_start_turn: bool) -> Json:
    """Returns the assistant message to add to. An answer's reasoning, text and calls share one."""
    last = turns[-1] if turns else {}
    has_ended = may_start_turn and last.get("content") and not last.get("tool_calls")
    if last.get("role") != "assistant" or has_ended:
        turns.append(last := {"role": "assistant", "content": ""})
    return last


def _add_call(turns: list[Json], item: Item, details: Json, reader: ContentReader) -> None:
    outcome = {name: details.pop(name) for name in sorted(_RESULT_FIELDS & details.keys())}
    arguments = details
    if item.type == "custom_tool_call":
        arguments = custom_arguments(item.input)
    elif item.type == "function_call" or item.arguments is not None:
        arguments = item.arguments
    name = qualified(item.namespace, item.name or item.type.removesuffix("_call"))
    id = item.call_id or f"call_{len(turns)}"
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    _assistant_turn(turns, may_start_turn=False).setdefault("tool_calls", []).append(call)
    if item.type in HOSTED_CALLS:
        is_image = item.type == "image_generation_call" and "result" in outcome
        content = reader.note("image") if is_image else reader.data(outcome or "(not recorded)")
        turns.append({"role": "tool", "content": content, "tool_call_id": id})
