"""Learns which repairs a template needs, by showing it small conversations.

A conversation is spelt with a letter for each message: s, u, a and t for the system, the user, the
assistant and a tool; x for an unusual role; c for a call, m for two, b for one beside text, and o
for one whose arguments are no object.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from forerun.chat.templates import repairs
from forerun.chat.templates.repairs import Repair, Turn, Turns, after_empty, as_user, joined, where
from forerun.chat.tools.call_syntax import CallSyntax, Tool

# What a template makes of a conversation and tools: nothing, if it refuses them or fails.
Render: TypeAlias = Callable[[Turns, Sequence[Tool]], str]

_ROLES = {letter: role for role, letter in repairs.KINDS.items()} | {"x": "narrator", "r": "tool"}
_DESCRIPTION, _THOUGHT = "Zq9described", "Zq9thought"
PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": _DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "A word"}},
            "required": ["word"],
        },
    },
}


def example(shape: str) -> tuple[Turns, list[str], list[str]]:
    """A conversation, the texts in it, and the words in its calls' arguments."""
    turns: Turns = []
    texts: list[str] = []
    words: list[str] = []
    unanswered: list[str] = []

    def call(as_object: bool) -> Turn:
        words.append(f"Zq{len(words)}word")
        unanswered.append(f"call{len(words):05}")
        function = {"name": "probe", "arguments": {"word": words[-1]} if as_object else words[-1]}
        return {"id": unanswered[-1], "type": "function", "function": function}

    for letter in shape:
        turn: Turn = {"role": _ROLES.get(letter, "assistant"), "content": ""}
        if letter not in "cmo":
            texts.append(f"Zq{len(texts)}text")
            turn["content"] = texts[-1]
        if letter in "cmbo":
            turn["tool_calls"] = [call(letter != "o") for _ in range(2 if letter == "m" else 1)]
        if turn["role"] == "tool":
            turn["tool_call_id"] = unanswered.pop(0) if unanswered else "call00000"
        turns.append(turn)
    return turns, texts, words


def takes(render: Render, shape: str, tools: Sequence[Tool]) -> bool:
    """Whether the prompt has the tools, the calls, and each text once, in order and apart."""
    turns, texts, words = example(shape)
    prompt = render(turns, tools)
    if any(prompt.count(text) != 1 for text in texts):
        return False
    if not all(word in prompt for word in words + [_DESCRIPTION] * len(tools)):
        return False
    # Llama 3.1 takes any first message for the user's, and SmolLM3 any result ("r").
    if found := re.search("^s*a|r", shape):
        at = found.end() - 1
        if prompt == render([*turns[:at], *as_user([turns[at]]), *turns[at + 1 :]], tools):
            return False
    # Where a single system prompt goes is the template's choice: Nemo's is in the last turn.
    ordered = texts[1:] if shape.count("s") == 1 and shape.startswith("su") else texts
    return all(prompt.find(a) + len(a) < prompt.find(b) for a, b in itertools.pairwise(ordered))


def _user_ends_reasoning(render: Render, tools: Sequence[Tool]) -> bool:
    """Whether the thought before a call is shown only until the user speaks."""
    turns = example("uctu")[0]
    turns[1] |= {"reasoning_content": _THOUGHT}
    return _THOUGHT in render(turns[:-1], tools) and _THOUGHT not in render(turns, tools)


def _rules(
    syntax: CallSyntax | None, source: str, user_ends_reasoning: bool
) -> Iterator[tuple[str, Repair]]:
    """Shapes, and the repair for a template that fails any. A repair may need the later ones."""

    def unknown_as_user(turns: Turns) -> Turns:
        [turn] = turns
        return turns if any(q + turn["role"] + q in source for q in "'\"") else as_user(turns)

    if repairs.EMPTY_THOUGHT.replace("\n", r"\n") in source:
        yield "uct", where("c", repairs.after_empty_thought)
    yield "uct uctauct", repairs.calls_as_text(syntax)
    yield "ucr", where("t+", repairs.results_as_user(syntax))
    yield "uot", where("c", repairs.arguments_as_object)
    yield "umtt", where("ct*", repairs.one_call_each)
    if user_ends_reasoning:  # so nothing within a loop of calls may become the user's
        yield "uctsu suctsu", where("ts+", repairs.into_result)
        yield "uctxu", where("t[sx]*x", repairs.into_result)
    yield "uxu", where("x", unknown_as_user)
    yield "ssu", where("^ss+", joined)
    yield "usu susu ussu", where("(?<=u)s+", as_user)
    yield "uasu suasu uassu", where("(?<=[acx])s+", as_user)
    yield "uctsu suctsu", where("(?<=t)s+", as_user)
    yield "uat uata", where("(?<=a)t+", repairs.results_as_user(syntax))
    yield "ut uta", where("(?<![act])t+", repairs.results_as_user(syntax))
    yield "su suau", repairs.system_into_user
    yield "s", where("^s+$", as_user)
    yield "uu uauu", where("uu+", joined)
    yield "au", where("^a", after_empty("user"))
    yield "sau", where("^s+a", after_empty("user"))
    yield "ctau sctau", where("^s*c", after_empty("user"))
    yield "a sa ct sct", where("^s*[ac](?!.*u)", after_empty("user"))
    yield "sua suct", repairs.system_into_last_user
    yield "uacta", where("a+c", joined)
    has_opener = syntax and syntax.opener
    yield "ubt ubtau", where("c", repairs.text_as_note if has_opener else repairs.text_before_calls)
    yield "uaau", where("aa+", joined)
    yield "uctu", where("(?<=t)u", after_empty("assistant"))
    yield "ucu", where("(?<=c)u", after_empty("assistant"))


def needed_repairs(
    render: Render, tools: Sequence[Tool], syntax: CallSyntax | None, source: str
) -> list[Repair]:
    """In the order to apply them. Each is judged with those before it in place."""
    needed: list[Repair] = []

    def repaired(turns: Turns, tools: Sequence[Tool]) -> str:
        for repair in needed:
            turns = repair(turns)
        return render(turns, tools)

    if syntax is None:  # whatever it would make of calls, we could not read them back
        needed += [repairs.calls_as_text(None), where("t+", repairs.results_as_user(syntax))]
    # If even a question fails, as for want of a variable, the probes would show nothing.
    if takes(render, "u", tools):
        for shapes, repair in _rules(syntax, source, _user_ends_reasoning(render, tools)):
            if not all(takes(repaired, shape, tools) for shape in shapes.split()):
                needed.append(repair)
    return needed
