"""GGUF files: weights against the gguf package, logits against transformers, and bad files."""

import copy
import re

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import SMALL, backend_for, logits_of, make_checkpoint, random_tokens
from families import ATTENTION_ERROR, FAMILIES
from forerun import LLM, ForerunError, SamplingParams, _native
from forerun.runtime.model import Model
from forerun.weights.hub import hub_client
from gguf_files import (
    CONVERTED,
    KINDS,
    Type,
    add_tokenizer,
    finish,
    settings_changed,
    stored_as,
    write_gguf,
)
from products import KERNELS, POOL, assert_products_match, group_maxima, normal
from references import reference, reference_logits, relative_error

TOKENS = random_tokens(100)
SEEDED = SamplingParams(max_tokens=30, temperature=1, seed=1, logprobs=1, ignore_eos=True)
# What a file does not record: a window on only some layers, and Gemma's scale for scores.
UNRECORDED = {
    "qwen2": {"use_sliding_window": False},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "mistral": {"sliding_window": None},
}
MIXED = (
    "The café's 1234567 owls, IT'S said,  don't   sleep.\n\n\tdef f(x):\r\n    return x**2  \n"
    "Привет, мир! 森の梟は眠らない。 مرحبا नमस्ते 🦉🏳️‍🌈 e\u0301 ½ \u00a0<|im_end|> "
)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Rows of whole K blocks."""
    return make_checkpoint(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=512)


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return write_gguf(tiny, tmp_path_factory.mktemp("gguf") / "tiny.gguf", lambda name: "Q8_0")


def mixed(name):
    return KINDS[sum(name.encode()) % len(KINDS)]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree_with_transformers(tmp_path, family):
    make_checkpoint(
        tmp_path, family, **copy.deepcopy(FAMILIES[family]) | UNRECORDED.get(family, {})
    )
    backend = backend_for(write_gguf(tmp_path, tmp_path / "model.gguf"), "own")
    expected = reference_logits(reference(tmp_path), TOKENS)
    assert relative_error(logits_of(backend, TOKENS), expected) < ATTENTION_ERROR


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_exactly_the_gguf_packages(wide, tmp_path, kind):
    path = write_gguf(wide, tmp_path / "model.gguf", lambda name: kind)
    theirs = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    backend, model = backend_for(path, "own"), Model.open(path)
    assert backend.description.startswith(f"native {kind} ")
    for role, name in (
        ("embedding", "token_embd"),
        ("head", "output"),
        ("1.down", "blk.1.ffn_down"),
    ):
        expected, tensor = theirs[f"{name}.weight"], backend.weights.layout.tensors[role]
        assert np.array_equal(backend.weights.matrix(role).unpack(), expected)
        assert np.array_equal(
            model.checkpoint.weights(model.spec).rows(tensor, 0, len(expected)), expected
        )


@pytest.mark.parametrize("kind", CONVERTED)
def test_a_type_without_a_kernel_is_rounded_anew_with_a_notice(wide, tmp_path, caplog, kind):
    path = write_gguf(wide, tmp_path / "model.gguf", lambda name: kind if "ffn" in name else "Q8_0")
    [theirs] = (t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_down.weight")
    expected = gguf.dequantize(theirs.data, theirs.tensor_type)
    found = backend_for(path, "own").weights.matrix("1.down").unpack()
    # One level, and sixteen times the rounding of a scale to f16, which may be subnormal.
    assert (np.abs(found - expected) <= group_maxima(expected) * (2**-4 + 2**-11) + 2**-21).all()
    assert re.search(
        f"no kernel reads {kind}, .* to (q5|q8_0), and take .*B in place of", caplog.text
    )


@pytest.mark.parametrize("kind", KINDS[3:])
@settings(max_examples=12)
@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 26), st.integers(0, 999))
def test_products_match_numpy_and_the_scalar_twin(kind, outputs, blocks, rows, seed):
    stored, values = (
        stored_as(kind, normal(seed, outputs, 256 * blocks)),
        normal(seed + 1, rows, 256 * blocks),
    )
    format = _native.Format[kind.lower().replace("q5_0", "q5")]
    data = np.zeros(_native.packed_bytes(format, outputs, 256 * blocks), np.uint8)
    assert _native.pack_ggml(format, outputs, 0, stored, data, POOL)
    matrix = _native.Matrix(format, outputs, 256 * blocks, data)
    assert_products_match(matrix, format.name, values, gguf.dequantize(stored, Type[kind]))


@pytest.mark.parametrize("kernels", KERNELS)
def test_the_largest_six_bit_products_do_not_saturate(kernels):
    block = np.full((1, 210), 255, np.uint8)
    block[0, 192:208], block[0, 208:] = 1, np.float16([1]).view(np.uint8)
    data = np.zeros(_native.packed_bytes(_native.Format.q6_k, 1, 256), np.uint8)
    _native.pack_ggml(_native.Format.q6_k, 1, 0, block, data, POOL)
    matrix = _native.Matrix(_native.Format.q6_k, 1, 256, data)
    assert matrix.multiply(np.full((1, 256), -127, np.float32), kernels) == -127 * 31 * 256


def test_a_file_of_mixed_types_as_target_and_drafter_whole_or_split(
    wide, file, tiny, tmp_path, monkeypatch
):
    path = write_gguf(wide, tmp_path / "whole.gguf", mixed)
    expected = LLM(path, draft="none").generate("Hello", SEEDED).logprobs
    write_gguf(wide, tmp_path / "split.gguf", mixed, split_max_tensors=8)
    parts = sorted(tmp_path.glob("split-*"))
    assert len(parts) == 3
    monkeypatch.setattr(
        hub_client, "fetch", lambda repo, name, _: repo == "some/repo" and tmp_path / name
    )
    for model, draft in ((parts[0], file), (parts[1], tiny), (f"some/repo:{parts[0].name}", path)):
        answer = LLM(model, draft=draft, draft_tokens=3).generate("Hello", SEEDED)
        assert answer.logprobs == expected
    assert answer.stats.acceptance == 1

    parts[2].unlink()
    with pytest.raises(ForerunError, match="no file .*00003-of-00003"):  # noqa: RUF043
        LLM(parts[0])
    with pytest.raises(ForerunError, match="one part of a split model"):
        LLM(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_precision_may_be_asked_for(tiny, tmp_path):
    path = write_gguf(tiny, tmp_path / "model.gguf", lambda name: "BF16")
    for precision in ("q8", "q4"):
        ours, theirs = (LLM(m, precision=precision).generate("Hello", SEEDED) for m in (path, tiny))
        assert ours.logprobs == theirs.logprobs


def with_only_a_tokenizer(file, tmp_path, add):
    """The tiny model's sizes, with another vocabulary."""
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    for key, field in gguf.GGUFReader(file).fields.items():
        if key.startswith("llama."):
            writer.add_key_value(key, field.contents(), field.types[0])
    writer.add_tensor("token_embd.weight", np.zeros((4, 64), np.float32))
    add(writer)
    return Model.open(finish(writer, tmp_path / "vocabulary.gguf"))


