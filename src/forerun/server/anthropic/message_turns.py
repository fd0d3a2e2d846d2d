"""From Anthropic's blocks to the chat layer's messages."""

from collections.abc import Iterator, Sequence

from forerun.server.anthropic.message_bodies import ContentBlock, Message, MessagesBody, TextBlock
from forerun.server.api_errors import invalid
from forerun.server.exchange import Json

# Claude Code's first system block. It differs in each request, so no prefix would ever be found.
_BILLING = "x-anthropic-billing-header"
_NEEDS = {
    "text": ["text"],
    "thinking": ["thinking"],
    "tool_use": ["id", "name"],
    "tool_result": ["tool_use_id"],
}
_ROLES = {"tool_use": "assistant", "tool_result": "user"}


def turns_of(body: MessagesBody) -> list[Json]:
    system = "\n".join(filter(None, map(_without_billing, body.system)))
    turns: list[Json] = [{"role": "system", "content": system}] if system else []
    for number, message in enumerate(body.messages):
        _check(message, number)
        turns += [_answer(message.content)] if message.role == "assistant" else _asked(message)
    return turns


def _without_billing(block: TextBlock) -> str:
    """A proxy may have joined the blocks, so only its own line goes."""
    return (
        block.text.partition("\n")[2].lstrip("\n")
        if block.text.startswith(_BILLING)
        else block.text
    )


def _check(message: Message, number: int) -> None:
    for index, block in enumerate(message.content):
        place = f"messages[{number}].content[{index}]"
        if (role := _ROLES.get(block.type, message.role)) != message.role:
            raise invalid(place, f"a {block.type} block belongs in a message of the {role}")
        for name in _NEEDS.get(block.type, ()):
            if getattr(block, name) is None:
                raise invalid(f"{place}.{name}", "field required")


def _text(blocks: Sequence[ContentBlock | TextBlock]) -> str:
    return "\n".join(block.text or "" for block in blocks if block.type == "text")


def _asked(message: Message) -> Iterator[Json]:
    """Results come first, since templates want them right after their calls."""
    results = [block for block in message.content if block.type == "tool_result"]
    for block in results:
        content = "Error: " * block.is_error + _text(block.content)
        yield {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}
    if (text := _text(message.content)) or not results:
        yield {"role": message.role, "content": text}


def _answer(blocks: Sequence[ContentBlock]) -> Json:
    thought = "\n".join(one.thinking for one in blocks if one.type == "thinking" and one.thinking)
    calls = [
        {"id": one.id, "type": "function", "function": {"name": one.name, "arguments": one.input}}
        for one in blocks
        if one.type == "tool_use"
    ]
    turn = {"role": "assistant", "content": _text(blocks)}
    return turn | {"reasoning_content": thought or None, "tool_calls": calls}
