"""Each native family against transformers, and with speculation on and off."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from checkpoints import backend_for, logits_of, make_checkpoint, random_tokens
from families import ALL_FAMILIES, ATTENTION_ERROR, LONGROPE
from forerun import LLM, Drafter, Proposal, SamplingParams
from forerun.models.spec import read_spec
from loaded import Loaded
from references import reference, reference_logits, relative_error

TOKENS = random_tokens(100)
SEEDED = SamplingParams(max_tokens=90, temperature=1, seed=1, logprobs=1, ignore_eos=True)


def error_of(folder, expected):
    return relative_error(logits_of(backend_for(folder, "bf16"), TOKENS), expected)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_logits_agree_with_transformers(checkpoint_of, family):
    folder = checkpoint_of(family)
    assert error_of(folder, reference_logits(reference(folder), TOKENS)) < ATTENTION_ERROR


class Branching(Drafter):
    """Hides the true tokens on a side branch, and gets the last one wrong."""

    def __init__(self, answer):
        self.answer = answer

    def propose(self, requests):
        return [self.tree(len(one.tokens) - one.prompt_length) for one in requests]

    def tree(self, place):
        true = [*self.answer[place : place + 5], 0]
        tokens = [token for right in true for token in ((right + 1) % 256, right)]
        return Proposal(
            tokens, [index // 2 * 2 - 1 for index in range(len(tokens))], [0.99] * len(tokens)
        )


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_speculation_changes_nothing_even_past_a_window(checkpoint_of, tiny, family):
    folder = checkpoint_of(family)
    alone = LLM(folder, draft="none")
    plain = alone.generate(TOKENS[:6], SEEDED)
    for draft in ("self", tiny):
        llm = LLM(folder, draft=draft, draft_tokens=4)
        for seed in range(1, 9):  # until a guess has been refused, which `self` may go without
            params = dataclasses.replace(SEEDED, seed=seed)
            answer = llm.generate(TOKENS[:6], params)
            assert answer.logprobs == alone.generate(TOKENS[:6], params).logprobs
            if answer.stats.acceptance < 1:
                break
        assert answer.stats.accepted_tokens < answer.stats.drafted_tokens

    llm = Loaded(folder, draft=Branching(plain.token_ids), cost=lambda rows: 1)
    llm.generate(TOKENS, SamplingParams(max_tokens=1))  # a prefill shows that rows are free
    answer = llm.generate(TOKENS[:6], SEEDED)
    assert answer.logprobs == plain.logprobs
    assert answer.stats.tokens_per_pass > 3


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_row_does_not_depend_on_its_chunk(checkpoint_of, family):
    backend = backend_for(checkpoint_of(family))
    whole = logits_of(backend, TOKENS)
    assert all(np.array_equal(logits_of(backend, TOKENS, chunk), whole) for chunk in (1, 7, 33))


@pytest.mark.parametrize(
    ("family", "older"),
    [
        (
            "gemma3_text",
            {
                "rope_theta": 2000.0,
                "rope_local_base_freq": 100.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        (
            "qwen2",
            {
                "rope_theta": 500,
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4,
                    "original_max_position_embeddings": 64,
                },
            },
        ),
        (
            "phi3",
            {
                "rope_theta": 500,
                "partial_rotary_factor": 0.75,
                "rope_scaling": {
                    "type": "su",
                    **{k: v for k, v in LONGROPE.items() if isinstance(v, list)},
                },
            },
        ),
        ("smollm3", {}),
    ],
)
def test_older_and_sparser_configs_mean_the_same(checkpoint_of, family, older):
    config = json.loads((checkpoint_of(family) / "config.json").read_text("utf-8"))
    newer_keys = ("rope_parameters", "layer_types", "no_rope_layers")
    sparse = {key: value for key, value in config.items() if key not in newer_keys}
    assert read_spec(sparse | older) == read_spec(config)


def test_a_short_context_gets_phi3s_short_factors(checkpoint_of):
    folder = checkpoint_of("phi3")
    expected = reference_logits(reference(folder), TOKENS[:60])
    errors = [
        relative_error(
            logits_of(Loaded(folder, precision="bf16", context=size).target, TOKENS[:60]),
            expected,
        )
        for size in (128, 129)
    ]
    assert errors[0] < ATTENTION_ERROR < 0.05 < errors[1]


def test_the_text_model_within_a_gemma_that_sees_images(checkpoint_of, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(checkpoint_of("gemma3_text"), tmp_path / "model")
    expected = reference_logits(reference(folder), TOKENS)
    tensors = {f"language_model.{k}": v for k, v in load_file(folder / "model.safetensors").items()}
    save_file(tensors, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text("utf-8"))
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    assert error_of(folder, expected) < ATTENTION_ERROR


def test_a_drafter_may_differ_in_padding_and_markers(tiny, tmp_path):
    folder = make_checkpoint(tmp_path, vocab_size=300)
    definition = (
        (folder / "tokenizer.json").read_text("utf-8").replace("<|im_start|>", "<|reserved|>")
    )
    (folder / "tokenizer.json").write_text(definition)
    for target, draft in ((tiny, folder), (folder, tiny)):
        answer = LLM(target, draft=draft, draft_tokens=3).generate(TOKENS, SEEDED)
        assert answer.logprobs == LLM(target, draft="none").generate(TOKENS, SEEDED).logprobs
