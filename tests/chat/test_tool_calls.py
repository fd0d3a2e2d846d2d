"""Asking for tool calls, and finding them in an answer."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import TEMPLATE, edit_json
from forerun.chat.events import ToolCall
from forerun.chat.tool_parser import ToolCallParser
from forerun.runtime.model import Model
from tools import ADD, NEG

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
        (text, text, [])
        for text in (
            " a < b <tool_ \n",
            "<tool_call>not JSON</tool_call>",
            "<tool_call>3</tool_call>",
            '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
            '<tool_call>{"name": ["add"], "arguments": {}}</tool_call>',
            '<tool_call>{"name": "add", "arguments": [1]}</tool_call>',
            '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>',
            '<tool_call>{"name": "add", "argu',
        )
    ),
]


def split(pieces):
    stream = ToolCallParser({"add", "neg"})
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