def test_smollms_token_ids_are_the_original_tokenizers(file, tmp_path):
    original = Model.open(SMALL)
    ours = with_only_a_tokenizer(
        file, tmp_path, lambda writer: add_tokenizer(writer, original.checkpoint.folder, "smollm")
    )
    messages = [{"role": "user", "content": MIXED}]
    assert ours.encoder.encode(messages) == original.encoder.encode(messages)

    @given(st.text(MIXED) | st.text() | st.just(MIXED))
    def compare(text):
        ids = ours.tokenizer.encode(text)
        assert ids == original.tokenizer.encode(text)
        assert ours.tokenizer.decode(ids) == original.tokenizer.decode(ids)

    compare()


def test_token_ids_are_sentencepieces(file, tmp_path):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(MIXED.split("\n") * 9),
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    ids = range(theirs.vocab_size())

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([theirs.id_to_piece(id) for id in ids])
        writer.add_token_scores([theirs.get_score(id) for id in ids])
        writer.add_token_types([2, 3, 3, *(6 if theirs.is_byte(id) else 1 for id in ids[3:])])
        writer.add_bos_token_id(1)

    ours = with_only_a_tokenizer(file, tmp_path, add)

    @given(st.text(MIXED + "zq∑") | st.just(MIXED))
    def compare(text):
        assert ours.tokenizer.encode(text) == [1, *theirs.encode(text)]
        assert ours.tokenizer.decode(ours.tokenizer.encode(text)) == text

    compare()


def setting(key, value):
    return settings_changed({key: value})


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (setting("general.architecture", "mamba"), "'mamba' is not supported.*safetensors"),
        (setting("llama.expert_count", 8), "ffn_gate_inp.weight is missing"),
        (setting("tokenizer.ggml.model", "bert"), "tokenizer 'bert' is not supported"),
        (setting("tokenizer.ggml.pre", "novel"), "'novel', is not supported"),
        (setting("tokenizer.ggml.merges", ["no such"]), "damaged .its tokenizer"),
        (setting("tokenizer.ggml.token_type", [1]), "token_type"),
        (setting("llama.block_count", 3), "blk.2.* is missing"),
        (setting("llama.block_count", 1), "blk.1.* has no place"),
        (setting("llama.feed_forward_length", 128), "has the shape"),
        (setting("llama.attention.head_count", "four"), "head_count"),
        (setting("llama.rope.scaling.type", "twisted"), "twisted.*safetensors"),
        (
            lambda w: w.add_tensor("x", np.zeros((1, 292), np.uint8), raw_dtype=Type.Q8_K),
            "of the type 15.*Q4_K_M",
        ),
        (lambda w: w.tensors[0]["output.weight"].tensor.fill(np.nan), "output.weight holds NaN"),
    ],
)
def test_a_file_that_cannot_run_is_refused_by_name(tiny, tmp_path, edit, reason):
    with pytest.raises(ForerunError, match=reason):
        LLM(write_gguf(tiny, tmp_path / "model.gguf", edit=edit))


@pytest.mark.parametrize("kept", [0, 0.00003, 0.001, 0.02, 0.5, 0.999])
def test_a_truncated_file(file, tmp_path, kept):
    data = file.read_bytes()
    (tmp_path / "cut.gguf").write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ForerunError, match=r"cut.gguf is (truncated|not a GGUF file)"):
        LLM(tmp_path / "cut.gguf")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("missing.gguf", "no file missing.gguf"),
        ("some/repo:../x.gguf", "no file some/repo"),
    ],
)
def test_a_wrong_name(name, reason):
    with pytest.raises(ForerunError, match=reason):
        LLM(name)


def test_a_folder_of_gguf_files_says_which_to_name(file):
    with pytest.raises(ForerunError, match=r"name the file .*tiny.gguf"):
        LLM(file.parent)
