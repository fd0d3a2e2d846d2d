"""What an agent's loop needs of the real templates."""

import functools
import logging
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import TEMPLATE
from real_templates import (
    FAMILIES,
    as_transformers,
    encoder_of,
    encoder_with,
    look,
    prompt_of,
    source_of,
)

ASKED = {"role": "user", "content": "Hi"}
TOOLS = [
    {"type": "function", "function": look()["function"] | {"name": name}}
    for name in ("price", "stock")
]


def call(number, id=None):
    function = {"name": ("price", "stock")[number % 2], "arguments": {"word": f"item{number}"}}
    return {"id": f"id{number:07}" if id is None else id, "type": "function", "function": function}


def calling(*numbers, **fields):
    return {"role": "assistant", "content": "", "tool_calls": list(map(call, numbers)), **fields}


def result(number):
    return {"role": "tool", "content": f"answer{number}", "tool_call_id": f"id{number:07}"}


@st.composite
def loops(draw):
    """Calls in any grouping, and their results in any later place. Some never come."""
    messages, waiting, made = [ASKED], [], 0
    for step in draw(st.lists(st.sampled_from("cctttus"), min_size=2, max_size=9)):
        if step == "c":
            numbers = range(made, made := made + draw(st.integers(1, 3)))
            messages.append(calling(*numbers, content=draw(st.sampled_from(["", "Wait."]))))
            waiting += numbers
        elif step == "t" and waiting:
            messages.append(result(waiting.pop(draw(st.integers(0, len(waiting) - 1)))))
        elif step != "t":
            messages.append({"role": {"u": "user", "s": "system"}[step], "content": "More"})
    return messages


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=20)
@given(messages=loops())
def test_each_result_stands_with_its_own_call(family, messages):
    prompt = prompt_of(encoder_of(family), messages, TOOLS)
    calls = [one for message in messages for one in message.get("tool_calls", ())]
    assert len(re.findall(r"item\d", prompt)) == len(calls)
    assert len(re.findall(r"answer\d", prompt)) == sum(m["role"] == "tool" for m in messages)
    # A model pairs a run of results with the calls of the turn before it, by position.
    marks = re.findall(r"(item|answer)(\d+)", prompt)
    for run in re.finditer("i+a+", "".join(kind[0] for kind, _ in marks)):
        numbers = [number for _, number in marks[run.start() : run.end()]]
        items, answers = numbers[: run[0].count("i")], numbers[run[0].count("i") :]
        first = items.index(answers[0])
        assert items[first : first + len(answers)] == answers
        if first:  # the calls before have no result, and lie in a turn of their own
            between = prompt.split(f"item{items[first - 1]}")[1].split(f"item{answers[0]}")[0]
            assert re.search(r"assistant|model|</s>|Assistant|<\|tool_response>", between)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_order_of_results_leaves_no_trace(family):
    def prompt(*order):
        return encoder_of(family).encode([ASKED, calling(0, 1, 2), *map(result, order)], TOOLS)

    assert prompt(0, 1, 2) == prompt(2, 0, 1) == prompt(1, 2, 0)


@pytest.mark.parametrize(
    ("family", "pattern"),
    [
        ("gptoss", r"<\|start\|>functions\.(\w+).*?answer(\d)"),
        ("gemma4", r"response:(\w+).*?answer(\d)"),
    ],
)
@pytest.mark.parametrize("ids", ["own", "same", "none"])
def test_each_result_has_its_own_name(family, pattern, ids):
    turn, results = calling(0, 1), [result(0), result(1)]
    if ids != "own":
        id = "call_0" * (ids == "same")
        turn["tool_calls"] = [call(0, id), call(1, id)]
        results = [one | {"tool_call_id": id} for one in results]
    if ids == "none":
        results = [results[1] | {"name": "stock"}, results[0] | {"name": "price"}]
    prompt = prompt_of(encoder_of(family), [ASKED, turn, *results], TOOLS)
    assert re.findall(pattern, prompt) == [("price", "0"), ("stock", "1")]


def test_ids_may_be_used_again_in_each_turn():
    def turns(first):
        asked = calling() | {"tool_calls": [call(first, "a"), call(first + 1, "b")]}
        return [
            asked,
            result(first + 1) | {"tool_call_id": "b"},
            result(first) | {"tool_call_id": "a"},
        ]

    prompt = prompt_of(encoder_of("qwen3"), [ASKED, *turns(0), *turns(2)], TOOLS)
    assert re.findall(r"answer(\d)", prompt) == ["0", "1", "2", "3"]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_6", "gptoss", "gemma4"])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_reminder_within_a_loop_keeps_its_reasoning(family, role):
    reminder = {"role": role, "content": "900 tokens left"}
    loop = [calling(0, reasoning_content="Thought0"), result(0), reminder]
    loop += [calling(1, reasoning_content="Thought1", content="Wait."), result(1), reminder]
    prompt = prompt_of(encoder_of(family), [ASKED, *loop], TOOLS)
    assert re.findall(r"Thought\d|900|Wait", prompt) == [
        "Thought0",
        "900",
        "Thought1",
        "Wait",
        "900",
    ]


