"""The forms of a prompt, and the checks on a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from forerun.utils.checks import check_text, is_integer, is_list, refuse

Message: TypeAlias = Mapping[str, Any]
# Text, token ids or a conversation.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]


def is_conversation(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and all(isinstance(one, Mapping) for one in value)


def is_one_prompt(value: Any) -> bool:
    return not is_list(value) or is_conversation(value) or any(map(is_integer, value[:1]))


def _check_calls(calls: Any, number: int) -> None:
    if not is_list(calls) or not all(isinstance(c, Mapping) and "function" in c for c in calls):
        raise refuse(f"the tool_calls of message {number}", "objects with a function", calls)


def checked_messages(messages: Sequence[Message]) -> Sequence[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of one or more messages", messages)
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise refuse(f"message {number}", "an object with a role and a content", message)
        for key, value in message.items():
            if key == "tool_calls":
                _check_calls(value, number)
            else:
                check_text(f"the {key} of message {number}", value)
    return messages
