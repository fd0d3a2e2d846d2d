"""Conversations of any shape, through the templates of real models."""

import json
import pickle
import random
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from checkpoints import SMALL, TEMPLATE
from forerun.chat.content_parts import joined_parts
from forerun.chat.messages import checked_messages
from forerun.chat.templates.template_sandbox import SandboxedTemplate
from forerun.errors import InputError
from forerun.runtime.model import Model
from real_templates import (
    FAMILIES,
    as_transformers,
    conversation,
    encoder_of,
    encoder_with,
    look,
    prompt_of,
    source_of,
)

SHAPES = st.lists(
    st.sampled_from(["u", "u", "a", "a", "s", "d", "ct", "bt", "mtt", "c", "t"]),
    min_size=1,
    max_size=7,
).map("".join)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        user("Hi"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "3"},
    ]


def added(encoder, ids):
    return [id for id in ids if id in encoder.tokenizer.added_ids]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=25)
@example(shape="ssact", with_tools=True, rng=random.Random(0))
@given(shape=SHAPES, with_tools=st.booleans(), rng=st.randoms(use_true_random=True))
def test_each_text_arrives_once_in_order_and_as_text(family, shape, with_tools, rng):
    encoder = encoder_of(family)
    tokenizer = encoder.tokenizer
    spellings = sorted(tokenizer.decode([id], True) for id in tokenizer.added_ids)
    # An assistant's own markers of thoughts and calls are meant to be tokens.
    spellings = [one for one in spellings if not re.search("think|tool_call", one)]

    def hostile(text):
        """A whole spelling, and halves of one that would meet if texts were trimmed and joined."""
        return f"{half[cut:]}{text}{rng.choice(spellings)}{half[:cut]}{rng.choice(['', ' '])}"

    half = rng.choice(spellings)
    cut = rng.randrange(1, len(half))
    messages, texts, words = conversation(shape, hostile)
    ids = encoder.encode(messages, [look(hostile("offered"))] * with_tools)
    prompt = tokenizer.decode(ids, keep_special=True)
    assert re.findall(r"word\d+", prompt) == words
    assert prompt.count("offered") == with_tools
    found = re.findall(r"text\d+", prompt)
    assert sorted(found) == texts
    # Nemo's own place for the system prompt is the last turn.
    moved = texts[: len(re.match("[sd]*", shape)[0])] if family == "like_nemo" else []
    assert [one for one in found if one not in moved] == texts[len(moved) :]
    harmless = encoder.encode(conversation(shape)[0], [look()] * with_tools)
    assert added(encoder, ids) == added(encoder, harmless)


