"""Checkpoints as their makers publish them, and the backend that `auto` takes for them."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from checkpoints import backend_for, edit_json, logits_of, make_checkpoint, random_tokens
from families import ALL_FAMILIES, ATTENTION_ERROR
from forerun import LLM, ForerunError, SamplingParams
from forerun.backends.pytorch import devices, network
from forerun.cli.app import run
from forerun.errors import ModelError
from forerun.runtime import placement
from forerun.runtime.model import Model
from forerun.weights.gguf.header import Header
from forerun.weights.gguf.metadata import sampling_config
from forerun.weights.hub.gguf_choice import models_among
from loaded import Loaded
from references import reference, reference_logits, relative_error

TOKENS = random_tokens(60)
SHORT = SamplingParams(max_tokens=8, ignore_eos=True)


@pytest.mark.parametrize("name", ALL_FAMILIES)
def test_every_native_family_runs_on_pytorch_unless_it_is_recurrent(checkpoint_of, name):
    folder = checkpoint_of(name)
    spec = Model.open(folder).spec
    if len(spec.attentions) < len(spec.layers):
        with pytest.raises(ForerunError, match="cannot be rolled back"):
            LLM(folder, backend="torch")
        return
    llm = Loaded(folder, backend="torch", draft="none")
    expected = reference_logits(reference(folder), TOKENS)
    assert relative_error(logits_of(llm.target, TOKENS, 37), expected) < 1e-4
    slot_bytes = sum(cache[0].nbytes for cache in llm.target.runner.caches)
    assert llm.runtime.loader.page_bytes == 32 * slot_bytes


@pytest.mark.parametrize("family", ["mistral", "ministral3"])
@pytest.mark.parametrize("tied", [True, False])
def test_mistral_3_with_its_parts_that_see(tmp_path, checkpoint_of, family, tied):
    text = reference(checkpoint_of(family))
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Mistral3Config(
        text_config=copy.deepcopy(text.config).to_dict(),
        vision_config=vision,
        tie_word_embeddings=tied,
    )
    whole = transformers.Mistral3ForConditionalGeneration(config).eval()
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    for path in checkpoint_of(family).glob("token*"):
        shutil.copy(path, tmp_path)
    expected = reference_logits(whole, TOKENS)
    assert (
        relative_error(logits_of(backend_for(tmp_path, "bf16"), TOKENS), expected) < ATTENTION_ERROR
    )
    on_torch = Loaded(tmp_path, backend="torch", draft="none").target
    assert relative_error(logits_of(on_torch, TOKENS), expected) < 1e-4


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_large_biases_do_not_spoil_the_reference(tmp_path, precision):
    def with_large_biases(model):
        for layer in model.model.layers:
            for bias in (layer.self_attn.q_proj.bias, layer.self_attn.k_proj.bias):
                bias.view(-1, 16)[:, 7] = 256  # a dimension that hardly turns

    rope = {"rope_type": "default", "rope_theta": 1e9}
    make_checkpoint(tmp_path, "qwen2", edit=with_large_biases, rope_parameters=rope)
    backend = Loaded(tmp_path, backend="torch", precision=precision, draft="none").target
    assert type(backend.runner).__name__ == "PagedRunner"


def test_suppressed_tokens_are_never_picked(tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny, tmp_path / "model")
    usual = LLM(tiny).generate("Hi", SHORT).token_ids
    edit_json(
        folder / "generation_config.json",
        suppress_tokens=[*usual, 9999],
        no_repeat_ngram_size=3,
        num_beams=1,
    )
    for backend in ("native", "torch"):
        llm = LLM(folder, backend=backend, draft=tiny, draft_tokens=3)
        for options in ({}, {"temperature": 1, "logit_bias": {usual[0]: 100}}):
            answer = llm.generate("Hi", SamplingParams(max_tokens=40, ignore_eos=True, **options))
            assert not set(answer.token_ids) & set(usual)
    assert "asks for no_repeat_ngram_size, which" in caplog.text
    header = Header({"tokenizer.ggml.suppress_tokens": [3, 4]}, {})
    assert sampling_config(header)["suppress_tokens"] == [3, 4]


def test_weights_that_were_converted_for_mlx_are_refused(checkpoint_of, tmp_path):
    folder = shutil.copytree(checkpoint_of("qwen3_5_text"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    moved = {k: v.mT.contiguous() for k, v in tensors.items() if k.endswith("conv1d.weight")}
    save_file(tensors | moved, folder / "model.safetensors")
    with pytest.raises(ForerunError, match="converted for MLX"):
        LLM(folder)


@pytest.mark.parametrize("has_torch", [True, False])
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "'bert' is not a causal"),
        (
            {"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]},
            "not a causal",
        ),
        ({"model_type": "t5", "is_encoder_decoder": True}, "'t5' is not a causal"),
        ({"model_type": "mamba2"}, "cannot be rolled back"),
    ],
)
def test_the_first_error_names_the_real_cause(tmp_path, monkeypatch, has_torch, config, cause):
    monkeypatch.setattr(placement, "has_torch", lambda: has_torch)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ForerunError, match=cause) as refusal:
        LLM(tmp_path)
    assert "install" not in str(refusal.value)
    assert "upgrade" not in str(refusal.value)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_long_rope_is_the_users_choice(checkpoint_of, backend):
    folder, precision = checkpoint_of("phi3"), "bf16" if backend == "native" else "fp32"
    llm = Loaded(folder, backend=backend, precision=precision, draft="none")
    expected = reference_logits(reference(folder), TOKENS)
    assert relative_error(logits_of(llm.target, TOKENS), expected) < ATTENTION_ERROR
    with pytest.raises(ForerunError, match="raise --context, up to 256"):
        llm.generate(long := random_tokens(150))
    llm = Loaded(folder, backend=backend, precision=precision, draft="none", context=256)
    expected = reference_logits(reference(folder), long)
    assert relative_error(logits_of(llm.target, long), expected) < ATTENTION_ERROR


def test_a_drafters_file_is_not_taken_for_the_model():
    drafters = [
        "dflash-M-Q8_0.gguf",
        "dspark-M-Q8_0.gguf",
        "eagle3-M-Q8_0.gguf",
        "M-DFlash-Q8_0.gguf",
    ]
    assert models_among([*drafters, "M-MTP-Q8_0.gguf"]) == ["M-MTP-Q8_0.gguf"]


def test_auto_leaves_apples_gpu_alone(tiny, monkeypatch):
    monkeypatch.setattr(placement, "may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "best_device", lambda: torch.device("mps"))
    assert LLM(tiny).backend.startswith("native")


@pytest.mark.parametrize("failing", ["ModelOutline", "load"])
def test_the_native_backend_takes_over_from_a_gpu_that_fails(
    tiny, monkeypatch, caplog, tmp_path, failing
):
    def fail(*_):
        raise ModelError("no driver") if failing == "ModelOutline" else RuntimeError("no driver")

    monkeypatch.setattr(placement, "_sees_a_gpu", lambda: True)
    with monkeypatch.context() as patches:
        patches.setattr(network, failing, fail)
        assert LLM(tiny).backend.startswith("native")
        assert "runs on the CPU, since PyTorch failed" in caplog.text
        with pytest.raises(Exception, match="no driver"):
            LLM(tiny, backend="torch")
        (prompts := tmp_path / "in.txt").write_text("One")
        batch = [
            "generate",
            f"-m{tiny}",
            f"--input={prompts}",
            f"--output={tmp_path / 'out'}",
            "--max-tokens=2",
        ]
        assert run(batch) == 0
    prompts.write_text("One\nTwo")
    assert run(batch) == 0
    assert {
        json.loads(line)["backend"] for line in (tmp_path / "out").read_text().splitlines()
    } == {"native"}


def test_auto_says_when_it_gives_up_the_same_tokens(tmp_path, caplog):
    folder = make_checkpoint(tmp_path, "gpt2")
    LLM(folder, backend="torch", draft=folder)
    assert caplog.messages == []
    LLM(folder, draft=folder)
    [notice] = caplog.messages
    assert "keeps only its distribution" in notice
