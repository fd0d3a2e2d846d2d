import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from forerun.runtime.model import Model
from forerun.text.detokenizer import Detokenizer
from forerun.text.stop_strings import StopStrings
from scripted import tokenizer_of


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Model.open(tiny).tokenizer


def streamed(tokenizer, tokens, stops=(), lead_in=()):
    stream, text = Detokenizer(tokenizer, lead_in, StopStrings(stops)), ""
    for token in tokens:
        text += stream.push(token)
        if stream.stopped:
            break
    return text + stream.finish()


@given(st.lists(st.integers(0, 270), max_size=30))
def test_any_tokens_stream_as_they_decode(tokenizer, tokens):
    assert streamed(tokenizer, tokens) == tokenizer.decode(tokens)


@given(st.text("ab森", max_size=20), st.text("ab森", min_size=1, max_size=4))
def test_the_text_ends_before_the_first_stop_string(tokenizer, text, stop):
    assert streamed(tokenizer, tokenizer.encode(text), [stop]) == text.split(stop)[0]


def test_sentencepiece_spaces_and_invalid_bytes():
    tokenizer = tokenizer_of(["▁one", "▁two", "<0xC3>", "<0xB1>", "<0xFF>"])
    tokenizer.core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    assert streamed(tokenizer, [0, 1]) == "one two"
    assert streamed(tokenizer, [1, 2, 3], lead_in=[0]) == " twoñ"
    assert streamed(tokenizer, [0, 2, 3, 4, 1, 0]) == "oneñ\ufffd two one"
