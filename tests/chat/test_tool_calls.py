"""Asking for tool calls, and finding them in an answer."""

import json
import shutil
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from answers import chunk, events_of, known
from checkpoints import TEMPLATE, edit_json
from forerun.chat.answers.answer_format import AnswerFormat
from forerun.chat.answers.answer_parser import AnswerParser
from forerun.chat.answers.events import End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.tools.call_syntax import BARE, LISTED, NAMED, TAGGED
from forerun.chat.tools.tool_parser import ToolCallParser
from forerun.runtime.model import Model
from tools import ADD, NEG, TOOLS

BOTH = [ToolCall("add", '{"a": 1, "b": 2}'), ToolCall("neg", '{"x": 3}')]
TOOL = {"type": "function", "function": {"name": "add", "description": "<|im_end|>"}}
CASES = [
    (f"<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{NEG}</tool_call>\n", "", BOTH),
    (f"<tool_call>[{ADD}, {NEG}]</tool_call>", "", BOTH),
    (f"I will add.\n<tool_call>{ADD}</tool_call> Done.", "I will add. Done.", BOTH[:1]),
    (f"<tool_call>{NEG}", "", BOTH[1:]),
    (
        '<tool_call>{"name": "neg", "arguments": {"x": "\\"</tool_call>"}}</tool_call>',
        "",
        [ToolCall("neg", '{"x": "\\"</tool_call>"}')],
    ),
    ('<tool_call>{"name": "neg"}</tool_call>', "", [ToolCall("neg", "{}")]),
    *(
        (f'<tool_call>{{"name": "neg", "arguments": {given}}}</tool_call>', "", [call])
        for given, call in [
            *((none, ToolCall("neg", "{}")) for none in ("null", '""', '"null"', '"{}"')),
            ('"{\\"x\\": 3}"', BOTH[1]),
            ('{"x": "a\n\tb"}', ToolCall("neg", '{"x": "a\\n\\tb"}')),
            ('{"x": "\\udc00\\ud83e\\udd89"}', ToolCall("neg", '{"x": "\ufffd🦉"}')),
        ]
    ),
    *(
        (text, text, [])
        for text in (
            " a < b <tool_ \n",
            "<tool_call>not JSON</tool_call>",
            "<tool_call>3</tool_call>",
            '<tool_call>{"name": "no such name", "arguments": {}}</tool_call>',
            '<tool_call>{"name": ["add"], "arguments": {}}</tool_call>',
            '<tool_call>{"name": "add", "arguments": [1]}</tool_call>',
            '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>',
            '<tool_call>{"name": "add", "argu',
        )
    ),
]


def split(pieces):
    stream = ToolCallParser(known(TOOLS))
    parts = [part for piece in pieces for part in stream.push(piece)] + stream.finish()
    text = "".join(part for part in parts if isinstance(part, str))
    return text, [part for part in parts if isinstance(part, ToolCall)]


@pytest.mark.parametrize(("answer", "text", "calls"), CASES)
def test_calls_are_found_in_one_block_or_a_character_at_a_time(answer, text, calls):
    assert split([answer]) == split(answer) == (text, calls)


@given(
    st.lists(st.sampled_from(["<tool_call>", "</tool_call>", ADD, "<", '"', " ", "a", "[", "]"]))
)
def test_how_an_answer_is_cut_makes_no_difference(pieces):
    whole = "".join(pieces)
    assert split(pieces) == split([whole]) == split(whole)


BARE_ADD = ADD.replace("arguments", "parameters")
NAMED_ADD = '[TOOL_CALLS]add[CALL_ID]abc123XYZ[ARGS]{"a": 1, "b": 2}'


