"""Random answers through the parsers of reasoning and tool calls."""

import itertools
import json
import random
import re

import pytest

from answers import events_of
from forerun.chat.answers.events import End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.tools.call_syntax import BARE, LISTED, NAMED, TAGGED, written_calls
from fuzzing import SCALE
from tools import ADD, NEG

SYNTAXES = {"tagged": TAGGED, "bare": BARE, "listed": LISTED, "named": NAMED}
SCRAPS = [
    *(ADD, NEG, "add", "neg", '{"name": ', '"add"', ', "arguments": ', "null", "NaN", "1e999"),
    *("<think>", "</think>", "<tool_", "</", "\\ud800", '"\\udc00"', "é🦉", "word", "\u2028"),
    *'{}[]"\\,;: \n<\0',
]
VALUES = ["</tool_call>", "[TOOL_CALLS]", '"', "\\", "\n", "🦉", 1.5, None, [{"a": []}]]


def some_calls(rng):
    return [
        {"name": rng.choice(["add", "neg"]), "arguments": {"x": rng.choice(VALUES)}}
        for _ in range(rng.randint(1, 3))
    ]


def damaged_answer(rng, syntax):
    def part():
        if rng.random() < 0.3:
            return written_calls(some_calls(rng), syntax)
        return rng.choice(SCRAPS + syntax.markers * 3)

    text = "".join(part() for _ in range(rng.randint(1, 8)))
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", *SCRAPS]) + text[at + rng.choice([0, 1, 5, 999]) :]
    return text


def cut_up(rng, text):
    places = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(1, 12)))
    return [text[a:b] for a, b in itertools.pairwise([0, *places, len(text)])]


def said(events, kinds=TextDelta | ReasoningDelta):
    return "".join(event.text for event in events if isinstance(event, kinds))


def bare(text):
    return "".join(text.split())


@pytest.mark.parametrize("name", SYNTAXES)
def test_any_answer_gives_sound_events_however_it_is_cut(name):
    syntax = SYNTAXES[name]
    for seed in range(250 * SCALE):
        rng = random.Random(seed)
        text = damaged_answer(rng, syntax)
        setting = syntax, rng.choice(["no", "may", "does"]), rng.choice(["stop", "length"])
        events = events_of([text], *setting)
        assert events == events_of(cut_up(rng, text), *setting), seed
        assert events == events_of([*text, ""], *setting), seed

        calls = [event for event in events if isinstance(event, ToolCall)]
        for call in calls:
            arguments = json.loads(call.arguments.encode(), parse_constant=pytest.fail)
            assert call.name in text, seed
            assert isinstance(arguments, dict), seed
        assert events[-1] == End("tool_calls" if calls and setting[2] == "stop" else setting[2])

        # Without tools only the thought's markers go. With them only calls, whole or cut, go too.
        plain = events_of([text], *setting, tools=[])
        rest, thinks = text, setting[1] == "does"
        if setting[1] == "may" and text.lstrip().startswith("<think>"):
            rest, thinks = text.replace("<think>", "", 1), True
        assert bare(said(plain)) == bare(rest.replace("</think>", "", int(thinks))), seed
        if not calls and not re.search(r"\[\s*\]", text):
            if setting[2] == "stop":
                assert bare(said(events)) == bare(said(plain)), seed
            else:
                assert bare(said(plain)).startswith(bare(said(events))), seed


@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_and_the_words_around_them_all_arrive(name):
    syntax = SYNTAXES[name]
    for seed in range(150 * SCALE):
        rng = random.Random(seed)

        def words(rng=rng):
            return " ".join(
                rng.choices(["a", "<b", "[1]", '"', "\\", "}", "é"], k=rng.randint(1, 4))
            )

        thought, calls = words(), some_calls(rng)
        before, after = words() * bool(syntax.opener), words() * bool(syntax.closer)
        text = f"<think>{thought}</think>\n{before}{written_calls(calls, syntax)}{after}"
        events = events_of(cut_up(rng, text), syntax, "may")
        assert (said(events, ReasoningDelta), said(events, TextDelta)) == (thought, before + after)
        found = [event for event in events if isinstance(event, ToolCall)]
        assert [{"name": c.name, "arguments": json.loads(c.arguments)} for c in found] == calls