UNUSUAL = [
    {},
    {"description": "A"},
    {"parameters": {"type": "object"}},
    *(
        {"description": "A", "parameters": {"type": "object", "properties": {"it": schema}}}
        for schema in (
            {"type": "integer", "enum": [1, 2], "default": 1},
            {"oneOf": [{"type": "integer"}, {"type": "boolean"}], "default": True},
            {"type": ["string", "null"], "default": None},
            {"anyOf": [{"type": "string"}, {"type": "null"}]},
            {"type": "array"},
            {"type": "array", "items": [{"type": "string"}]},
            {"type": "array", "items": True},
            {"type": "object", "properties": {"inner": {}}, "required": True},
            {"$ref": "#/$defs/it", "description": None},
            {"type": "string", "description": 3},
            True,
        )
    ),
]


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_coder_v2", "qwen3_coder_next", "qwen3_8"])
def test_an_unusual_tool_is_shown_in_the_models_own_format(family, caplog):
    encoder, ours = encoder_of(family), "You can call functions"
    in_words = ours in prompt_of(encoder, [ASKED], [look()])
    for fields in UNUSUAL:
        prompt = prompt_of(
            encoder, [ASKED], [{"type": "function", "function": {"name": "odd", **fields}}]
        )
        assert ("odd" in prompt, ours in prompt, caplog.text) == (True, in_words, ""), fields


def test_a_fall_back_to_another_format_is_logged(caplog):
    refusing = "{% if tools and tools[0].function.name == 'price' %}{{ 1 / 0 }}{% endif %}"
    encoder = encoder_with(refusing + "<tool_call>{{ tools | tojson }}" + TEMPLATE)
    with caplog.at_level(logging.WARNING):
        assert "You can call functions" in prompt_of(encoder, [ASKED], TOOLS)
    assert "failed (ZeroDivisionError), so the tools are described" in caplog.text


@pytest.mark.parametrize("family", ["lfm2_v3", "lfm2_2_5", "lfm2_2_5_v4", "qwen3_instruct_2507"])
def test_a_model_that_may_never_think_gets_no_empty_thought(family):
    prompt = prompt_of(encoder_of(family), [ASKED], (), {"enable_thinking": False})
    assert prompt == as_transformers(source_of(family), [ASKED])


@pytest.mark.parametrize(
    ("family", "wanted", "given"),
    [
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("gptoss", "max", {"reasoning_effort": "high"}),
        ("gptoss", "minimal", {"reasoning_effort": "low"}),
        ("glm5_2", "low", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "low", {"reasoning_effort": "high"}),
        ("nemotron_3_super", "minimal", {"low_effort": True}),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_has(family, wanted, given):
    expected = as_transformers(source_of(family), [ASKED], **given)
    assert prompt_of(encoder_of(family), [ASKED], (), {"reasoning_effort": wanted}) == expected
    assert encoder_of(family).reads_effort
    assert not encoder_of("qwen3").reads_effort


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_6", "deepseek_r1_distill", "gemma4", "lfm2_2_5"]
)
@pytest.mark.parametrize("thought", ["", "<think>Is `</think>` meant?</think>\n"])
@pytest.mark.parametrize(
    "answer", ["Write `<think>` and `</think>` around it.", "From <think> to </think> it thinks."]
)
def test_a_past_answer_that_mentions_tags_is_kept_whole(family, thought, answer):
    encoder = encoder_of(family)

    @functools.cache
    def tokens(content):
        return encoder.encode([ASKED, {"role": "assistant", "content": content}, ASKED])

    def controls(content):
        return [id for id in tokens(content) if id in encoder.tokenizer.added_ids]

    assert answer in encoder.tokenizer.decode(tokens(thought + answer), True)
    assert controls(thought + answer) == controls("Yes.")


def test_an_image_in_a_result_is_a_note_and_a_warning():
    parts = [{"type": "text", "text": "A cat"}, {"type": "image_url", "image_url": {"url": "x"}}]
    with pytest.warns(UserWarning, match="left out: image"):
        prompt = prompt_of(encoder_of("qwen3"), [ASKED, calling(0), result(0) | {"content": parts}])
    assert "A cat\n[image left out" in prompt
