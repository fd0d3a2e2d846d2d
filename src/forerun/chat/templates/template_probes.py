"""Learns which repairs a template needs, by rendering small probe conversations.

A conversation's *shape* has a letter for each message: s, u, a and t for the system, the user, the
assistant and a tool; x for an unusual role; c for a call, m for two calls, b for a call beside
text, and o for a call whose arguments are not an object. r is a tool's result that must also render
differently from a user's message.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from forerun.chat.templates import repairs
from forerun.chat.templates.repairs import Repair, Turn, Turns, as_user, insert_empty, joined, where
from forerun.chat.tools.call_syntax import CallSyntax, Tool

# Renders a conversation and tools. Returns "" if the template refuses them or fails.
Render: TypeAlias = Callable[[Turns, Sequence[Tool]], str]

_ROLES = {letter: role for role, letter in repairs.KINDS.items()} | {"x": "narrator", "r": "tool"}
# Strings that no template has, so they can be found in the prompt.
_DESCRIPTION = "Zq9described"
_REASONING = "Zq9thought"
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


def probe_conversation(shape: str) -> tuple[Turns, list[str], list[str]]:
    """Builds a conversation of this shape. Also returns its texts and its calls' arguments."""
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


def renders_faithfully(render: Render, shape: str, tools: Sequence[Tool]) -> bool:
    """Whether a shape's prompt has the tools, the calls, and each text once, in order and apart."""
    turns, texts, words = probe_conversation(shape)
    prompt = render(turns, tools)
    if any(prompt.count(text) != 1 for text in texts):
        return False
    if not all(word in prompt for word in words + [_DESCRIPTION] * len(tools)):
        return False
    # Llama 3.1 renders any first message as the user's, and SmolLM3 any tool result ("r").
    if found := re.search("^s*a|r", shape):
        at = found.end() - 1
        if prompt == render([*turns[:at], *as_user([turns[at]]), *turns[at + 1 :]], tools):
            return False
    # Where a single system prompt goes is the template's choice: Nemo's is in the last turn.
    ordered = texts[1:] if shape.count("s") == 1 and shape.startswith("su") else texts
    return all(prompt.find(a) + len(a) < prompt.find(b) for a, b in itertools.pairwise(ordered))


def _user_ends_reasoning(render: Render, tools: Sequence[Tool]) -> bool:
    """Whether the template drops the reasoning before a call once a user's message follows."""
    turns = probe_conversation("uctu")[0]
    turns[1] |= {"reasoning_content": _REASONING}
    return _REASONING in render(turns[:-1], tools) and _REASONING not in render(turns, tools)


def _rules(
    syntax: CallSyntax | None, source: str, user_ends_reasoning: bool
) -> Iterator[tuple[str, Repair]]:
    """Yields shapes, and the repair for a template that fails any. A repair may need later ones."""

    def unknown_as_user(turns: Turns) -> Turns:
        [turn] = turns
        return turns if any(q + turn["role"] + q in source for q in "'\"") else as_user(turns)

    if repairs.EMPTY_REASONING.replace("\n", r"\n") in source:
        yield "uct", where("c", repairs.with_empty_reasoning)
    yield "uct uctauct", repairs.calls_as_text(syntax)
    yield "ucr", where("t+", repairs.results_as_user(syntax))
    yield "uot", where("c", repairs.arguments_as_object)
    yield "umtt", where("ct*", repairs.one_call_each)
    if user_ends_reasoning:  # so nothing within a loop of calls may become a user's message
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
    yield "au", where("^a", insert_empty("user"))
    yield "sau", where("^s+a", insert_empty("user"))
    yield "ctau sctau", where("^s*c", insert_empty("user"))
    yield "a sa ct sct", where("^s*[ac](?!.*u)", insert_empty("user"))
    yield "sua suct", repairs.system_into_last_user
    yield "uacta", where("a+c", joined)
    has_opener = syntax and syntax.opener
    yield "ubt ubtau", where("c", repairs.text_as_note if has_opener else repairs.text_before_calls)
    yield "uaau", where("aa+", joined)
    yield "uctu", where("(?<=t)u", insert_empty("assistant"))
    yield "ucu", where("(?<=c)u", insert_empty("assistant"))


def needed_repairs(
    render: Render, tools: Sequence[Tool], syntax: CallSyntax | None, source: str
) -> list[Repair]:
    """Returns the repairs that a template needs, in order. Each is probed after those before it."""
    needed: list[Repair] = []

    def repaired(turns: Turns, tools: Sequence[Tool]) -> str:
        for repair in needed:
            turns = repair(turns)
        return render(turns, tools)

    if syntax is None:  # we could not parse calls in whatever form the template writes
        needed += [repairs.calls_as_text(None), where("t+", repairs.results_as_user(syntax))]
    # If even a lone user's message fails, say for a missing variable, probes would show nothing.
    if renders_faithfully(render, "u", tools):
        for shapes, repair in _rules(syntax, source, _user_ends_reasoning(render, tools)):
            if not all(renders_faithfully(repaired, shape, tools) for shape in shapes.split()):
                needed.append(repair)
    return needed