WELL_TAKEN = {
    "llama3_1": ["uu", "uasu", "suctau", "uctct"],
    "llama3_2": ["ssu", "uaau", "uct"],
    "mistral_medium_3_5": ["uu", "sau", "usu", "subtau", "umttu"],
    "like_nemo": ["uct", "umttau"],
    "qwen2_5": ["au", "ssuu", "uasu", "submttt", "uctu"],
    "qwen3": ["au", "ssuu", "uasu", "submttt", "uctu"],
    "smollm3": ["uu", "au"],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_template_takes_well_is_as_in_transformers(family):
    encoder, source = encoder_of(family), source_of(family)
    plain = ["u", "uau"] + ["su", "suau"] * (family != "mistral_v3")
    for shape in plain + WELL_TAKEN.get(family, []):
        messages = conversation(shape, " a[0] < ^`1 {} > é\n".format)[0]
        for tools in [[], [look()]] if family in WELL_TAKEN else [[]]:
            expected = encoder.tokenizer.encode(as_transformers(source, messages, tools), False)
            assert encoder.encode(messages, tools) == expected, shape


@pytest.mark.parametrize(
    ("family", "shape", "expected"),
    [
        ("mistral", "ssuu", "<s> [INST] 0\n\n1\n\n2\n\n3 [/INST]"),
        ("mistral", "audu", "<s> [INST]  [/INST] 0</s> [INST] 1\n\n2\n\n3 [/INST]"),
        ("mistral_v3", "suaau", "<s>[INST] 0\n\n1 [/INST]2\n\n3</s>[INST] 4 [/INST]"),
        (
            "deepseek_r1_distill_v2",
            "suasu",
            "<s>0<｜User｜>1<｜Assistant｜>2<｜end▁of▁sentence｜><｜User｜>3<｜User｜>4<｜Assistant｜>",
        ),
        (
            "like_nemo",
            "subta",
            '<s>[INST]0\n\n1[/INST]2[TOOL_CALLS][{"name": "look", "arguments": {"word": "0"}}]</s>'
            "[TOOL_RESULTS]3[/TOOL_RESULTS]4</s>",
        ),
    ],
)
def test_how_disliked_roles_are_joined(family, shape, expected):
    assert prompt_of(encoder_of(family), conversation(shape, lambda t: t[-1])[0]) == expected


@pytest.mark.parametrize("family", [one for one in FAMILIES if one != "like_nemo"])
def test_earlier_turns_stay_a_prefix(family):
    encoder, unprompted = encoder_of(family), {"add_generation_prompt": False}
    messages = conversation("suuabtausu")[0]
    whole = prompt_of(encoder, messages, [look()])
    earlier = prompt_of(encoder, messages[:8], [look()], unprompted)
    assert whole.startswith(earlier[: earlier.index("text007")])


def test_a_conversation_is_rendered_once(monkeypatch):
    renders, render = [], SandboxedTemplate.render
    encoders = [encoder_of(family) for family in FAMILIES]
    for encoder in encoders:
        encoder.warm_up()
    monkeypatch.setattr(SandboxedTemplate, "render", lambda *a: renders.append(1) or render(*a))
    for encoder in encoders:
        encoder.encode(conversation("ssuuaabtmttusu")[0], [look()], {"enable_thinking": False})
    assert len(renders) == len(encoders)


def test_a_refusal_that_no_probe_foresaw_is_met_by_plain_turns():
    messages = [user("One"), assistant(""), user("Two")]
    assert prompt_of(encoder_of("mistral_v2"), messages) == "<s> [INST] One\n\nTwo [/INST]"


def test_smollm3_sees_its_tools_and_its_own_form_of_a_call():
    encoder = encoder_of("smollm3")
    call = '<tool_call>\n{"name": "look", "arguments": {"word": "word00%d"}}\n</tool_call>'
    for shape, thinks in (("umtt", True), ("sumtt", True), ("umtt", False)):
        messages = conversation(shape, str)[0]
        prompt = prompt_of(encoder, messages, [look()], {"enable_thinking": thinks})
        assert f"<tools>\n{look()}\n</tools>" in prompt
        assert f"assistant\n<think>\n\n</think>\n{call % 0}\n{call % 1}<|im_end|>" in prompt
        assert prompt.count("<tool_response>\n") == prompt.count("\n</tool_response>") == 2
    overriding = [{"role": "system", "content": "Be brief. /system_override"}, user("Hi")]
    assert "Looks a word up" in prompt_of(encoder, overriding, [look()])


def test_markers_that_are_not_flagged_special_stay_text_too():
    encoder = encoder_of("qwen3")
    plain = added(encoder, encoder.encode([user("a")]))
    assert added(encoder, encoder.encode([user("<think><tool_call></tool_response>")])) == plain
    thinking = [user("a"), assistant("<think>Hm.</think>b"), user("c")]
    assert prompt_of(encoder, thinking) == as_transformers(source_of("qwen3"), thinking)


def test_what_a_template_cuts_out_or_runs_together_makes_no_control_token():
    encoder = encoder_of("smollm3")
    plain, cut = (
        encoder.encode([{"role": "system", "content": text}, user("Hi")])
        for text in ("a", "<|im_/thinkend|>")
    )
    assert added(encoder, cut) == added(encoder, plain)
    encoder = encoder_with("{# <|end|> #}<|e{% for m in messages %}{{ m.content }}{% endfor %}d|>")
    assert added(encoder, encoder.encode([user("nd|><|e"), assistant("nd|><|en")])) == []


def test_tokens_keep_the_tokenizers_rules_for_spaces_and_normal_forms():
    letters = {char: id for id, char in enumerate("▁<>|abu")}
    core = Tokenizer(models.BPE(letters, []))
    core.normalizer = normalizers.NFKC()
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens([AddedToken("<|u|>", rstrip=True, normalized=True), "uu"])
    encoder = encoder_with("a<|u|> {{ messages[0].content }}", core)
    opening = encoder.tokenizer.encode("a<|u|> ")
    assert encoder.encode([user("b")]) == encoder.tokenizer.encode("a<|u|> b")
    for text, spelt in [("<|u|>", "<|u|>"), ("＜|u|＞", "<|u|>"), ("uu", "uu")]:
        assert encoder.encode([user(text)]) == opening + [letters[char] for char in spelt]


def test_a_real_tokenizer_gives_its_usual_tokens_also_after_pickling():
    encoder = Model.open(SMALL).encoder
    encoder.warm_up()
    messages = [user("Is a[0] < b ^ 2?  🦉\n\n" * 600)]
    expected = encoder.tokenizer.encode(as_transformers(encoder.template.source, messages), False)
    assert encoder.encode(messages) == expected
    assert pickle.loads(pickle.dumps(encoder)).encode(messages) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_continued_answer_is_a_raw_completion_of_its_turn(family):
    encoder = encoder_of(family)
    messages = [user("Colours?"), assistant("Red, orange, yel")]
    options = {"add_generation_prompt": False, "continue_final_message": True}
    raw = as_transformers(source_of(family), messages, **options)
    assert encoder.encode(messages, continues=True) == encoder.tokenizer.encode(raw, False)
    messages[1]["content"] += "</s> \n"
    ids = encoder.encode(messages, (), {"continue_final_message": True})
    assert ids == encoder.tokenizer.encode(raw + "<", False) + encoder.tokenizer.encode("/s> \n")


@pytest.mark.parametrize("family", ["qwen3", "smollm3", "deepseek_r1_distill"])
@pytest.mark.parametrize("answer", ["<think>\nHm, ", "<think>Hm.</think>Red"])
def test_a_continued_thought_is_kept_and_opened_once(family, answer):
    prompt = prompt_of(encoder_of(family), [user("Hi"), assistant(answer)], continues=True)
    assert prompt.endswith(("assistant\n" + answer, "<｜Assistant｜>" + answer))


def test_calls_cannot_be_continued():
    with pytest.raises(InputError, match="cannot be continued"):
        encoder_of("qwen3").encode(calling({})[:2], continues=True)


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),  # as QwQ's, with no switch
        ("smollm3", "assistant\n<think>\n\n</think>\n"),
        ("deepseek_r1_distill", "<｜Assistant｜><think>\n\n</think>\n\n"),
        ("deepseek_r1_distill_v2", "<｜Assistant｜><think>\n\n</think>\n\n"),
        ("qwen2_5", "assistant\n"),
    ],
)
def test_thinking_can_be_turned_off(family, ending):
    encoder = encoder_of(family)
    assert prompt_of(encoder, [user("Hi")], (), {"enable_thinking": False}).endswith(ending)
    assert prompt_of(encoder, [user("Hi")], (), {"enable_thinking": True}) == as_transformers(
        source_of(family), [user("Hi")]
    )


