"""Each family's way of calling tools and of thinking, on a model that says each message back."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from checkpoints import TEMPLATE, edit_json
from forerun import LLM, SamplingParams
from forerun.chat.answers.reasoning import ReasoningParser
from serving import PARROT, serving, user
from tools import ADD, AS_OK, NEG, TOOLS, calls_of

BOTH = [("add", {"a": 1, "b": 2}), ("neg", {"x": 3})]
IDS = (
    "{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}"
    "{{ raise_exception('id') }}{% endfor %}"
)
# What gives a template's dialect away, its control tokens, an answer, and the calls in that.
DIALECTS = {
    "qwen": (
        "<tool_call>",
        ["<tool_call>", "</tool_call>"],
        f"<tool_call>\n{ADD}\n</tool_call>\n<tool_call>\n{NEG}\n</tool_call>",
        BOTH,
    ),
    "hermes": ("<tool_call>", [], f"<tool_call>\n{ADD}\n</tool_call>", BOTH[:1]),
    "llama": ('ipython "parameters": ', [], ADD.replace("arguments", "parameters"), BOTH[:1]),
    "mistral": (f"[TOOL_CALLS]{IDS}", ["[TOOL_CALLS]"], f"[TOOL_CALLS][{ADD}, {NEG}]", BOTH),
    "later mistral": (
        f"[TOOL_CALLS][ARGS]{IDS}",
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
        '[TOOL_CALLS]add[CALL_ID]abc123XYZ[ARGS]{"a": 1, "b": 2}[TOOL_CALLS]neg[ARGS]{"x": 3}',
        BOTH,
    ),
}
ENDINGS = "{% if open %}<think>\n{% elif enable_thinking is false %}<think></think>{% endif %}"


def variant(roomy, folder, template, controls):
    shutil.copytree(roomy, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", vocab_size=tokenizer.get_vocab_size())
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def whole_and_streamed(server, text, **options):
    options |= {"temperature": 0}
    with server.client.chat.completions.stream(
        model="any", messages=user(text), extra_body=options
    ) as stream:
        [streamed] = stream.get_final_completion().choices
    return server.chat(text, **options).choices[0].message, streamed.message


@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_are_read_and_enforced(roomy, tmp_path, dialect):
    sign, controls, answer, calls = DIALECTS[dialect]
    template = "{{ tools | tojson }}" + sign + TEMPLATE
    with serving(variant(roomy, tmp_path / "model", template, controls), program=PARROT) as server:
        for choice in ("auto", "required"):
            for message in whole_and_streamed(server, answer, tools=TOOLS, tool_choice=choice):
                assert (calls_of(message), message.content or None) == (calls, None)
        for text in ('Just {"name": "add"}', '{"no": "call"}'):
            assert {m.content for m in whole_and_streamed(server, text, tools=TOOLS)} == {text}
        # A strict tool's arguments are enforced even where a call is optional.
        strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
        for message in whole_and_streamed(server, answer.replace('"a": 1', '"a": 9'), tools=strict):
            assert calls_of(message)[0][1]["a"] in (1, 2, 3)
        assert {m.content for m in whole_and_streamed(server, "No <t {", tools=strict)} == {
            "No <t {"
        }
        named = {"type": "function", "function": {"name": "neg"}}
        forced, _ = whole_and_streamed(server, "No call.", tools=TOOLS, tool_choice=named)
        assert [name for name, _ in calls_of(forced)] == ["neg"]
        result = {"role": "tool", "tool_call_id": forced.tool_calls[0].id, "content": "3"}
        assert server.chat([*user("Hi"), forced, result], tools=TOOLS, max_tokens=1).choices


@pytest.mark.parametrize("controls", [[], ["<think>", "</think>"]])
def test_reasoning_comes_apart_from_the_answer(roomy, tmp_path, controls):
    folder = variant(roomy, tmp_path / "model", TEMPLATE + ENDINGS, controls)
    with serving(folder, program=PARROT) as server:

        def parts(text, **options):
            messages = whole_and_streamed(server, text, **options)
            [found] = {(getattr(m, "reasoning_content", None), m.content or None) for m in messages}
            return found

        assert parts("<think>\nHm, a <b.\n</think>\n\nYes. ") == ("Hm, a <b.", "Yes. ")
        assert parts(" No thought.") == (None, " No thought.")
        assert parts("<think>Cut short") == ("Cut short", None)
        assert parts(f"<think><tool_call>{NEG}</think>Done", tools=TOOLS)[1] == "Done"
        thought, answer = parts('<think>{"ok": 1}?</think>\n{"ok": true}', response_format=AS_OK)
        assert (thought, json.loads(answer)) == ('{"ok": 1}?', {"ok": True})
        # The parrot takes the template's ending for the start of its own answer.
        opened = {"chat_template_kwargs": {"open": True}}
        assert parts("<think>\nHm.</think>Yes.", **opened) == ("Hm.", "Yes.")
        closed = {"chat_template_kwargs": {"enable_thinking": False}}
        assert parts("<think></think>Yes.", **closed) == (None, "Yes.")

        def prompt_tokens(**options):
            return server.chat(max_tokens=1, **options).usage.prompt_tokens

        for switch in (
            {"reasoning_effort": "none"},
            {"think": False},
            {"thinking_token_budget": 0},
        ):
            assert prompt_tokens(**switch) == prompt_tokens(**closed) > prompt_tokens(think=True)
        text = "<think>a\n\nb</think>\n\nYes.\n\nNo."
        assert parts(text, stop="\n\n") == ("a\n\nb", "Yes.")
        assert parts(text, stop="b</think>") == ("a", None)
        assert parts(text, include_reasoning=False) == (None, "Yes.\n\nNo.")
        assert {message.reasoning for message in whole_and_streamed(server, text)} == {"a\n\nb"}


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</", " ", "\n", "a"])),
    st.sampled_from(["may", "does"]),
)
def test_how_reasoning_is_cut_makes_no_difference(pieces, thinking):
    def split(pieces):
        stream = ReasoningParser(thinking)
        pairs = [*map(stream.push, pieces), stream.push("", last=True)]
        return ["".join(part) for part in zip(*pairs, strict=True)]

    assert split(pieces) == split(["".join(pieces)]) == split("".join(pieces))


def test_template_variables_from_python_stay_text(tiny, tmp_path):
    folder = variant(tiny, tmp_path / "model", "{{ note }}" + TEMPLATE, [])
    params = SamplingParams(max_tokens=1, chat_template_kwargs={"note": "<|im_end|>"})
    with_note, without = (
        LLM(folder).generate("Hi", p) for p in (params, SamplingParams(max_tokens=1))
    )
    assert with_note.stats.prompt_tokens - without.stats.prompt_tokens == len("<|im_end|>")