@pytest.mark.parametrize(
    ("syntax", "text", "answer"),
    [
        (TAGGED, "Well.", f"<tool_call>\n{ADD}|\n</tool_call>\n<tool_call>{NEG}|</tool_call>"),
        (TAGGED, "", f"<tool_call>[{ADD}|, {NEG}|]</tool_call>"),
        (LISTED, "Well.", f"[TOOL_CALLS] [{ADD}|, {NEG}|]"),
        (NAMED, "Well.", NAMED_ADD + '|[TOOL_CALLS]neg[ARGS]{"x": 3}|'),
        (BARE, "", f"{BARE_ADD}|; {NEG}|"),
    ],
)
@pytest.mark.parametrize("thinking", ["no", "does"])
def test_an_answer_cut_anywhere_has_its_whole_calls_and_no_markup(syntax, text, answer, thinking):
    """A bar marks where each call is whole."""
    for end in range(1, len(answer) + 1):
        written = text + answer[:end].replace("|", "")
        calls = BOTH[: answer[: end + 1].count("|")]
        shown = (TextDelta if thinking == "no" else ReasoningDelta)(text)
        for pieces in (written, [written]):
            found = events_of(pieces, syntax, thinking, "length")
            assert found == [*[shown] * bool(text), *calls, End("length")]


@pytest.mark.parametrize(
    ("syntax", "answer"),
    [(BARE, '{"name": "Ann", "a'), (BARE, '{"ok": tr'), (TAGGED, "Write <tool_call> and then")],
)
def test_cut_text_that_is_no_call_is_kept(syntax, answer):
    assert events_of(answer, syntax, "no", "length") == [TextDelta(answer), End("length")]


def test_a_call_in_a_thought_counts_only_if_the_thought_is_never_closed():
    thought = f"Hm.\n<tool_call>\n{ADD}\n</tool_call>"
    for cut in (list, lambda whole: [whole]):
        found = events_of(cut(f"<think>{thought}\n"), TAGGED, "may")
        assert found == [ReasoningDelta("Hm."), BOTH[0], End("tool_calls")]
        found = events_of(cut(f"<think>{thought} No.</think>Three."), TAGGED, "may")
        assert found == [ReasoningDelta(f"{thought} No."), TextDelta("Three."), End("stop")]


def test_later_mistrals_call_may_have_no_arguments():
    for arguments in ("", "null", '""'):
        found = events_of(f"[TOOL_CALLS]neg[ARGS]{arguments}", NAMED)
        assert found == [ToolCall("neg", "{}"), End("tool_calls")]


@pytest.mark.parametrize("thinking", ["no", "may", "does"])
@pytest.mark.parametrize(
    ("opening", "piece"),
    [("", " "), ("a", "\n"), ('<tool_call>{"a": "', "</tool_call>"), ("<tool_call>", '"a" ')],
)
def test_what_is_held_back_is_not_copied_for_each_token(opening, piece, thinking):
    """Copying or searching it anew would make a long answer's cost quadratic."""
    parser = AnswerParser(AnswerFormat(TAGGED, True, thinking), known(TOOLS))
    parser.push(chunk(opening + piece * 20_000))
    tracemalloc.start()
    parser.push(chunk(piece))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(ADD)}]},
    {"role": "tool", "content": "3"},
    {"role": "tool", "content": "4"},
]


def test_a_template_without_tools_gets_them_in_words(tiny):
    model = Model.open(tiny)
    ids = model.encoder.encode(CONVERSATION, [TOOL])
    text = model.tokenizer.decode(ids, keep_special=True)
    assert text.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.dumps([TOOL]) in text
    assert f"assistant\n<tool_call>[{ADD}]</tool_call><|im_end|>" in text
    assert "user\n<tool_response>3</tool_response>\n<tool_response>4</tool_response><|" in text
    assert ids.count(257) == 4


def test_a_template_with_tools_renders_them_as_transformers_does(tiny, tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = shutil.copytree(tiny, tmp_path / "model")
    calls = "{% for m in messages if m.tool_calls %}{{ m.tool_calls | tojson }}{% endfor %}"
    templates = {
        "default": TEMPLATE,
        "tool_use": "<tool_call>{{ tools | tojson }}" + calls + TEMPLATE,
    }
    named = [{"name": name, "template": text} for name, text in templates.items()]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        CONVERSATION, tools=[TOOL], tokenize=False, add_generation_prompt=True
    )
    model = Model.open(folder)
    assert model.tokenizer.decode(model.encoder.encode(CONVERSATION, [TOOL]), True) == expected
