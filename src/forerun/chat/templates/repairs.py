"""Repairs that make a conversation fit a template. No repair loses text or mutates its input."""

import hashlib
import itertools
import re
import secrets
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from forerun.chat.answers.reasoning import CLOSE, OPEN
from forerun.chat.tools.call_syntax import (
    HARMONY,
    CallSyntax,
    Tool,
    instructions,
    written_calls,
    written_result,
)
from forerun.text.channels import CHANNEL, END, MESSAGE, START

Turn: TypeAlias = dict[str, Any]
Turns: TypeAlias = list[Turn]
Repair: TypeAlias = Callable[[Turns], Turns]

KINDS = {"system": "s", "user": "u", "assistant": "a", "tool": "t"}
EMPTY_REASONING = f"{OPEN}\n\n{CLOSE}\n"
_TEXT_SEPARATOR = "\n\n"
_REASONING_FIELDS = ("reasoning_content", "thinking")
_NOTE_DELIMITER = secrets.token_hex(12)
_NOTE_ID_BYTES = 16  # a UUID, which keeps equal notes distinct


def kind(turn: Turn) -> str:
    """Returns a turn's letter: its role's, "c" if it holds calls, or "x" for an unusual role."""
    return "c" if "tool_calls" in turn else KINDS.get(turn["role"], "x")


def _changed(turns: Turns, pattern: str, change: Repair) -> Turns:
    """Changes each run of turns whose kinds match the pattern."""
    result: Turns = []
    done = 0
    for found in re.finditer(pattern, "".join(map(kind, turns))):
        result += turns[done : found.start()] + change(turns[found.start() : found.end()])
        done = found.end()
    return result + turns[done:]


def where(pattern: str, change: Repair) -> Repair:
    return lambda turns: _changed(turns, pattern, change)


def joined(turns: Turns) -> Turns:
    """Merges turns into one, with the last turn's role and calls."""
    fields = {"content", *(name for turn in turns for name in _REASONING_FIELDS if name in turn)}
    texts = {
        name: _TEXT_SEPARATOR.join(turn[name] for turn in turns if turn.get(name))
        for name in fields
    }
    return [turns[-1] | texts]


def into_result(turns: Turns) -> Turns:
    """Appends the messages that follow a tool's result to that result."""
    return [{**turns[0], "content": joined(turns)[0]["content"]}]


def as_user(turns: Turns) -> Turns:
    return [{"role": "user", "content": turn["content"]} for turn in turns]


def results_as_user(syntax: CallSyntax | None) -> Repair:
    def change(turns: Turns) -> Turns:
        content = "\n".join(written_result(turn["content"], syntax) for turn in turns)
        return [{"role": "user", "content": content}]

    return change


def insert_empty(role: str) -> Repair:
    """Returns a repair that inserts an empty message of `role` before the last turn."""
    return lambda turns: [*turns[:-1], {"role": role, "content": ""}, turns[-1]]


def system_into_user(turns: Turns) -> Turns:
    """Prepends the system prompt to the user's first message, or makes it that message."""
    return where("^su?", lambda found: joined(as_user(found)))(turns)


def system_into_last_user(turns: Turns) -> Turns:
    """Moves the system prompt into the user's last message.

    This is for templates that do so themselves, but only if the conversation ends with that
    message.
    """
    kinds = "".join(map(kind, turns))
    if kinds[0] != "s" or kinds[-1] == "u" or (last := kinds.rfind("u")) < 0:
        return turns
    return turns[1:last] + joined([turns[0], turns[last]]) + turns[last + 1 :]


def with_tools_described(turns: Turns, tools: Sequence[Tool], syntax: CallSyntax | None) -> Turns:
    described = {"role": "system", "content": instructions(tools, syntax)}
    own = int(kind(turns[0]) == "s")
    return joined([*turns[:own], described]) + turns[own:]


