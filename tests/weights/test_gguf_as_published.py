"""GGUF files whose headers differ from what llama.cpp's converter writes today."""

import copy

import numpy as np
import pytest

from checkpoints import backend_for, logits_of, make_checkpoint, random_tokens
from families import FAMILIES
from forerun import LLM, SamplingParams
from forerun.models.spec import read_spec
from forerun.runtime.model import Model
from forerun.weights.gguf import ollama
from forerun.weights.gguf.header import Header, read_header
from forerun.weights.gguf.metadata import model_config
from forerun.weights.gguf.vocabulary import Vocabulary
from gguf_files import Type, settings_changed, write_gguf

NORMAL, CONTROL, ADDED = 1, 3, 4
USUAL_ROPE = {
    "full_attention": {"rope_type": "default", "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    config = copy.deepcopy(FAMILIES["gemma3_text"] | {"rope_parameters": USUAL_ROPE})
    return write_gguf(make_checkpoint(folder, "gemma3_text", **config), folder / "usual.gguf")


def with_markers(folder, path, markers, kind, changes):
    """The last two tokens get other spellings and another type."""

    def edit(writer):
        tokens = writer.kv_data[0]["tokenizer.ggml.tokens"].value[:256]
        vocabulary = {
            "tokenizer.ggml.tokens": [*tokens, *markers],
            "tokenizer.ggml.token_type": [NORMAL] * 256 + [kind] * 2,
            "tokenizer.ggml.eos_token_id": 0,
        }
        settings_changed(vocabulary | changes)(writer)

    return write_gguf(folder, path, edit=edit)


@pytest.mark.parametrize("kind", [NORMAL, ADDED])
def test_phi_3s_markers_are_control_tokens_whatever_their_type(tiny, tmp_path, kind):
    template = {"tokenizer.chat_template": "<|user|>{{ messages[0].content }}<|end|>"}
    path = with_markers(tiny, tmp_path / "m.gguf", ["<|user|>", "<|end|>"], kind, template)
    answer = LLM(path).generate("Hi", SamplingParams(max_tokens=5, logit_bias={257: 100}))
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([257], "", "stop")
    ids = Model.open(path).encoder.encode([{"role": "user", "content": "<|end|><|user|>"}])
    assert [id for id in ids if id > 255] == [256, 257]


@pytest.mark.parametrize(
    ("architecture", "tokens", "kind", "ends"),
    [
        ("llama", ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"], ADDED, [1, 2, 3]),
        ("llama", ["<EOT>", "<｜end▁of▁sentence｜>", "<think>"], NORMAL, [0, 1]),
        ("qwen2", ["<|file_sep|>", "<|fim_prefix|>"], CONTROL, [0]),
        ("qwen2", ["</s>"], NORMAL, []),
        ("phi3", ["</s>"], ADDED, [0]),
        ("gemma3", ["</s>", "<eos>", "<end_of_turn>"], ADDED, [1, 2]),
        ("llama", ["<|end|>", "<|return|>"], CONTROL, [1]),
    ],
)
def test_the_spellings_that_end_a_turn(architecture, tokens, kind, ends):
    given = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [kind] * len(tokens)}
    assert Vocabulary(given | {"general.architecture": architecture}).end_tokens() == ends


def test_ollamas_list_of_end_tokens():
    given = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.eos_token_ids": [1, 2, -1]}
    assert Vocabulary(given).end_tokens() == [1]


def test_ollamas_gemma_gives_the_logits_of_the_usual_file(gemma, tmp_path):
    lacking = "rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon"
    changes = {f"gemma3.{key}": None for key in lacking} | {"gemma3.final_logit_softcapping": 30.0}

    def edit(writer):
        settings_changed(changes)(writer)
        writer.add_tensor("v.patch_embedding.weight", np.zeros((2, 3, 4, 4), np.float16))
        writer.add_tensor("v.blk.0.up.weight", np.zeros((1, 110), np.uint8), raw_dtype=Type.Q3_K)
        writer.add_tensor("mm.mm_soft_emb_norm.weight", np.zeros(8, np.float32))

    paths = gemma, write_gguf(gemma.parent, tmp_path / "ollama.gguf", edit=edit)
    usual, theirs = (logits_of(backend_for(path, "own"), random_tokens(40)) for path in paths)
    assert np.array_equal(theirs, usual)


def test_ollamas_gemma_chats_without_a_template(gemma, tmp_path):
    markers = ["<start_of_turn>", "<end_of_turn>"]
    changes = dict.fromkeys(["gemma3.rope.freq_base", "tokenizer.chat_template"])
    model = Model.open(with_markers(gemma.parent, tmp_path / "m.gguf", markers, ADDED, changes))
    turns = zip(["system", "user", "assistant", "user"], "ABCD", strict=True)
    ids = model.encoder.encode([{"role": role, "content": text} for role, text in turns])
    assert model.tokenizer.decode(ids, keep_special=True) == (
        "<start_of_turn>user\nA\n\nB<end_of_turn>\n<start_of_turn>model\nC<end_of_turn>\n"
        "<start_of_turn>user\nD<end_of_turn>\n<start_of_turn>model\n"
    )


def test_gemma_puts_no_space_before_a_text():
    given = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"]}
    for architecture, spaced in (("gemma3", False), ("llama", True)):
        definition = Vocabulary(given | {"general.architecture": architecture}).definition()
        assert ("Prepend" in str(definition["normalizer"])) == spaced


@pytest.mark.parametrize(
    ("published", "usual"),
    [
        (
            {"rope.freq_base": None, "rope.global.freq_base": 500.0},
            {"rope.freq_base": 500.0},
        ),
        (
            {"rope.freq_base_swa": None, "rope.local.freq_base": 50.0},
            {"rope.freq_base_swa": 50.0},
        ),
        (
            {"block_count": 34, "rope.freq_base": None},
            {"block_count": 34, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        ),
        ({"rope.scale_linear": 4.0}, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}, {}),
        ({"attention.key_length": None}, {}),
        (
            {"attention.sliding_window_pattern": [True, False] * 3},
            {"attention.sliding_window_pattern": 2},
        ),
    ],
)
def test_other_ways_to_say_the_same(gemma, published, usual):
    metadata, tensors = read_header(gemma)

    def spec(changes):
        changed = metadata | {f"gemma3.{key}": value for key, value in changes.items()}
        kept = {key: value for key, value in changed.items() if value is not None}
        return read_spec(model_config(Header(ollama.completed(kept), tensors)))

    assert spec(published) == spec(usual)
    assert (spec(usual) == spec({})) == (not usual)
