"""Qwen's MTP layer and Gemma 4's assistant, against transformers' modules."""

import json
import logging
import shutil

import pytest
import torch

from checkpoints import assert_idle, edit_json, random_tokens, watch_commits
from families import ATTENTION_ERROR
from forerun import LLM, ForerunError, SamplingParams
from forerun.runtime.loaders import own_drafter_loader
from forerun.speculation.runners.draft_runner import each_node
from forerun.speculation.runners.head_runner import HeadRunner
from forerun.weights.packed.layout import PRECISIONS
from loaded import Loaded
from own_drafters import Assistant, Mtp, teach
from references import relative_error

PROMPT = random_tokens(70)  # more than a chunk, and than a window
PARAMS = SamplingParams(max_tokens=12, temperature=1, seed=2, logprobs=1, ignore_eos=True)
GREEDY = SamplingParams(max_tokens=12, temperature=0, frequency_penalty=2, ignore_eos=True)
KINDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gemma4_text", "gemma4_text+experts"]


@pytest.fixture
def pair(checkpoint_of, tmp_path):
    """A target, its drafter in PyTorch, and what `draft` takes for that."""

    def make(family, steps=0):
        target = shutil.copytree(checkpoint_of(family), tmp_path / "target")
        is_gemma = family.startswith("gemma")
        drafter = Assistant(target) if is_gemma else Mtp(target)
        answer = LLM(target, draft="none", precision="bf16").generate(PROMPT, GREEDY).token_ids
        teach(drafter, PROMPT, answer, steps)
        drafter.save(tmp_path / "assistant" if is_gemma else target)
        return target, drafter, tmp_path / "assistant" if is_gemma else "mtp"

    return make


@pytest.mark.parametrize("family", KINDS)
def test_every_row_has_the_references_logits(pair, monkeypatch, family):
    target, reference, draft = pair(family)
    monkeypatch.setattr(own_drafter_loader, "_precision", lambda *_: PRECISIONS["bf16"])
    rows, forward = [], HeadRunner.forward

    def recorded(runner, wanted, segments):
        result = forward(runner, wanted, segments)
        for logits, (one, node) in zip(result.logits, each_node(wanted), strict=True):
            rows.append((list(one.sequence.tokens), one.path(node), logits))
        return result

    monkeypatch.setattr(HeadRunner, "forward", recorded)
    llm = LLM(target, draft=draft, draft_tokens=3, precision="bf16")
    answer = llm.generate(PROMPT, PARAMS)
    assert (
        answer.logprobs
        == LLM(target, draft="none", precision="bf16").generate(PROMPT, PARAMS).logprobs
    )
    assert {len(path) for _, path, _ in rows} == {0, 1, 2}
    with torch.no_grad():
        for text, path, logits in rows[::2]:
            assert (
                relative_error(logits, reference.logits(text, path).numpy()) < 2 * ATTENTION_ERROR
            )


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_one_that_knows_the_answer_is_always_accepted(pair, family):
    target, _, draft = pair(family, steps=25)
    llm = LLM(target, draft=draft, draft_tokens=1, precision="bf16")
    for _ in range(2):  # the second time from a checkpoint
        stats = llm.generate(PROMPT, GREEDY).stats
        assert stats.accepted_tokens == stats.drafted_tokens == 5
    assert stats.cached_tokens

    llm = Loaded(target, draft=["lookup", draft], precision="bf16")
    kept, prompts = watch_commits(llm.target), [PROMPT, PROMPT[:9], PROMPT[:40]]
    long = SamplingParams(max_tokens=60, temperature=0.5, seed=0, logprobs=1, ignore_eos=True)
    plain = LLM(target, draft="none", precision="bf16").generate(prompts, long)
    assert [one.logprobs for one in llm.generate(prompts, long)] == [one.logprobs for one in plain]
    assert any(len(path) > 1 for path in kept[3:])
    assert_idle(llm.engine)


def test_auto_takes_the_checkpoints_own_layer_if_it_is_there(
    pair, checkpoint_of, monkeypatch, caplog
):
    monkeypatch.setattr("forerun.runtime.drafters.offers._LAYER_BYTES", 1e9)
    target, _, _ = pair("qwen3_5_text")
    with caplog.at_level(logging.INFO, "forerun"):
        assert Loaded(target).runtime.drafters.labels(Loaded(target).runtime.config.drafters) == [
            "lookup + mtp"
        ]
    assert "drafting with mtp: it is the model's own" in caplog.text
    assert not Loaded(checkpoint_of("qwen3_5_text")).runtime.drafters.backends()


def test_a_folder_named_mtp_is_still_a_folder(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny, tmp_path / "mtp")
    monkeypatch.chdir(tmp_path)
    assert LLM(tiny, draft="mtp", draft_tokens=2).generate(PROMPT, GREEDY).stats.accepted_tokens


def test_one_that_does_not_fit_is_refused(pair, checkpoint_of, tiny):
    target, _, assistant = pair("gemma4_text")
    for model, draft, reason in [
        (tiny, assistant, "reads the KV of Gemma 4, not of llama"),
        (tiny, "mtp", "hold no layer for multi-token prediction"),
        (checkpoint_of("qwen3_5_text"), "mtp", "hold no layer for multi-token prediction"),
        (assistant, "none", "is an assistant, which can only draft"),
    ]:
        with pytest.raises(ForerunError, match=reason):
            LLM(model, draft=draft)
    text = json.loads((assistant / "config.json").read_text())["text_config"]
    for changes, reason in [
        ({"backbone_hidden_size": 32}, "states of 32 values, not 64"),
        ({"backbone_hidden_size": 64, "text_config": text | {"head_dim": 8}}, "layer 0 reads KV"),
    ]:
        edit_json(assistant / "config.json", **changes)
        with pytest.raises(ForerunError, match=reason):
            LLM(target, draft=assistant)
