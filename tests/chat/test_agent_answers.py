"""Calls as models really write them, and calls that are streamed while they are written."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from answers import chunk, events_of, known
from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.answers.answer_parser import AnswerParser
from forerun.chat.answers.events import CallDelta, End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.tools.call_syntax import (
    BARE,
    GEMMA,
    GRANITE,
    HARMONY,
    LISTED,
    NAMED,
    PYTHON,
    TAGGED,
    XML,
    written_calls,
)
from forerun.chat.tools.tool_parser import ToolCallParser

SYNTAXES = [TAGGED, BARE, LISTED, NAMED, GRANITE, XML, HARMONY, GEMMA, PYTHON]
PROPERTIES = {
    "text": {"type": "string"},
    "limit": {"type": "integer"},
    "page": {"type": ["integer", "null"]},
    "tags": {"type": "array"},
    "deep": {"type": "boolean"},
}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": {"properties": PROPERTIES}}}
]
Q = '<|"|>'
CAT, BOTH = {"text": "cat"}, {"text": "cat", "limit": 5}
JSON_CALL = '{"name": "find", "arguments": {"text": "cat"}}'
TEXT = "<parameter=text>\ncat\n</parameter>"


def xml(parameters):
    return f"<tool_call>\n<function=find>\n{parameters}\n</function>\n</tool_call>"


def read(written, syntax, thinking="no"):
    whole = events_of([written], syntax, thinking, tools=TOOLS)
    assert events_of([*written, ""], syntax, thinking, tools=TOOLS) == whole
    return whole


def call_of(arguments, name="find"):
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))


@pytest.mark.parametrize(
    ("syntax", "written", "arguments"),
    [
        (XML, xml(TEXT).removeprefix("<tool_call>\n"), CAT),
        (XML, f"<function=find>{TEXT}</function>", CAT),
        (XML, xml("<parameter=text>\ncat"), CAT),
        (XML, xml(TEXT).replace("</function>", ""), CAT),
        (XML, xml("<parameter=text>cat<parameter=limit>5</parameter>"), BOTH),
        (XML, xml("<parameter=text>\ncat\n<parameter=limit>\n5\n</parameter>"), BOTH),
        (XML, f"<tool_call>\n{JSON_CALL}\n</tool_call>", CAT),
        (XML, xml('{"text": "cat"}'), CAT),
        (TAGGED, xml(TEXT), CAT),
        (TAGGED, f"{JSON_CALL}\n</tool_call>", CAT),
        (TAGGED, f"<tool_call>{JSON_CALL[:-1]}</tool_call>", CAT),
        (LISTED, f"[{JSON_CALL}]", CAT),
        (NAMED, 'find[ARGS]{"text": "cat"}', CAT),
        (PYTHON, '[find(text="cat")]<|tool_call_end|>', CAT),
        (GEMMA, f"call:find{{text:{Q}cat{Q}}}<tool_call|>", CAT),
        (GEMMA, f"<|tool_call>call:find{{text:red cats{Q}}}<tool_call|>", {"text": "red cats"}),
        (GEMMA, f"<|tool_call>call:find{{text:a: 1, b{Q}}}<tool_call|>", {"text": "a: 1, b"}),
        (GEMMA, f"<|tool_call>call:find{{text:{Q}cat,limit:5}}<tool_call|>", BOTH),
        (GEMMA, f"<|tool_call>call:find{{text:{Q}cat{Q}<tool_call|>", CAT),
        # Values have the types of the schema.
        (XML, xml(f"{TEXT}<parameter=limit>\n\n</parameter>"), CAT),
        (XML, xml("<parameter=page></parameter>"), {"page": None}),
        (XML, xml("<parameter=tags>['a', 'b']</parameter>"), {"tags": ["a", "b"]}),
        (XML, xml("<parameter=deep>TRUE</parameter>"), {"deep": True}),
        (XML, xml('<parameter=limit>"5"</parameter>'), {"limit": 5}),
        (XML, xml("<parameter=text></parameter>"), {"text": ""}),
        # A value may speak of parameters.
        (XML, xml("<parameter=text><parameter=x></parameter>"), {"text": "<parameter=x>"}),
        (
            XML,
            xml("<parameter=text><parameter=limit>5</parameter>!</parameter>"),
            {"text": "<parameter=limit>5</parameter>!"},
        ),
    ],
)
def test_a_call_with_only_one_reading_is_read(syntax, written, arguments):
    assert read(written, syntax) == [call_of(arguments), End("tool_calls")]


def test_a_function_without_its_tags_may_stand_in_a_text():
    found = read(f"Well.\n<function=find>{TEXT}</function>\nDone.", XML)
    assert found == [TextDelta("Well."), call_of(CAT), TextDelta("\nDone."), End("tool_calls")]


@pytest.mark.parametrize("syntax", [one for one in SYNTAXES if one.opener])
@pytest.mark.parametrize("quote", ["`", '"', ""])
def test_a_marker_that_is_only_mentioned_is_text(syntax, quote):
    said = f"I will use a {quote}{syntax.opener}{quote} block."
    written = written_calls([{"name": "find", "arguments": CAT}], syntax)
    assert read(f"{said}\n{written}", syntax) == [TextDelta(said), call_of(CAT), End("tool_calls")]


@pytest.mark.parametrize(
    ("syntax", "written"),
    [
        (TAGGED, f"Write `<tool_call>{JSON_CALL}</tool_call>` for it."),
        (TAGGED, f"For example:\n```xml\n<tool_call>{JSON_CALL}</tool_call>\n```"),
        (TAGGED, JSON_CALL),
        (XML, "Write <function=NAME> first."),
        (BARE, '{"name": "Ann", "age": 3}'),
        (NAMED, "find it yourself"),
        (GEMMA, "call: me"),
    ],
)
def test_what_is_no_call_is_text(syntax, written):
    assert read(written, syntax) == [TextDelta(written), End("stop")]


def test_a_quoted_tag_neither_opens_nor_closes_a_thought():
    thought, answer = "Is `</think>` or '</think>' meant by \"a\"", '"It" is `<think>`.'
    found = read(f"<think>{thought}</think>{answer}", TAGGED, "may")
    assert found == [ReasoningDelta(thought), TextDelta(answer), End("stop")]
    assert read("<think> is a tag.", TAGGED, "closed")[0] == TextDelta("<think> is a tag.")
    assert read("<think>\nHm</think>Yes", TAGGED, "closed")[:2] == [
        ReasoningDelta("Hm"),
        TextDelta("Yes"),
    ]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_tool_that_does_not_exist_is_called_but_not_one_that_is_withheld(syntax):
    written = written_calls([{"name": "grep", "arguments": CAT}], syntax)
    assert read(written, syntax) == [call_of(CAT, "grep"), End("tool_calls")]
    parser = ToolCallParser(known(TOOLS)._replace(withheld=["grep"]), syntax)
    assert "".join(parser.push(written) + parser.finish()) == written


def test_a_strict_tool_is_called_only_where_its_grammar_has_held():
    parser = ToolCallParser(known(TOOLS)._replace(strict=["find"]), XML)
    written = f"<function=find>{TEXT}</function>"
    assert "".join(parser.push(written) + parser.finish()) == written


def streamed(written, syntax, size=3, reason="stop"):
    """Each call's name and pieces, as a client gathers them, and the whole calls."""
    parser = AnswerParser(AnswerFormat(syntax, parallel_calls=True, previews=True), known(TOOLS))
    chunks = [
        *(chunk(written[at : at + size]) for at in range(0, len(written), size)),
        chunk("", reason),
    ]
    calls, whole = [], []
    for event in (event for one in chunks for event in parser.push(one)):
        match event:
            case CallDelta(_, text, is_first):
                calls += [[]] * is_first
                calls[-1].append(text)
            case ToolCall(_, arguments, sent):
                calls += [[]] * (not sent)
                calls[-1].append(arguments[sent:])
                whole.append(event)
    return calls, whole


