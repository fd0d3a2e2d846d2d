"""Stop strings beside control tokens and reasoning, and a BOS that is spelt out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from forerun.runtime.model import Model
from forerun.text.detokenizer import Detokenizer
from forerun.text.stop_strings import ReasoningMarkers, StopStrings

MAY, DOES = (
    ReasoningMarkers("<think>", "</think>", False),
    ReasoningMarkers("<think>", "</think>", True),
)


def cut(pieces, stops, thought=None, keeps_stop=False):
    stream, text = StopStrings(stops, thought, keeps_stop), ""
    for piece in pieces:
        text += stream.push(piece)
        if stream.stopped:
            return text, True
    return text + stream.push("", last=True), stream.stopped


@pytest.mark.parametrize(
    ("text", "stop", "thought", "expected"),
    [
        ("<think>a\n\nb</think>\n\nc\n\nd", "\n\n", MAY, "<think>a\n\nb</think>\n\nc"),
        ("\n\n<think>a</think>b\n\n", "\n\n", MAY, "\n\n<think>a</think>b"),
        ("a\n\nb</think>c\n\nd", "\n\n", DOES, "a\n\nb</think>c"),
        ("a\n\nb", "\n\n", MAY, "a"),
        ("\n\nb", "\n\n", MAY, ""),
        ("<think>a\n</think>b", "\n</think>", MAY, "<think>a"),
        ("a</think>\n\nb", "</think>\n", DOES, "a"),
        ("<think>a\n\nb", "\n\n", None, "<think>a"),
    ],
)
def test_a_stop_string_passes_over_a_thought_unless_it_holds_the_closer(
    text, stop, thought, expected
):
    assert cut([text], [stop], thought) == cut(text, [stop], thought) == (expected, True)
    assert cut(text, [stop], thought, keeps_stop=True) == (expected + stop, True)


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</", " ", "\n", "a"])),
    st.sampled_from(["\n\n", "a<", ">", "a</think>", " a"]),
    st.sampled_from([MAY, DOES, None]),
)
def test_how_a_text_is_cut_makes_no_difference(pieces, stop, thought):
    whole = "".join(pieces)
    text, stopped = cut([whole], [stop], thought)
    assert cut(pieces, [stop], thought) == cut(whole, [stop], thought) == (text, stopped)
    assert whole.startswith(text + stop) if stopped else whole == text


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", ("a\n", True)),
        ("\n<|im_start|>us", ("a", True)),
        ("<|im_start|>system", ("a\nuser", False)),
        ("start", ("a\nuser", False)),
        ("\nu", ("a", True)),
    ],
)
def test_a_stop_string_may_spell_a_control_token(tiny, stop, expected):
    tokenizer = Model.open(tiny).tokenizer
    stream, text = Detokenizer(tokenizer, (), StopStrings([stop])), ""
    for token in tokenizer.encode("a\n<|im_start|>user"):
        text += "" if stream.stopped else stream.push(token)
    assert (text + stream.finish(), stream.stopped) == expected


def test_a_bos_that_is_spelt_out_is_not_added_again(tiny):
    tokenizer, bos = Model.open(tiny).tokenizer, "<|im_start|>"
    assert tokenizer.encode(bos * 2) == [256, 256]
    tokenizer.core.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, 256)]
    )
    assert tokenizer.encode(f"{bos}aa") == tokenizer.encode("aa") == [256, 64, 64]
    assert tokenizer.encode(bos * 2) == [256, 256]
    assert tokenizer.offsets("aa") == [0, 0, 1]
    assert tokenizer.offsets(f"{bos}aa") == [0, len(bos), len(bos) + 1]
