"""GGUF files made by llama.cpp's own converter. `.ci/converter` fetches it, and runs these."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from block_drafters import DFLASH_2, DSPARK, BlockDrafter, sliding, watch_blocks
from checkpoints import FORMATS, backend_for, edit_json, logits_of, make_checkpoint, random_tokens
from dialects import ACCENTS, CODE, PROSE, UNSEEN, make_speaker
from families import ATTENTION_ERROR, LATER_FAMILIES
from file_fuzzing import change_tree, fuzz
from forerun import LLM, SamplingParams
from forerun._native import Format
from forerun.runtime.model import Model
from forerun.weights.gguf.header import read_header
from forerun.weights.packed.layout import PRECISIONS, Precision
from gguf_headers import header_bytes, tensor_table
from loaded import Loaded
from own_drafters import Assistant, Mtp
from quantised import as_mxfp4
from references import reference, reference_logits, relative_error

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
TOKENS = random_tokens(100)
PARAMS = SamplingParams(max_tokens=20, temperature=1, seed=2, logprobs=1, ignore_eos=True)
# What a file does not record.
UNRECORDED = {
    "gpt_oss": {"swiglu_limit": 7.0},
    "qwen4_exp_text": {"partial_rotary_factor": 0.25},  # the converter's default
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
}
UNCONVERTED = ("qwen3_moe+sparser", "qwen4_text", "qwen4_moe_text")
NAMES = [name for name in LATER_FAMILIES if name not in UNCONVERTED]
VARIANTS = {
    "qwen3_5_moe_text fused": ["--fuse-gate-up-exps", "--fuse-qkv"],
    "qwen4_exp_text fused": ["--fuse-gate-up-exps", "--fuse-qkv"],
    "gemma4_text+experts fused": ["--fuse-gate-up-exps"],
    "granitemoe q8": ["--outtype", "q8_0"],
    "qwen3_5_text mtp": ["--mtp"],
    "qwen3_5_text bare": ["--no-mtp"],
}
BLOCK_DRAFTERS = {
    "dflash": ("z-lab", {"layer": sliding(True, False), "input_embedding_scale": 2}),
    "dflash2": ("z-lab 2", DFLASH_2 | {"output_multiplier": 0.5, "final_logit_softcapping": 1.5}),
    "dspark": ("liquid", DSPARK | {"rope_is_neox_style": False}),
}

pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE is not set")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name in NAMES:
        family, config = name.partition("+")[0], copy.deepcopy(LATER_FAMILIES[name])
        config |= UNRECORDED.get(name, {})
        if "linear_key_head_dim" in config:  # llama.cpp has one size for both
            config["linear_key_head_dim"] = config["linear_value_head_dim"]
        if "gemma" in name:
            config |= {"vocab_size": 386, "vocab_size_per_layer_input": 386}
            make_speaker(root / name, "gemma pieces", family=family, **config)
        else:
            make_checkpoint(
                root / name, family, vocab_size=260, **config
            )  # it adds a token for Qwen
        if name.startswith(("qwen3_5", "qwen3_next")):
            Mtp(root / name).bfloat16().float().save(root / name)
    Assistant(root / "gemma4_text").bfloat16().float().save(root / "assistant")
    # It knows this family only as it is published, with the parts that see images.
    edit_json(root / "gemma4_unified_text/config.json", architectures=["Gemma4ForCausalLM"])
    for path in (root / "gemma4_text").glob("token*"):
        (root / "assistant" / path.name).write_bytes(path.read_bytes())
    as_mxfp4(root / "gpt_oss", root / "mxfp4")
    jobs = [
        [
            str(root / name.split()[0]),
            "--outfile",
            str(root / f"{name}.gguf"),
            "--outtype",
            "f32",
            *flags,
            *["--no-mtp"] * name.startswith("qwen4"),
        ]
        for name, flags in (dict.fromkeys([*NAMES, "assistant", "mxfp4"], ()) | VARIANTS).items()
    ]
    make_checkpoint(root / "target", "qwen3", vocab_size=260, num_hidden_layers=4)
    for name, (format, options) in BLOCK_DRAFTERS.items():
        layer = {"layer": options.get("layer", {}) | {"vocab_size": 260}}
        folder = BlockDrafter(format, **options | layer).write(root / name)
        output = ["--outfile", f"{folder}.gguf", "--outtype", "f32"]
        jobs.append([str(folder), *output, "--target-model-dir", str(root / "target")])
    script = Path(__file__).parents[1] / "support" / "convert_with_llama_cpp.py"
    run = subprocess.run(
        [sys.executable, script, SOURCE, *map(json.dumps, jobs)], capture_output=True, text=True
    )
    assert not run.returncode, run.stderr[-700:]
    return root


def logits(path, precision):
    return logits_of(backend_for(path, precision), TOKENS)


@pytest.mark.parametrize("name", [*NAMES, *(name for name in VARIANTS if "fused" in name)])
def test_logits_agree_with_transformers(root, name):
    expected = reference_logits(reference(root / name.split()[0]), TOKENS)
    assert relative_error(logits(root / f"{name}.gguf", "own"), expected) < ATTENTION_ERROR


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "gemma4_text", "gpt_oss", "lfm2_moe"])
def test_a_precision_gives_what_it_gives_from_safetensors(root, name, precision):
    assert np.array_equal(logits(root / f"{name}.gguf", precision), logits(root / name, precision))


def test_quantised_experts_are_the_same_blocks(root, monkeypatch):
    monkeypatch.setitem(PRECISIONS, "q8_0", Precision("q8_0", Format.q8_0, Format.q8_0))
    assert (
        relative_error(logits(root / "mxfp4.gguf", "own"), logits(root / "mxfp4", "bf16"))
        < ATTENTION_ERROR
    )
    ours, theirs = (
        backend_for(path, precision).weights.matrix("1.expert_up").unpack()
        for path, precision in ((root / "granitemoe", "q8_0"), (root / "granitemoe q8.gguf", "own"))
    )
    assert np.abs(ours - theirs).max() <= np.abs(ours).max() / 127


@pytest.mark.parametrize(
    ("target", "draft", "original"),
    [
        ("qwen3_5_moe_text", "mtp", "mtp"),
        ("qwen3_next", "mtp", "mtp"),
        ("qwen3_5_text bare", "qwen3_5_text mtp.gguf", "mtp"),
        ("gemma4_text", "assistant.gguf", "assistant"),
    ],
)
def test_own_drafters_guess_as_from_safetensors(root, monkeypatch, target, draft, original):
    from forerun.runtime.loaders import own_drafter_loader
    from forerun.weights.packed.layout import PRECISIONS

    monkeypatch.chdir(root)
    monkeypatch.setattr(own_drafter_loader, "_precision", lambda *_: PRECISIONS["bf16"])

    def refused(*args, **options):
        return [
            chunk.refused for chunk in LLM(*args, draft_tokens=2, **options).stream(TOKENS, PARAMS)
        ]

    expected = refused(target.split()[0], draft=original, precision="bf16")
    assert refused(f"{target}.gguf", draft=draft) == expected
    assert len(set(expected)) > 5


@pytest.mark.parametrize("name", BLOCK_DRAFTERS)
def test_block_drafters_guess_as_from_safetensors(root, name):
    def guesses(drafter):
        llm = Loaded(root / "target", draft=drafter, draft_tokens=8)
        seen = watch_blocks(llm)
        llm.generate(TOKENS, PARAMS)
        return [(path, logits.tolist(), confidence) for _, path, logits, confidence in seen]

    expected = guesses(root / name)
    assert len(expected) > 20
    assert guesses(root / f"{name}.gguf") == expected


def test_gemmas_token_ids_are_the_original_tokenizers(root):
    ours, theirs = (
        Model.open(root / name).tokenizer for name in ("gemma4_text.gguf", "gemma4_text")
    )
    for text in (PROSE, CODE, ACCENTS, UNSEEN):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text, False)) == text


def test_a_file_with_changed_metadata_runs_or_is_refused(root, tmp_path):
    def write(rng):
        path = root / f"{rng.choice([*NAMES, 'assistant', *BLOCK_DRAFTERS])}.gguf"
        metadata, stored = read_header(path)
        own = {key: value for key, value in metadata.items() if not key.startswith(("tok", "gen"))}
        metadata = {key: value for key, value in metadata.items() if key not in own}
        change_tree(rng, own)
        start, tensors = tensor_table(stored)
        (tmp_path / "m.gguf").write_bytes(
            header_bytes(metadata | own, tensors) + path.read_bytes()[start:]
        )
        if path.stem in BLOCK_DRAFTERS:
            return {"model": root / "target", "draft": tmp_path / "m.gguf", "draft_tokens": 2}
        if path.stem == "assistant":
            return {
                "model": root / "gemma4_text.gguf",
                "draft": tmp_path / "m.gguf",
                "draft_tokens": 2,
            }
        return {"model": tmp_path / "m.gguf"}

    fuzz(400, write)
