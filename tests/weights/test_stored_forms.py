"""Checkpoints whose weights are quantised, stacked or wrapped, against their plain forms."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from checkpoints import backend_for, edit_json, logits_of, random_tokens
from forerun import LLM, ForerunError
from forerun._native import Format
from forerun.runtime.model import Model
from forerun.weights.packed import packed_file
from quantised import as_fp8, as_mxfp4, rewritten
from references import reference

TOKENS = random_tokens(40)
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def logits(folder, precision="bf16"):
    return logits_of(backend_for(folder, precision), TOKENS)


@pytest.mark.parametrize(
    ("block", "suffix", "method"),
    [
        ((64, 64), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [64, 64]}),
        ((16, 32), "_scale", COMPRESSED),
        ((1, None), "_scale", COMPRESSED),
        ((None, None), "_scale", {"quant_method": "fp8"}),
    ],
)
def test_fp8_is_its_values_times_its_scales(checkpoint_of, tmp_path, block, suffix, method):
    fp8, floats = as_fp8(checkpoint_of("qwen3_moe+sparser"), tmp_path, block, suffix, method)
    assert np.array_equal(logits(fp8), logits(floats))


def test_fp8_that_cannot_be_read_is_refused(tiny, tmp_path):
    fp8, _ = as_fp8(tiny, tmp_path, (32, 32), "_scale_inv", {"quant_method": "fp8"})
    with pytest.raises(ForerunError, match="only the native backend"):
        LLM(fp8, backend="torch")
    for number, (scales, reason) in enumerate(
        [({"other": torch.ones(1)}, "is missing"), (torch.ones(5, 7), "does not divide")]
    ):

        def change(name, _, scales=scales):
            if name.endswith("0.mlp.up_proj.weight_scale_inv"):
                return scales if isinstance(scales, dict) else {name: scales}
            return None

        with pytest.raises(ForerunError, match=f"up_proj.weight_scale_inv {reason}"):
            LLM(rewritten(fp8, tmp_path / str(number), change))
    edit_json(fp8 / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(ForerunError, match="only FP8 and"):
        LLM(fp8)


@pytest.mark.parametrize("precision", ["q8", "q4", "bf16"])
def test_mxfp4_experts_are_kept_as_they_are(checkpoint_of, tmp_path, precision):
    folder = as_mxfp4(checkpoint_of("gpt_oss"), tmp_path / "model")
    stored, weights = (
        load_file(folder / "model.safetensors"),
        backend_for(folder, precision).weights,
    )
    reader = Model.open(folder).checkpoint.weights(weights.layout.spec)
    for role, name, columns in (
        ("gate", "gate_up", slice(0, None, 2)),
        ("up", "gate_up", slice(1, None, 2)),
        ("down", "down", slice(None)),
    ):
        parts = (
            stored[f"model.layers.1.mlp.experts.{name}_proj_{one}"] for one in ("blocks", "scales")
        )
        expected = convert_moe_packed_tensors(*parts, dtype=torch.float32)[..., columns].mT.numpy()
        tensor, outputs = weights.layout.tensors[f"1.expert_{role}"], expected.shape[1]
        assert tensor.format == Format.mxfp4
        assert np.array_equal(weights.matrix(tensor.role).unpack(), expected[0])
        assert np.array_equal(reader.rows(tensor, 4 * outputs, 5 * outputs), expected[4])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "lfm2_moe"])
def test_experts_as_transformers_holds_them_in_memory(checkpoint_of, tmp_path, family):
    source = checkpoint_of(family)
    folder = rewritten(source, tmp_path / "model", lambda *_: None)
    reference(source).save_pretrained(folder, save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(folder / "model.safetensors"))
    assert np.array_equal(logits(folder), logits(source))


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text"])
def test_the_text_model_within_one_that_sees_images(checkpoint_of, tmp_path, family):
    def wrapped(name, values):
        inner = name.replace("model.", "model.language_model.", 1)
        return {inner: values, "model.visual.blocks.0.weight": torch.ones(1)}

    source = checkpoint_of(family)
    folder = rewritten(source, tmp_path / "model", wrapped)
    text = json.loads((source / "config.json").read_text()) | {"eos_token_id": 7}
    outer = {"model_type": family.removesuffix("_text"), "text_config": text, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(outer))
    assert np.array_equal(logits(folder), logits(source))
    assert 7 in Model.open(folder).end_tokens()
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    with pytest.raises(ForerunError, match="image"):
        LLM(folder).generate([{"role": "user", "content": image}])


@pytest.mark.parametrize(
    ("family", "changes", "feature"),
    [
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 4}, "no layer of full attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 2}}}, "'sliding_window' in"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "shares KV with none"),
        ("lfm2", {"layer_types": ["mamba"] * 3}, "layer type 'mamba'"),
    ],
)
def test_a_feature_that_is_not_computed_is_named(checkpoint_of, tmp_path, family, changes, feature):
    folder = rewritten(checkpoint_of(family), tmp_path / "model", lambda *_: None)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ForerunError, match=f"{feature}.* not supported"):
        LLM(folder, backend="native")


def test_a_large_packed_file_is_mapped_and_checked_only_once_it_has_changed(
    tiny, cache, monkeypatch
):
    monkeypatch.setattr(packed_file, "MIN_MAPPED_BYTES", 0)
    expected, sums, checksum = logits(tiny), [], packed_file.checksum_of
    monkeypatch.setattr(packed_file, "checksum_of", lambda *a: sums.append(a) or checksum(*a))
    assert not backend_for(tiny, "bf16").weights.data.flags.writeable
    assert np.array_equal(logits(tiny), expected)
    assert not sums

    [path] = cache.glob("*.packed")
    path.touch()  # as a copy would be
    assert not backend_for(tiny, "bf16").weights.data.flags.writeable
    with path.open("r+b") as stream:
        stream.seek(9000)
        stream.write(b"damage")
    assert np.array_equal(logits(tiny), expected)
