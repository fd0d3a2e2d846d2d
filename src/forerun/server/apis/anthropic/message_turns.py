"""Converts Anthropic's content blocks to the chat layer's messages."""

from collections.abc import Iterator

from forerun.chat.content_parts import ContentReader
from forerun.server.apis.anthropic.message_bodies import (
    CALLS,
    HOSTED_RESULTS,
    PARTS,
    TOOL_CHANGES,
    ContentBlock,
    Message,
    MessagesBody,
)
from forerun.server.apis.api_errors import blaming, invalid
from forerun.server.apis.wire_format import Json

_REQUIRED_FIELDS = {
    "text": ["text"],
    "thinking": ["thinking"],
    **{kind: ["id", "name"] for kind in CALLS},
    "tool_result": ["tool_use_id"],
}
_REQUIRED_ROLES = {"tool_use": "assistant", "tool_result": "user"}


def turns_of(body: MessagesBody, reader: ContentReader) -> list[Json]:
    system = "\n".join(block.text for block in body.system if block.text)
    turns: list[Json] = [{"role": "system", "content": system}] if system else []
    for number, message in enumerate(body.messages):
        _check(message, number)
        path = f"messages[{number}].content"
        if message.role == "assistant":
            turns += _assistant_turns(message, path, reader)
        else:
            turns += _input_turns(message, path, reader, is_last=number == len(body.messages) - 1)
    return turns


def _check(message: Message, number: int) -> None:
    for index, block in enumerate(message.content):
        path = f"messages[{number}].content[{index}]"
        if (role := _REQUIRED_ROLES.get(block.type, message.role)) != message.role:
            raise invalid(path, f"a {block.type} block belongs in a message of the {role}")
        for name in _REQUIRED_FIELDS.get(block.type, ()):
            if getattr(block, name) is None:
                raise invalid(f"{path}.{name}", "field required")


def _is_result(block: ContentBlock) -> bool:
    return block.type == "tool_result" or block.type in HOSTED_RESULTS


def _result_turn(block: ContentBlock, path: str, reader: ContentReader) -> Json:
    with blaming(f"{path}.content"):
        read = reader.text if block.type == "tool_result" else reader.data
        content = "Error: " * block.is_error + read(block.content)
    return {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}


def _texts(block: ContentBlock, path: str, reader: ContentReader, is_question: bool) -> list[str]:
    """Returns a content block's text, if any. Calls, results and thinking have none."""
    with blaming(f"{path}.type"):
        if block.type in PARTS:
            return [reader.text([block.model_dump(exclude_unset=True)], is_question)]
        if block.type in TOOL_CHANGES:
            return [reader.data(block.model_dump(exclude_unset=True))]
        return [reader.text(block.content)] if block.type == "compaction" else []


def _input_turns(
    message: Message, path: str, reader: ContentReader, is_last: bool
) -> Iterator[Json]:
    """Converts a user or system message.

    Tool results come first, since templates expect them right after their calls.
    """
    has_results, texts = any(map(_is_result, message.content)), []
    for index, block in enumerate(message.content):
        if _is_result(block):
            yield _result_turn(block, f"{path}[{index}]", reader)
        texts += _texts(block, f"{path}[{index}]", reader, is_last and not has_results)
    if any(texts) or not has_results:
        yield {"role": message.role, "content": "\n".join(texts)}


def _assistant_turns(message: Message, path: str, reader: ContentReader) -> list[Json]:
    """Converts an assistant message, splitting it around the results of Anthropic-hosted tools."""
    turns: list[Json] = []
    for index, block in enumerate(message.content):
        if _is_result(block):
            turns.append(_result_turn(block, f"{path}[{index}]", reader))
            continue
        if not turns or turns[-1]["role"] != "assistant":
            turns.append(
                {"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []}
            )
        turns[-1]["content"] += _texts(block, f"{path}[{index}]", reader, False)
        if block.type == "thinking" and block.thinking:
            turns[-1]["reasoning_content"].append(block.thinking)
        if block.type in CALLS:
            function = {"name": block.name, "arguments": block.input}
            turns[-1]["tool_calls"].append(
                {"id": block.id, "type": "function", "function": function}
            )
    for turn in turns:
        if turn["role"] == "assistant":
            turn["content"] = "\n".join(turn["content"])
            turn["reasoning_content"] = "\n".join(turn["reasoning_content"]) or None
    return turns or [{"role": "assistant", "content": ""}]
