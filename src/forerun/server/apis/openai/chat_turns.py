"""Converts a chat completion's messages to the chat layer's."""

from collections.abc import Sequence

from forerun.chat.content_parts import ContentReader
from forerun.chat.messages import is_current_question
from forerun.server.apis.api_errors import blaming, invalid
from forerun.server.apis.custom_tools import custom_arguments
from forerun.server.apis.openai.bodies import Message, PastCall
from forerun.server.apis.wire_format import Json


def turns_of(messages: Sequence[Message], reader: ContentReader) -> list[Json]:
    roles = ["tool" if message.role == "function" else message.role for message in messages]
    turns = []
    for index, message in enumerate(messages):
        path, is_question = f"messages[{index}]", is_current_question(roles, index)
        turn = message.model_dump(
            include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
        )
        turn |= {"role": roles[index], "content": _text(message, reader, path, is_question)}
        if isinstance(message.reasoning, str):
            turn.setdefault("reasoning_content", message.reasoning)
        legacy = [PastCall(function=message.function_call)] if message.function_call else []
        if calls := message.tool_calls or legacy:
            turn["tool_calls"] = [
                _call(call, f"{path}.tool_calls[{n}]") for n, call in enumerate(calls)
            ]
        turns.append(turn)
    return turns


def _text(message: Message, reader: ContentReader, path: str, is_question: bool) -> str:
    if message.content is None and message.role not in ("assistant", "function"):
        raise invalid(f"{path}.content", "field required")
    with blaming(f"{path}.content"):
        texts = [reader.text("" if message.content is None else message.content, is_question)]
    for name, kind in (("images", "image"), ("audio", "audio")):
        if getattr(message, name):
            if is_question:
                raise invalid(f"{path}.{name}", "it is not supported; send text")
            texts.append(reader.note(kind))
    refusal = message.refusal if isinstance(message.refusal, str) else ""
    return "\n".join(filter(None, texts)) or refusal


def _call(call: PastCall, path: str) -> Json:
    if call.function:
        function = call.function.model_dump()
    elif call.custom:
        function = {"name": call.custom.name, "arguments": custom_arguments(call.custom.input)}
    else:
        raise invalid(f"{path}.function", "field required")
    return {"id": call.id, "type": "function", "function": function}
