"""The forms that a prompt may take, and the checking and normalising of a conversation."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from forerun.chat.content_parts import ContentReader
from forerun.errors import InputError, warn
from forerun.utils.checks import is_integer, is_list, refuse, replace_lone_surrogates

Message: TypeAlias = Mapping[str, Any]
# Text, token ids or a conversation.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]

_MAX_DEPTH = 250  # levels of nesting in a message, a tool or a template variable
_MAX_ARGUMENTS_DEPTH = 200  # levels of nesting in a past call's arguments
# A line in Claude Code's system prompt that differs in each request, and defeats the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header.*\n*", re.MULTILINE)


def is_conversation(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and all(isinstance(item, Mapping) for item in value)


def is_single_prompt(value: Any) -> bool:
    return not is_list(value) or is_conversation(value) or any(map(is_integer, value[:1]))


def map_strings(change: Callable[[str], str], value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Returns a copy of JSON-like data with `change` applied to every string, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth < 0:
        raise InputError(
            f"a message, tool or variable nests more than {_MAX_DEPTH} deep; flatten it"
        )
    if isinstance(value, Mapping):
        return {map_strings(change, k): map_strings(change, v, depth - 1) for k, v in value.items()}
    return [map_strings(change, item, depth - 1) for item in value] if is_list(value) else value


def is_current_question(roles: Sequence[object], index: int) -> bool:
    """Whether a message is the current question: not history, nor a follow-up to tool results."""
    return index == len(roles) - 1 and "tool" not in roles[-2:]


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Returns checked copies in the form templates expect: content as text, arguments as dicts."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of one or more messages", messages)
    reader = ContentReader()
    roles = [item.get("role") if isinstance(item, Mapping) else None for item in messages]
    checked = [
        _checked_message(
            message, index + 1, partial(reader.text, is_question=is_current_question(roles, index))
        )
        for index, message in enumerate(messages)
    ]
    if reader.omitted:
        warn(f"the model reads only text, so this is left out: {', '.join(sorted(reader.omitted))}")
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
    # Client libraries send each unset field as null, or as an empty list.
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
        given[key] = value if value.isascii() else replace_lone_surrogates(value)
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
    copies: list[dict[str, Any]] = map_strings(replace_lone_surrogates, calls)
    for call in copies:
        call["function"]["arguments"] = _past_arguments(call["function"].get("arguments"))
    return copies


def _past_arguments(given: Any) -> Any:
    """Parses a past call's arguments to an object, even if encoded twice. Other text is kept."""
    value = given
    try:
        for _ in range(2):
            if isinstance(value, str):
                value = json.loads(value.strip() or "{}", strict=False)
        if value is None or isinstance(value, Mapping):
            json.dumps(value, allow_nan=False, default=str)  # NaN and infinity are not valid JSON
            return map_strings(replace_lone_surrogates, value or {}, _MAX_ARGUMENTS_DEPTH)
    except (ValueError, TypeError, RecursionError):
        pass
    return given
