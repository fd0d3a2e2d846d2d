"""From Anthropic's blocks to the chat layer's messages."""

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
from forerun.server.apis.exchange import Json

_NEEDS = {
    "text": ["text"],
    "thinking": ["thinking"],
    **{kind: ["id", "name"] for kind in CALLS},
    "tool_result": ["tool_use_id"],
}
_ROLES = {"tool_use": "assistant", "tool_result": "user"}


def turns_of(body: MessagesBody, reader: ContentReader) -> list[Json]:
    system = "\n".join(block.text for block in body.system if block.text)
    turns: list[Json] = [{"role": "system", "content": system}] if system else []
    for number, message in enumerate(body.messages):
        _check(message, number)
        place = f"messages[{number}].content"
        if message.role == "assistant":
            turns += _answered(message, place, reader)
        else:
            turns += _asked(message, place, reader, is_last=number == len(body.messages) - 1)
    return turns


def _check(message: Message, number: int) -> None:
    for index, block in enumerate(message.content):
        place = f"messages[{number}].content[{index}]"
        if (role := _ROLES.get(block.type, message.role)) != message.role:
            raise invalid(place, f"a {block.type} block belongs in a message of the {role}")
        for name in _NEEDS.get(block.type, ()):
            if getattr(block, name) is None:
                raise invalid(f"{place}.{name}", "field required")


def _is_result(block: ContentBlock) -> bool:
    return block.type == "tool_result" or block.type in HOSTED_RESULTS


def _result(block: ContentBlock, place: str, reader: ContentReader) -> Json:
    with blaming(f"{place}.content"):
        read = reader.text if block.type == "tool_result" else reader.data
        content = "Error: " * block.is_error + read(block.content)
    return {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}


def _texts(block: ContentBlock, place: str, reader: ContentReader, is_question: bool) -> list[str]:
    """Of a block that is neither a call nor a result, if it has one."""
    with blaming(f"{place}.type"):
        if block.type in PARTS:
            return [reader.text([block.model_dump(exclude_unset=True)], is_question)]
        if block.type in TOOL_CHANGES:
            return [reader.data(block.model_dump(exclude_unset=True))]
        return [reader.text(block.content)] if block.type == "compaction" else []


def _asked(message: Message, place: str, reader: ContentReader, is_last: bool) -> Iterator[Json]:
    """Results come first, since templates want them right after their calls."""
    has_results, texts = any(map(_is_result, message.content)), []
    for index, block in enumerate(message.content):
        if _is_result(block):
            yield _result(block, f"{place}[{index}]", reader)
        texts += _texts(block, f"{place}[{index}]", reader, is_last and not has_results)
    if any(texts) or not has_results:
        yield {"role": message.role, "content": "\n".join(texts)}


def _answered(message: Message, place: str, reader: ContentReader) -> list[Json]:
    """One message, or several around the results of tools that ran at Anthropic."""
    turns: list[Json] = []
    for index, block in enumerate(message.content):
        if _is_result(block):
            turns.append(_result(block, f"{place}[{index}]", reader))
            continue
        if not turns or turns[-1]["role"] != "assistant":
            turns.append(
                {"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []}
            )
        turns[-1]["content"] += _texts(block, f"{place}[{index}]", reader, False)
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
