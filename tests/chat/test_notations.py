"""Calls that are not JSON, and answers in channels. The real templates say how they are written."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from forerun import ForerunError, SamplingParams
from forerun.chat.answers.events import End, ReasoningDelta, TextDelta, ToolCall
from forerun.chat.grammars.constraint import Constraint
from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Query
from forerun.speculation.draft import ROOT, Draft
from real_templates import as_transformers, encoder_of, prompt_of, source_of

ASKED = [{"role": "user", "content": "Hi"}]
PLACE = {
    "type": "object",
    "properties": {"x": {"type": "number"}, "tag": {"type": "string"}},
    "required": ["x"],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 0, "description": "How many"},
        "mode": {"type": "string", "enum": ["fast", "7"], "description": "How"},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "description": "Where"},
        "text": {"type": "string", "description": "What"},
        "wet": {"type": "boolean", "description": "Whether"},
    },
    "required": ["text"],
    "$defs": {"place": PLACE},
}
TOOL = {
    "type": "function",
    "function": {"name": "put-it", "description": "Puts", "parameters": SCHEMA},
}
# Where the call begins and ends in what each template writes.
CALLS = {
    "qwen3_6": ("<tool_call>", "<|im_end|>"),
    "gemma4": ("<|tool_call>", "<|tool_response>"),
    "gptoss": (" to=functions", "<|call|>"),
    "lfm2_2_5": ("<|tool_call_start|>", "<|im_end|>"),
}
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
THOUGHTS = {
    "qwen3_6": "{}\n</think>\n\n",
    "gemma4": "<|channel>thought\n{}\n<channel|>",
    "gptoss": ANALYSIS,
    "lfm2_2_5": "<think>{}</think>",
}

texts = st.sampled_from(
    ["42", "null", "", 'a "b", c: {d}', "two\nlines", "<i>é 森</i>", "[1]", "a </tool_call> b"]
)
arguments = st.fixed_dictionaries(
    {"text": texts},
    optional={
        "count": st.integers(0, 99),
        "mode": st.sampled_from(["fast", "7"]),
        "places": st.lists(st.fixed_dictionaries({"x": st.sampled_from([-1.5, 2])}), max_size=2),
        "wet": st.booleans(),
    },
).map(lambda given: dict(sorted(given.items())))


@functools.cache
def chat_of(family):
    encoder = encoder_of(family)
    size, end = len(encoder.tokenizer.vocabulary), encoder.tokenizer.end_token
    sizes = {"vocabulary": size, "context": 9999, "max_context": 9999}
    return ChatProcessor(encoder, **sizes, end_tokens=frozenset([end]), defaults=SamplingParams())


def query(params=None, **options):
    return Query(
        **{"prompts": [ASKED], "params": params or SamplingParams(), "splits_answer": True}
        | options
    )


def answered(family, written, asked=None, ends=True):
    """The text, and the events with neighbouring deltas joined, if the model writes that."""
    chat = chat_of(family)
    tokens = chat.tokenizer.encode(written, False) + [chat.tokenizer.end_token] * ends
    [(request, parser)] = chat.choices(chat.check(asked or query(tools=[TOOL])), None)
    request.max_length, events = len(request.sequence.tokens) + len(tokens), []
    for token in tokens:
        chunk = request.commit(token, None, Draft(request.sequence, 0, 0), ROOT)
        for event in parser.push(chunk):
            if (
                isinstance(event, TextDelta | ReasoningDelta)
                and events
                and type(events[-1]) is type(event)
            ):
                event = type(event)(events.pop().text + event.text)
            events.append(event)
        if chunk.completion:
            return chunk.completion.text, events
    raise AssertionError


def allows(family, written, tool=TOOL, **form):
    chat = chat_of(family)
    tools = [tool] if tool else []
    *_, (_, grammar) = chat.check(query(tools=tools, constraint=Constraint(**form))).grammars
    size, end = len(chat.tokenizer.vocabulary), chat.tokenizer.end_token
    matcher = LLMatcher(
        LLTokenizer(chat.tokenizer.core.to_str(), size, [end]), grammar.text, log_level=0
    )
    assert not matcher.is_error(), matcher.get_error()
    for token in chat.tokenizer.encode(written, False):
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return matcher.is_accepting()


def as_the_template_writes(family, given):
    call = {"id": "1", "type": "function", "function": {"name": "put-it", "arguments": given}}
    turns = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
    first, end = CALLS[family]
    text = as_transformers(source_of(family), turns, add_generation_prompt=False)
    return THOUGHTS[family].format("Hm") + text[text.rindex(first) : text.rindex(end)]


def call_of(given):
    return ToolCall("put-it", json.dumps(given, ensure_ascii=False))


@pytest.mark.parametrize("family", CALLS)
@settings(max_examples=25)
@given(arguments)
def test_a_call_as_the_template_writes_it_is_read_back(family, given):
    written = as_the_template_writes(family, given)
    assert answered(family, written)[1] == [ReasoningDelta("Hm"), call_of(given), End("tool_calls")]
    if family != "lfm2_2_5":  # whose grammar has JSON's quotes and constants
        # A grammar keeps a marker's own token out of a value.
        assert "</tool_call>" in given["text"] or allows(family, written, must_call=True)


@pytest.mark.parametrize("family", CALLS)
def test_a_required_call_keeps_to_its_schema(family):
    def written(given):
        text = as_the_template_writes(family, given)
        return text.replace("'", '"') if family == "lfm2_2_5" else text

    good = {"count": 3, "mode": "fast", "places": [{"x": 1}], "text": "a"}
    assert allows(family, written(good), must_call=True)
    for change in ({"count": -3}, {"count": "x"}, {"mode": "slow"}, {"places": [{}]}, {"a": 1}):
        assert not allows(family, written(change | good | change), must_call=True)
    assert not allows(family, written({"count": 3}), must_call=True)
    assert not allows(family, THOUGHTS[family].format("Hm") + "Hello", must_call=True)


@pytest.mark.parametrize("family", [*CALLS, "qwen2_5", "smollm3", "phi3", "llama3_1"])
def test_a_tool_that_is_shown_but_withheld_cannot_be_called(family):
    syntax = chat_of(family).encoder.template.syntax
    call = syntax.opener + '{"name": "put-it", "arguments": {"text": "a"}}' + syntax.closer
    if family in CALLS:
        call = as_the_template_writes(family, {"text": "a"})
    text = "<|channel|>final<|message|>" * (family == "gptoss") + "No < call."
    text = THOUGHTS.get(family, "").format("Hm") + text
    found = [allows(family, written, withheld_tools={"put-it"}) for written in (text, call)]
    assert found == [True, False]


def test_what_bare_text_cannot_be_held_to_is_refused_when_strict():
    schema = {"type": "object", "properties": {"text": {"type": "string", "pattern": "^a"}}}
    tool = {"type": "function", "function": {"name": "put-it", "parameters": schema}}
    assert allows("qwen3_6", as_the_template_writes("qwen3_6", {"text": "b"}), tool, must_call=True)
    with pytest.raises(ForerunError, match="pattern cannot be enforced"):
        allows("qwen3_6", "", tool, must_call=True, strict_tools=frozenset(["put-it"]))


@pytest.mark.parametrize("family", CALLS)
def test_half_a_call_is_dropped(family):
    written = as_the_template_writes(family, {"text": "some words"})
    for end in (written.index("words"), written.index("text") - 2):
        assert answered(family, written[:end], ends=False)[1] == [
            ReasoningDelta("Hm"),
            End("length"),
        ]


def tool_with(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": "put-it", "parameters": schema}}


@pytest.mark.parametrize("family", CALLS)
def test_names_that_are_no_identifiers(family):
    given = {"a-b": "x", "dc:title": "y", "from": "z", "ids[]": "w"}
    asked = query(
        tools=[tool_with(**{key: {"type": "string", "description": "A"} for key in given})]
    )
    assert answered(family, as_the_template_writes(family, given), asked)[1][1] == call_of(given)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "object", "required": ["x"], "anyOf": [{"required": ["y"]}]},
            {"x": 1, "y": 2},
            {"y": 2},
        ),
        ({"type": "array", "items": {"$ref": "#"}}, [{"a": []}], [[]]),
        ({"type": "array", "items": {"$ref": "#/properties/a"}}, [[]], [1]),
        ({"enum": ["\x7f", 1]}, 1, 2),
    ],
)
def test_a_parameter_keeps_all_of_its_schema(schema, good, bad):
    for value in (good, bad):
        written = as_the_template_writes("qwen3_6", {"a": value})
        assert allows("qwen3_6", written, tool_with(a=schema), must_call=True) == (value is good)


@pytest.mark.parametrize(
    ("family", "answer"), [("gemma4", "{}"), ("gptoss", "<|channel|>final<|message|>{}")]
)
def test_channels_become_a_thought_and_an_answer(family, answer):
    written = THOUGHTS[family].format("Red, or") + answer.format("Blue, or so")
    text, events = answered(family, written, query())
    assert "".join(text.split()) == "<think>Red,or</think>Blue,orso"
    assert events == [ReasoningDelta("Red, or"), TextDelta("Blue, or so"), End("stop")]
    stopped = answered(family, written, query(SamplingParams(stop=[",", "final", "thought"])))
    assert stopped[1] == [ReasoningDelta("Red, or"), TextDelta("Blue"), End("stop")]
    assert answered(family, answer.format("Blue"), query())[0] == "Blue"

    assert allows(family, THOUGHTS[family].format("Hm") + answer.format("7"), None, regex=r"\d")
    assert not allows(family, answer.format("x"), None, regex=r"\d")

    # The text goes back into the next turn's prompt without its thought.
    turns = [*ASKED, {"role": "assistant", "content": text}, *ASKED]
    plain = [*ASKED, {"role": "assistant", "content": "Blue, or so"}, *ASKED]
    assert prompt_of(encoder_of(family), turns) == prompt_of(encoder_of(family), plain)

    mention = [*ASKED, {"role": "assistant", "content": "It ends with </think> there"}, *ASKED]
    assert "It ends with </think> there" in prompt_of(encoder_of(family), mention)

    begun = [[*ASKED, {"role": "assistant", "content": "Bl"}]]
    params = SamplingParams(chat_template_kwargs={"continue_final_message": True})
    assert answered(family, "ue", query(params, prompts=begun))[1] == [TextDelta("ue"), End("stop")]


def test_harmonys_other_forms():
    call = '<|channel|>commentary to=functions.put-it <|constrain|>json<|message|>{"text": "a"}'
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    assert answered("gptoss", ANALYSIS.format("A") + ANALYSIS.format("B") + preamble + call)[1] == [
        ReasoningDelta("A\n\nB"),
        TextDelta("Wait."),
        call_of({"text": "a"}),
        End("tool_calls"),
    ]
    assert allows("gptoss", preamble + call, strict_tools=frozenset(["put-it"]))
    assert answered("gptoss", "No header", query())[0] == "No header"
    assert (
        answered("gptoss", ANALYSIS.format("A") + "<|channel|>fin", query(), False)[0] == "<think>A"
    )

    thoughtless = prompt_of(encoder_of("gptoss"), ASKED, (), {"enable_thinking": False})
    assert thoughtless.endswith("<|start|>assistant" + ANALYSIS.format(""))
    function = {"name": "put-it", "arguments": {}}
    turn = {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [{"function": function}]}
    prompt = prompt_of(
        encoder_of("gptoss"), [*ASKED, turn, {"role": "tool", "content": "3"}], [TOOL]
    )
    assert ANALYSIS.format("Hm") + " to=functions.put-it" in prompt


def test_granites_calls_follow_its_marker():
    written = '<|tool_call|>[{"name": "put-it", "arguments": {"text": "a"}}]'
    assert answered("granite", written)[1] == [call_of({"text": "a"}), End("tool_calls")]
    assert allows("granite", written, must_call=True)


def test_granite_3_1_misspells_its_marker():
    written = '<tool_call>[{"name": "put-it", "arguments": {"text": "a"}}]'
    assert answered("granite", written)[1] == [call_of({"text": "a"}), End("tool_calls")]
    assert answered("granite", "A <tool_call> tag")[1] == [
        TextDelta("A <tool_call> tag"),
        End("stop"),
    ]
    strict = {"strict_tools": frozenset(["put-it"])}
    assert allows("granite", written, **strict)
    assert allows("granite", "Some text", **strict)
    assert not allows("granite", written.replace('"a"', "[]"), **strict)


@pytest.mark.parametrize("family", CALLS)
@settings(max_examples=40)
@given(arguments, st.data())
def test_a_damaged_call_is_a_call_or_text(family, given, data):
    written = as_the_template_writes(family, given)
    at = data.draw(st.integers(0, len(written)))
    junk = data.draw(
        st.sampled_from(["", "(" * 300, "1e999", "...", "b'x'", "{[]:1}", '"', "\\", "\0"])
    )
    _, events = answered(family, written[:at] + junk + written[at + data.draw(st.integers(0, 9)) :])
    calls = [json.loads(event.arguments) for event in events if isinstance(event, ToolCall)]
    assert all(isinstance(call, dict) for call in calls)
    assert events[-1] == End("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("written", "thought"),
    [
        (THOUGHTS["gemma4"].format("Hm") + "Blue", "Hm"),
        ("<|channel>thought\n<channel|>Blue", ""),
        ("<channel|>Blue", ""),
        ("Bl" + THOUGHTS["gemma4"].format("Hm") + "ue", ""),
    ],
)
def test_gemmas_content_is_only_the_answer_when_thinking_is_off(written, thought):
    off = query(SamplingParams(chat_template_kwargs={"enable_thinking": False}))
    expected = [ReasoningDelta(thought)] * bool(thought) + [TextDelta("Blue"), End("stop")]
    assert answered("gemma4", written, off)[1] == expected


@pytest.mark.parametrize("family", [*THOUGHTS, "smollm3"])
@pytest.mark.parametrize("budget", [1, 10])
def test_a_thought_is_closed_at_its_budget(family, budget):
    chat, said = chat_of(family), []
    asked = query(
        SamplingParams(thinking_budget=budget, chat_template_kwargs={"enable_thinking": True})
    )
    [(request, _)] = chat.choices(chat.check(asked), None)
    opening, closing = THOUGHTS.get(family, THOUGHTS["lfm2_2_5"]).split("{}")
    opening, width = chat.tokenizer.encode(opening.rstrip(), False), len(chat.tokenizer.vocabulary)
    for wanted in [*opening, *chat.tokenizer.encode("x" * 30, False)]:
        # As guesses, which the sampler has not been told of.
        forbidden = request.sequence.sampler.scoring(width, said).forbidden
        said.append(wanted if forbidden is None else int(forbidden.argmin()))
    closer = closing.strip().removesuffix("<|start|>assistant")
    text = chat.tokenizer.decode(said[len(opening) :], True)
    assert text.startswith(f"{'x' * budget}{closer}x")
    assert text.count(closer) == 1
