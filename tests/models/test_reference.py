"""Logits, token ids and text against transformers."""

from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from checkpoints import SMALL, backend_for, logits_of, make_checkpoint, random_tokens
from forerun import LLM, SamplingParams
from forerun.runtime.model import Model
from references import reference, reference_logits, relative_error

VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "sharded_f32": {"shard": "40KB", "dtype": "float32"},
    "f16": {"dtype": "float16"},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "awkward": {"hidden_size": 60, "intermediate_size": 101, "head_dim": 10, "vocab_size": 263},
    "linear_rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0}},
}
TEXT = (
    "The river rises in the northern hills and runs for 412 kilometres before it meets the sea. "
    "In spring, when the snow melts, it floods the meadows on both banks, and the farmers move "
    "their sheep to higher ground.\n\ndef length(points):\n    return sum(map(distance, points))"
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models(tmp_path, variant):
    make_checkpoint(tmp_path, **VARIANTS[variant])
    tokens = random_tokens(100)
    expected = reference_logits(reference(tmp_path), tokens)
    # bf16 holds these weights exactly, so only the f16 KV (2^-11 a value) differs.
    assert relative_error(logits_of(backend_for(tmp_path, "bf16"), tokens), expected) < 1e-3
    # Each q8 product is off by about 0.8%, and a logit lies behind about ten of them.
    assert relative_error(logits_of(backend_for(tmp_path, "q8"), tokens), expected) < 0.04


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 300})]
)
def test_a_context_of_several_blocks(tmp_path, family, changes):
    make_checkpoint(tmp_path, family, max_position_embeddings=1024, **changes)
    tokens = random_tokens(900)
    expected = reference_logits(reference(tmp_path), tokens)
    assert relative_error(logits_of(backend_for(tmp_path, "bf16"), tokens, 50), expected) < 1e-3


def scale_values(model, factor):
    for layer in model.model.layers:
        for weights in layer.self_attn.v_proj.parameters():
            weights.mul_(factor)
        layer.self_attn.o_proj.weight.div_(factor)


def bias_keys(model):
    """As in Qwen2, in dimensions that RoPE hardly turns."""
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[7::16] = 16


def flatten_attention(model):
    for layer in model.model.layers:
        for weights in layer.self_attn.q_proj.parameters():
            weights.zero_()


@pytest.mark.parametrize(
    "edit",
    [
        partial(scale_values, factor=2.0**30),
        partial(scale_values, factor=2.0**-30),
        bias_keys,
        flatten_attention,
    ],
    ids=["huge values", "tiny values", "large key biases", "equal scores"],
)
def test_integer_attention_holds_what_floats_do(tmp_path, edit):
    make_checkpoint(tmp_path, "qwen2", max_position_embeddings=1024, edit=edit)
    tokens = random_tokens(300) + [5] * 400  # equal values add up without cancelling
    expected = reference_logits(reference(tmp_path), tokens)
    assert relative_error(logits_of(backend_for(tmp_path, "bf16"), tokens, 50), expected) < 1e-3


@pytest.mark.parametrize("head_dim", [10, 32, 80])
def test_quantised_kv(tmp_path, head_dim):
    make_checkpoint(tmp_path, head_dim=head_dim)
    tokens, backend = random_tokens(100), backend_for(tmp_path, "bf16", quantises_kv=True)
    error = relative_error(
        logits_of(backend, tokens), reference_logits(reference(tmp_path), tokens)
    )
    # Each rounding is off by about 0.6%, and a logit lies behind four of them.
    assert 1e-3 < error < 0.024
    # A slot has a byte for each number and four for its scales, or else two for each number.
    numbers = 2 * -(-head_dim // 32) * 32
    sizes = backend.memory.bytes.size, backend_for(tmp_path).memory.bytes.size
    assert sizes[0] * 2 * numbers == sizes[1] * (numbers + 4)


def test_q4_is_the_reference_on_the_same_rounded_weights(tiny):
    backend, model = backend_for(tiny, "q4"), reference(tiny)
    weights = Model.open(tiny).checkpoint.weights(backend.weights.layout.spec)
    for role, tensor in backend.weights.layout.tensors.items():
        if tensor.format is not None:
            rounded = torch.tensor(backend.weights.matrix(role).unpack())
            model.get_parameter(weights.locate(tensor).name).data = rounded
    tokens = random_tokens(100)
    # Only the activations' rounding to eight bits is left.
    assert relative_error(logits_of(backend, tokens), reference_logits(model, tokens)) < 0.03


@pytest.fixture(scope="module")
def small_reference():
    return reference(SMALL), AutoTokenizer.from_pretrained(SMALL)


# Divergence grows as the square of the rounding step: q4's step is 16 times q8's, and at q8 the
# activations' rounding counts as much again. A wrong rotation or head order gives more than 1.
@pytest.mark.parametrize(("precision", "nats"), [("bf16", 1e-5), ("q8", 0.006), ("q4", 0.35)])
def test_the_135m_model(small_reference, precision, nats):
    model, tokenizer = small_reference
    tokens = tokenizer(TEXT).input_ids
    theirs = torch.tensor(reference_logits(model, tokens)).double().log_softmax(1)
    ours = torch.tensor(logits_of(backend_for(SMALL, precision), tokens)).double().log_softmax(1)
    assert (theirs.exp() * (theirs - ours)).sum(1).mean() < nats


def test_a_chat_with_the_135m_model(small_reference):
    model, tokenizer = small_reference
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "¿Qué es 森? 🦉\n\n  Name five rivers."},
    ]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Model.open(SMALL).encoder.encode(messages) == prompt

    options = {"do_sample": False, "max_new_tokens": 24, "repetition_penalty": 1.3}
    expected = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    params = SamplingParams(max_tokens=24, repetition_penalty=1.3)
    answer = LLM(SMALL, precision="bf16").chat(messages, params)
    assert answer.token_ids == expected
    assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)
