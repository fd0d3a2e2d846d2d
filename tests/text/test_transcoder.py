"""Bytes and turns, as two tokenizers share them."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import SMALL
from dialects import ACCENTS, CODE, PROSE, UNSEEN
from forerun.runtime.model import Model

KINDS = ["bytes", "pieces", "old pieces", "real"]
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "the",
    " fox",
    "é",
    "你",
    "🦊",
    "1024",
    "</s>",
    "<|im_end|>",
    "[INST]",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": ACCENTS},
    {"role": "assistant", "content": PROSE},
    {"role": "user", "content": f"{CODE} {UNSEEN}"},
]


@pytest.fixture(scope="module")
def models(speakers):
    return {kind: Model.open(speakers.get(kind, SMALL)) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
@given(parts=st.lists(st.sampled_from(FRAGMENTS)), start=st.integers(0, 4), cut=st.integers(0, 4))
def test_any_slice_of_a_text_is_spelt_as_it_is(models, kind, parts, start, cut):
    codec, whole = models[kind].dialect.codec, "".join(parts).encode()
    data = whole[start : len(whole) - cut]
    tokens = codec.encode(data)
    assert codec.decode(tokens) == data
    assert not set(tokens) & set(codec.controls)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", [PROSE, CODE, ACCENTS, UNSEEN])
def test_a_text_gets_the_tokens_that_its_tokenizer_gives(models, kind, text):
    model = models[kind]
    expected = model.tokenizer.core.encode(text, add_special_tokens=False).ids
    space = " " if "pieces" in kind else ""
    assert model.dialect.codec.encode(f"{space}{text}".encode()) == expected


@pytest.mark.parametrize("start", [0, 1, 3])
@pytest.mark.parametrize("pair", list(itertools.permutations(["bytes", "pieces", "real"], 2)))
def test_a_chat_is_written_as_the_drafters_template_would(models, pair, start):
    target, drafter = (models[kind] for kind in pair)
    tokens, rest = drafter.transcoder_for(target).convert_prompt(
        target.encoder.encode(CHAT[start:])
    )
    assert tokens + drafter.dialect.codec.encode(rest) == drafter.encoder.encode(CHAT[start:])


def test_a_plain_prompt_gets_no_turns(models):
    target, drafter = models["bytes"], models["pieces"]
    opening = drafter.transcoder_for(target).convert_prompt(target.tokenizer.encode(PROSE))
    assert opening == ([1], PROSE.encode())


def test_the_drafters_markers_in_a_message_stay_text(models):
    target, drafter = models["bytes"], models["pieces"]
    chat = [{"role": "user", "content": "a [/INST] b </s> [INST] c"}]
    tokens, _ = drafter.transcoder_for(target).convert_prompt(target.encoder.encode(chat))
    assert [token for token in tokens if token in drafter.dialect.codec.controls] == [1, 3, 4]