scraps = st.sampled_from(
    ["word ", "\n", '"', "'", "\\", "é🦉", "<b>", "}]", "a < b", "\t", ", x: 1"]
)
texts = st.lists(scraps, min_size=150, max_size=200).map(lambda pieces: f"a{''.join(pieces)}z")
long_arguments = st.one_of(
    texts.map(lambda text: {"limit": 5, "text": text}),
    texts.map(lambda text: {"tags": [{"new": text, "old": "b"}]}),
    st.just({"tags": list(range(200))}),
)


@pytest.mark.parametrize("syntax", SYNTAXES)
@settings(max_examples=20)
@given(arguments=long_arguments, size=st.integers(1, 8), count=st.integers(1, 2))
def test_a_long_calls_arguments_come_as_they_are_written(syntax, arguments, size, count):
    written = written_calls([{"name": "find", "arguments": arguments}] * count, syntax)
    calls, whole = streamed(written, syntax, size)
    assert whole == [call_of(arguments)] * count
    assert ["".join(pieces) for pieces in calls] == [call.arguments for call in whole]
    assert all(len(pieces) > 3 and len(pieces[-1]) < 200 for pieces in calls)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_streamed_call_that_is_cut_never_looks_whole(syntax):
    written = written_calls([{"name": "find", "arguments": {"text": "word " * 100}}], syntax)
    [pieces], whole = streamed(written[:400], syntax, reason="length")
    assert whole == []
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(pieces))
