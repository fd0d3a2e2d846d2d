"""What only Qwen4 has: hashed n-grams, and the limits of its streams and its indexer."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoConfig

from checkpoints import backend_for, edit_json, logits_of, random_tokens
from families import ATTENTION_ERROR
from forerun import LLM, _native
from forerun.errors import ModelError
from forerun.models.spec import read_spec
from references import reference, reference_logits, relative_error


def test_an_ngram_does_not_look_past_the_end_of_a_text(checkpoint_of):
    folder, tokens = checkpoint_of("qwen4_moe_text"), random_tokens(18)
    tokens[0] = tokens[7] = tokens[8] = tokens[11] = 257
    ours = logits_of(backend_for(folder, "bf16"), tokens, chunk=2)
    assert relative_error(ours, reference_logits(reference(folder), tokens)) < ATTENTION_ERROR


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text"])
def test_what_a_config_leaves_out_is_what_transformers_takes(family):
    given = {"ple_layer_ids": [2], "eos_token_id": 5} if "moe" in family else {}
    whole = json.loads(AutoConfig.for_model(family, **given).to_json_string(use_diff=False))
    sizes = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
    least = {key: whole.get(key) for key in ("model_type", "intermediate_size", *sizes)}
    assert read_spec(least | given) == read_spec(whole)


# Half a level of q8_0. Rotated, a weight gathers the errors of 32, which are of about that size.
@pytest.mark.parametrize(
    ("format", "error"), [(_native.Format.q8_0, 0.6), (_native.Format.q8, 1.5)]
)
def test_a_table_may_have_more_rows_than_any_vocabulary(tmp_path, format, error):
    rows, last = 320_001_536, np.arange(32 * 32, dtype=np.float32).reshape(32, 32) % 128
    size = _native.packed_bytes(format, rows, 32)
    packed = np.memmap(
        tmp_path / "sparse", np.uint8, "w+", shape=size
    )  # takes only what is touched
    assert _native.pack(format, rows, rows - 32, last, packed, _native.Pool(1))
    found = _native.Matrix(format, rows, 32, packed).rows([rows - 1, rows - 33])
    assert np.allclose(found, [last[-1], np.zeros(32)], atol=error)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seed": 7}, "layer_multipliers is not what the config implies"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids"),
        ({"ple_embed_dim": 63}, "ple_embed_dim"),
        ({"ngram_size": 1}, "ngram_size"),
        ({"ngram_size": 16, "ple_embed_dim": 60, "ngram_vocab_size_base": 10**8}, "too large"),
        ({"eos_token_id": None}, "eos_token_id"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_head_dim": 16}, "indexer_head_dim"),
        ({"indexer_budget": 17}, "indexer_budget"),
        ({"output_gate_type": "tanh"}, "output_gate_type"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(checkpoint_of, tmp_path, changes, reason):
    folder = shutil.copytree(checkpoint_of("qwen4_exp_text"), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=reason):
        LLM(folder, backend="native")