def _without_calls(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"}


def calls_as_text(syntax: CallSyntax | None) -> Repair:
    def change(turns: Turns) -> Turns:
        [turn] = turns
        calls = written_calls([call["function"] for call in turn["tool_calls"]], syntax)
        on_a_new_line = turn["content"] and syntax and (syntax.closer or not syntax.opener)
        content = turn["content"] + ("\n" if on_a_new_line else "") + calls
        return [{**_without_calls(turn), "content": content}]

    return where("c", change)


def with_empty_reasoning(turns: Turns) -> Turns:
    """Puts empty reasoning before a call that has none.

    Otherwise SmolLM3 gives its next answer as reasoning, and then rambles.
    """
    [turn] = turns
    if CLOSE in turn["content"]:
        return turns
    return [{**turn, "content": (EMPTY_REASONING + turn["content"]).removesuffix("\n")}]


def with_reasoning_fields(turns: Turns) -> Turns:
    """Moves reasoning from <think> tags to its own field, where templates with channels read it."""

    def change(turn: Turn) -> Turn:
        reasoning, content = turn.get("reasoning_content"), turn["content"]
        begun_by_prompt = not reasoning and f"\n{CLOSE}" in content and OPEN not in content
        if content.lstrip().startswith(OPEN) or begun_by_prompt:
            reasoning, _, content = content.lstrip().removeprefix(OPEN).partition(CLOSE)
            reasoning, content = reasoning.strip(), content.lstrip()
        if not reasoning:
            return {**turn, "content": content}
        return {**turn, "content": content, **dict.fromkeys(_REASONING_FIELDS, reasoning)}

    return [change(turn) if turn["role"] == "assistant" else turn for turn in turns]


def one_call_each(turns: Turns) -> Turns:
    """Splits a turn of several calls into one turn for each, followed by that call's result."""
    turn, *results = turns
    first, *others = turn["tool_calls"]
    later = [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in others]
    pairs = itertools.zip_longest([{**turn, "tool_calls": [first]}, *later], results)
    return [item for pair in pairs for item in pair if item]


def text_before_calls(turns: Turns) -> Turns:
    [turn] = turns
    calls = {"role": turn["role"], "content": "", "tool_calls": turn["tool_calls"]}
    return [_without_calls(turn), calls] if turn["content"] else turns


def _with_function(call: Turn, **changes: Any) -> Turn:
    return {**call, "function": call["function"] | changes}


def text_as_note(turns: Turns) -> Turns:
    """Hides the text beside a turn's calls in the first call's name, as a hex-encoded *note*.

    The note passes through the template, and `notes_restored` turns it back into text.
    """
    [turn] = turns
    if not turn["content"]:
        return turns
    first, *others = turn["tool_calls"]
    name = (
        _NOTE_DELIMITER
        + uuid.uuid4().hex
        + turn["content"].encode().hex()
        + _NOTE_DELIMITER
        + first["function"]["name"]
    )
    return [{**turn, "content": "", "tool_calls": [_with_function(first, name=name), *others]}]


def notes_restored(rendered: str, syntax: CallSyntax | None) -> str:
    """Decodes each note of `text_as_note`, and puts it just before its calls' opening marker."""
    opener, frame = syntax.opener if syntax else "", "{}"
    if syntax == HARMONY:
        opener, frame = START, f"{START}assistant{CHANNEL}commentary{MESSAGE}{{}}{END}"
    pieces = rendered.split(_NOTE_DELIMITER)
    # Gemma 4 repeats a call's name in its result.
    firsts = {pieces[index]: index for index in reversed(range(1, len(pieces), 2))}
    for note, index in firsts.items():
        before, marker, after = pieces[index - 1].rpartition(opener)
        text = frame.format(bytes.fromhex(note)[_NOTE_ID_BYTES:].decode())
        pieces[index - 1] = before + text + marker + after
    return "".join(pieces[::2])


def arguments_as_object(turns: Turns) -> Turns:
    def wrapped(call: Turn) -> Turn:
        given = call["function"]["arguments"]
        is_object = isinstance(given, dict)
        return call if is_object else _with_function(call, arguments={"arguments": given})

    return [{**turn, "tool_calls": list(map(wrapped, turn["tool_calls"]))} for turn in turns]


def with_short_ids(turns: Turns) -> Turns:
    """Hashes call ids to nine letters and digits, the only form that Mistral's templates accept."""

    def short(id: object) -> str:
        return hashlib.sha256(str(id).encode()).hexdigest()[:9]

    turns = [dict(turn) for turn in turns]
    for turn in turns:
        if turn["role"] == "tool":
            turn["tool_call_id"] = short(turn.get("tool_call_id", ""))
        if calls := turn.get("tool_calls"):
            turn["tool_calls"] = [{**call, "id": short(call.get("id", ""))} for call in calls]
    return turns


def content_as_parts(turns: Turns) -> Turns:
    return [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def alternating(turns: Turns, syntax: CallSyntax | None) -> Turns:
    """Returns the form that any template accepts: user and assistant in turn, with only text."""
    turns = where("t+", results_as_user(syntax))(calls_as_text(syntax)(turns))
    turns = where("[sx]+", as_user)([turn for turn in turns if turn["content"]] or turns)
    runs = itertools.groupby(turns, kind)
    return where("^a", insert_empty("user"))([joined(list(run))[0] for _, run in runs])
