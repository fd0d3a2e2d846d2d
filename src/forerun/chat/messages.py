"""The forms of a prompt, and the one form that a conversation is brought into."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from forerun.chat.content_parts import ContentReader
from forerun.errors import InputError, warn
from forerun.utils.checks import is_integer, is_list, refuse, whole_characters

Message: TypeAlias = Mapping[str, Any]
# Text, token ids or a conversation.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]

_DEEPEST = 250
_DEEPEST_ARGUMENTS = 200
# Claude Code's system prompt has it. It differs in each request, so no prefix would ever be found.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header.*\n*", re.MULTILINE)


def is_conversation(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and all(isinstance(one, Mapping) for one in value)


def is_one_prompt(value: Any) -> bool:
    return not is_list(value) or is_conversation(value) or any(map(is_integer, value[:1]))


def with_texts(change: Callable[[str], str], value: Any, depth: int = _DEEPEST) -> Any:
    """A copy of JSON-like data with every text changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth < 0:
        raise InputError(f"a message, tool or variable nests more than {_DEEPEST} deep; flatten it")
    if isinstance(value, Mapping):
        return {with_texts(change, k): with_texts(change, v, depth - 1) for k, v in value.items()}
    return [with_texts(change, one, depth - 1) for one in value] if is_list(value) else value


def asks_anew(roles: Sequence[object], index: int) -> bool:
    """Whether a message is the question itself, and neither history nor an addition to results."""
    return index == len(roles) - 1 and "tool" not in roles[-2:]


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies in the form that templates expect: text for content, and objects for arguments."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of one or more messages", messages)
    reader = ContentReader()
    roles = [one.get("role") if isinstance(one, Mapping) else None for one in messages]
    checked = [
        _checked_message(
            message, index + 1, partial(reader.text, is_question=asks_anew(roles, index))
        )
        for index, message in enumerate(messages)
    ]
    if reader.unseen:
        warn(f"the model reads only text, so this is left out: {', '.join(sorted(reader.unseen))}")
    return _without_billing(checked) or checked


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def _without_billing(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept = []
    for message in messages:
        if message["role"] != "system" or not _BILLING_LINE.search(message["content"]):
            kept.append(message)
        elif text := without_billing_line(message["content"]):
            kept.append(message | {"content": text})
    return kept


def _checked_message(message: Any, number: int, text_of: Callable[[Any], str]) -> dict[str, Any]:
    fields = message.items() if isinstance(message, Mapping) else ()
    # A client's own objects come with every field that they lack as null, or as an empty list.
    given = {key: value for key, value in fields if key == "content" or not _is_empty(value)}
    if "tool_calls" in given and given.get("content") is None:
        given["content"] = ""
    if not {"role", "content"} <= given.keys():
        raise refuse(f"message {number}", "an object with a role and a content", message)
    for key, value in given.items():
        if key == "tool_calls":
            given[key] = _checked_calls(value, number)
            continue
        if key == "content" and is_list(value):
            try:
                value = text_of(value)
            except InputError as error:
                raise InputError(f"message {number}: {error}") from None
        if not isinstance(value, str):
            raise refuse(f"the {key} of message {number}", "text", value)
        given[key] = value if value.isascii() else whole_characters(value)
    if given["role"] == "developer":
        given["role"] = "system"
    return given


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _checked_calls(calls: Any, number: int) -> list[dict[str, Any]]:
    def is_call(call: Any) -> bool:
        function = call.get("function") if isinstance(call, Mapping) else None
        return isinstance(function, Mapping) and isinstance(function.get("name"), str)

    if not is_list(calls) or not all(map(is_call, calls)):
        raise refuse(f"the tool_calls of message {number}", "objects with a named function", calls)
    copies: list[dict[str, Any]] = with_texts(whole_characters, calls)
    for call in copies:
        call["function"]["arguments"] = _past_arguments(call["function"].get("arguments"))
    return copies


def _past_arguments(given: Any) -> Any:
    """An object if they spell one, even encoded twice. Other text stays as it is."""
    value = given
    try:
        for _ in range(2):
            if isinstance(value, str):
                value = json.loads(value.strip() or "{}", strict=False)
        if value is None or isinstance(value, Mapping):
            json.dumps(value, allow_nan=False, default=str)  # NaN and infinity are no JSON
            return with_texts(whole_characters, value or {}, _DEEPEST_ARGUMENTS)
    except (ValueError, TypeError, RecursionError):
        pass
    return given