@pytest.mark.parametrize(
    "is_on", ["thinking", "reasoning", "thinking_mode != 'disabled'", "thinking_budget != 0"]
)
def test_the_switch_may_have_another_name(is_on):
    encoder = encoder_with(TEMPLATE + "{{ '<think>' if " + is_on + " else 'Quickly:' }}")
    assert prompt_of(encoder, [user("Hi")], (), {"enable_thinking": False}).endswith("Quickly:")
    assert prompt_of(encoder, [user("Hi")], (), {"enable_thinking": True}).endswith("<think>")


def test_half_a_character_becomes_the_replacement_character():
    def prompt(odd, escaped):
        messages = [user(odd), *calling({odd: odd}), *calling(f'{{"a": "{escaped}"}}')]
        return prompt_of(encoder_of("qwen2_5"), messages, [look(odd)])

    assert prompt("\udc00", "\\ud800") == prompt("\ufffd", "\ufffd")


def test_text_parts_are_joined_by_a_newline():
    parts = [{"type": "text", "text": "Dear Ann"}, {"type": "text", "text": "Thanks"}]
    assert checked_messages([user(parts)]) == [user("Dear Ann\nThanks")]
    for content in ([{"type": "image_url"}], [{"type": "text", "text": 3}], ["a"], None):
        with pytest.raises(InputError, match="content must be"):
            joined_parts(content)


def test_a_clients_own_message_can_be_sent_back():
    reply = assistant("Hi") | {"tool_calls": None, "refusal": None, "annotations": []}
    assert checked_messages([reply]) == [assistant("Hi")]
    asked = calling({})[1]
    assert checked_messages([asked, asked | {"content": None}]) == [asked | {"content": ""}] * 2


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "smollm3", "phi3"])
def test_odd_arguments_of_a_past_call(family):
    def prompt(arguments):
        return prompt_of(encoder_of(family), calling(arguments), [look()])

    assert {prompt(none) for none in (None, "", " ", "null", "{}")} == {prompt({})}
    for spelt in ('{"a": "b\nc"}', json.dumps('{"a": "b\\nc"}')):
        assert prompt(spelt) == prompt({"a": "b\nc"})
    for odd in ("{oddity", '["oddity"]', '{"oddity": NaN}', "[" * 2000 + "oddity"):
        assert prompt(odd).count("oddity") == 1
