"""`LLM.embed`, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import edit_json
from forerun import LLM, ForerunError
from forerun.models.pooling import MODES
from gguf_files import settings_changed, write_gguf
from special_models import make_embedder

TEXTS = ["a", "Tides follow the moon.", "añ 森 " * 15]


def assert_close(ours, theirs):
    """Rounding to bf16 moves a vector by about 0.5%, and one token more or less by over 10%."""
    assert ours.shape == theirs.shape
    assert (np.linalg.norm(ours - theirs, axis=1) < 0.02 * np.linalg.norm(theirs, axis=1)).all()


@pytest.mark.parametrize(
    "options",
    [
        *({"mode": mode, "normalises": False} for mode in MODES),
        {"mode": ("mean", "max")},
        {"family": "llama", "chats": True},
        {"prompts": {"query": "Query: "}, "default_prompt_name": "query"},
        {"chats": True, "prompts": {"query": "Query: "}, "default_prompt_name": "query"},
    ],
    ids=str,
)
def test_vectors_are_those_of_sentence_transformers(tmp_path, options):
    reference = make_embedder(tmp_path / "model", **options)
    assert_close(LLM(tmp_path / "model", precision="bf16").embed(TEXTS), reference.encode(TEXTS))


def test_published_settings_dimensions_and_truncation(tmp_path):
    reference = make_embedder(folder := tmp_path / "model", "mean")
    switches = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 64, **switches})
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 20, "do_lower_case": true}'
    )
    reference, llm = type(reference)(str(folder), device="cpu"), LLM(folder, precision="bf16")
    expected = reference.encode(TEXTS, truncate_dim=16, normalize_embeddings=True)
    assert_close(llm.embed(TEXTS, dimensions=16, truncate=True), expected)
    with pytest.raises(ValueError, match="text 2 has more than the limit of 20 tokens"):
        llm.embed(TEXTS)


def test_a_gguf_header_gives_the_pooling_and_the_closing_token(tmp_path):
    reference = make_embedder(tmp_path / "model")
    edit_json(tmp_path / "model-base/tokenizer_config.json", chat_template="unused")
    header = settings_changed({"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True})
    path = write_gguf(tmp_path / "model-base", tmp_path / "model.gguf", edit=header)
    assert_close(LLM(path).embed(TEXTS), reference.encode(TEXTS))


@pytest.fixture(scope="module")
def llm(embedder):
    return LLM(embedder)


@settings(max_examples=15)
@given(st.lists(st.text(min_size=1, max_size=45), min_size=1, max_size=40))
def test_a_vector_does_not_depend_on_its_batch(llm, texts):
    assert np.array_equal(llm.embed(texts), [llm.embed(text) for text in texts])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("Hi"), "is an embedding model"),
        (lambda llm: llm.embed([]), "one or more"),
        (lambda llm: llm.embed(["a", ""]), "text 2 is empty"),
        (lambda llm: llm.embed([[1, 2]]), "must be text"),
        (lambda llm: llm.embed("a", dimensions=65), "dimensions"),
    ],
)
def test_bad_calls(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)


def test_a_chat_model_gives_no_vectors(tiny):
    with pytest.raises(ValueError, match=r"not an embedding model.*Qwen3-Embedding"):
        LLM(tiny).embed("Hi")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"model_type": "bert"}, "runs no encoder.*Qwen3-Embedding"),
        ("config.json", {"use_bidirectional_attention": True}, "use a causal one"),
        ("config.json", {"is_causal": False}, "use a causal one"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median' is not supported"),
        ("modules.json", [{"type": "a.Pooling", "path": "../x"}], "a folder beside it"),
        ("modules.json", [{"type": "a.Pooling"}, {"type": "a.Dense"}], "'Dense' is not supported"),
    ],
)
def test_what_cannot_be_embedded_right_is_refused(embedder, tmp_path, file, content, message):
    path = shutil.copytree(embedder, tmp_path / "model") / file
    edit_json(path, **content) if isinstance(content, dict) else path.write_text(
        json.dumps(content)
    )
    with pytest.raises(ForerunError, match=message):
        LLM(tmp_path / "model")
