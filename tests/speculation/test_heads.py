"""Heads against the speculators package, and within the engine."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checkpoints import (
    assert_idle,
    edit_json,
    has_side_branch,
    make_checkpoint,
    random_tokens,
    read,
    watch_commits,
)
from forerun import LLM, ForerunError, SamplingParams
from forerun.cli.app import run
from forerun.kv.hidden_states import Span
from forerun.runtime.drafters import eagle3_head
from forerun.weights.packed.layout import PRECISIONS
from gguf_files import write_gguf
from heads import SLIDING, TAPS, as_specforge, edit_tensors, make_head, watch
from loaded import Loaded
from outcomes import any_params, outcome
from references import Reference

BACKENDS = {"native": {"precision": "bf16"}, "torch": {"backend": "torch"}}
GREEDY = SamplingParams(max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return make_head(tmp_path_factory.mktemp("head"))


@pytest.fixture
def unrounded(monkeypatch):
    monkeypatch.setattr(eagle3_head, "_HEAD_PRECISION", PRECISIONS["bf16"])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"outputs": 258, "norm_before_residual": True, "norm_before_fc": True},
        {"fc_norm": True, "norm_output": True, "taps": (7, 0, 3, 5)},
        {"outputs": 258, "norm_before_fc": True, "taps": (4, 6, 8)},
        {"layer": {"model_type": "qwen3"}},
        {"layer": {"attention_bias": True, **SLIDING, "sliding_window": 10}},
    ],
    ids=["plain", "norms before", "norms after", "last layer", "qwen3", "bias and window"],
)
def test_logits_agree_with_speculators(deep, tmp_path, unrounded, backend, options):
    head = make_head(tmp_path, **{"taps": (2, 4, 5)} | options)
    llm = Loaded(deep, draft=head, draft_tokens=3, **BACKENDS[backend])
    seen, reference = watch(llm), Reference(deep, head)
    llm.generate(random_tokens(72), GREEDY)
    assert {len(path) for _, path, _ in seen} == {0, 1, 2}
    if "sliding_window" in options.get("layer", ()):  # the reference slides none in deeper steps
        seen = [one for one in seen if not one[1]]
    assert max(reference.error(*one) for one in seen) < (5e-3 if backend == "native" else 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_trees_batches_and_cached_prefixes_agree_too(deep, tmp_path, unrounded, backend):
    """The head knows only the four tokens that the target may say, so branches are often right."""
    head = make_head(tmp_path, outputs=4, taps=(2, 4, 5))
    ids = load_file(head / "model.safetensors")["t2d"].nonzero().flatten().tolist()
    params = SamplingParams(max_tokens=24, temperature=3, seed=2, logit_bias=dict.fromkeys(ids, 90))
    llm = Loaded(deep, draft=head, **BACKENDS[backend])
    seen, kept = watch(llm), watch_commits(llm.target)
    opening = random_tokens(40)
    for turn in range(2):
        answers = llm.generate([opening + random_tokens(3, 2 * turn + n) for n in (1, 2)], params)
    assert all(answer.stats.cached_tokens >= 40 for answer in answers)
    assert any(map(has_side_branch, kept))
    assert max(len(path) for _, path, _ in seen) >= 2
    reference = Reference(deep, head)
    assert max(reference.error(*one) for one in seen[::3]) < 0.02
    assert_idle(llm.engine)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("named_taps", [True, False])
def test_specforge_layout_with_the_targets_embedding(
    deep, tmp_path, unrounded, backend, named_taps
):
    head = make_head(tmp_path / "one", taps=(1, 3, 6) if named_taps else (2, 4, 5))
    embedding = load_file(deep / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(head, lambda tensors: tensors.update({"embed_tokens.weight": embedding}))
    forged = as_specforge(head, tmp_path / "other", named_taps)
    llm = Loaded(deep, draft=forged, draft_tokens=2, **BACKENDS[backend])
    seen, reference = watch(llm), Reference(deep, head)
    llm.generate(random_tokens(9), GREEDY)
    assert max(reference.error(*one) for one in seen) < 5e-3


@pytest.mark.parametrize("lengths", [st.just("auto"), st.integers(1, 6)], ids=["auto", "fixed"])
def test_the_output_is_that_of_plain_decoding(tiny, head, lengths):
    checked = []

    @settings(max_examples=15)
    @given(any_params, st.integers(1, 250), lengths, st.booleans())
    def compare(params, length, k, looks_up):
        prompts = [random_tokens(length, length), random_tokens(length // 2 + 1, length)]
        llm = Loaded(tiny, draft=["lookup"] * looks_up + [head], draft_tokens=k)
        plain = LLM(tiny, draft="none").generate(prompts, params)
        assert list(map(outcome, llm.generate(prompts, params))) == list(map(outcome, plain))
        assert_idle(llm.engine)
        checked.append(llm.engine.counts.drafted_by[head.name])

    compare()
    assert sum(checked) > len(checked)


@pytest.mark.parametrize(
    ("layer", "options"),
    [({"max_position_embeddings": 24}, {}), (SLIDING, {}), ({}, {"memory": "700KB"})],
    ids=["short context", "window", "preemption"],
)
def test_a_head_goes_on_guessing_when_it_is_cramped(tiny, tmp_path, layer, options):
    prompts = [random_tokens(40, seed) for seed in range(4)]
    params = SamplingParams(max_tokens=120, ignore_eos=True)
    llm = Loaded(
        tiny, draft=make_head(tmp_path, layer=layer), draft_tokens=2, context=256, **options
    )
    answers, plain = (
        llm.generate(prompts, params),
        LLM(tiny, draft="none").generate(prompts, params),
    )
    assert list(map(outcome, answers)) == list(map(outcome, plain))
    assert all(one.stats.drafted_tokens > 1.5 * one.stats.target_passes for one in answers)
    assert bool(llm.engine.state().preemptions) == bool(options)
    assert_idle(llm.engine)


@pytest.mark.parametrize("family", ["gpt2", "bloom", "gemma3_text"])
def test_other_targets_give_transformers_hidden_states(head, tmp_path, family):
    target = make_checkpoint(tmp_path, family, head_dim=16)
    prompt, options = random_tokens(70), {"precision": "bf16"} if "gemma" in family else {}
    llm = Loaded(target, draft=head, draft_tokens=3, **options)
    assert (
        llm.generate(prompt, GREEDY).text
        == LLM(target, draft="none", **options).generate(prompt, GREEDY).text
    )
    states = llm.target.kv.hidden.subscribe([0, 1, 2])
    read(llm.target, "new", prompt, 70)
    network = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    expected = torch.cat(
        network(torch.tensor([prompt]), output_hidden_states=True).hidden_states, 2
    )
    error = np.asarray(states.read([Span("new", range(70))])) - expected[0].detach().numpy()
    assert error.std() < 2e-3 * expected.std()


def test_a_head_borrows_the_embedding_of_a_gguf_file(deep, tmp_path):
    forged = as_specforge(make_head(tmp_path / "one"), tmp_path / "other", named_taps=False)
    logits = []
    for target in (deep, write_gguf(deep, tmp_path / "deep.gguf")):
        llm = Loaded(target, draft=forged, draft_tokens=1, precision="bf16")
        seen = watch(llm)
        llm.generate(random_tokens(9), GREEDY)
        logits.append([row for *_, row in seen])
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_rare_tokens_are_scored_only_near_the_text(tiny, tmp_path):
    head, prompt, logits = make_head(tmp_path, outputs=258), [3, 250, 7], []
    for listed in ([], list(range(100, 140))):
        (head / "frequent_tokens.json").write_text(json.dumps({"tokens": listed}))
        llm = Loaded(tiny, draft=head, draft_tokens=1)
        seen = watch(llm)
        llm.generate(prompt, GREEDY)
        logits.append(seen[0][2])
    scored = np.isfinite(logits[1])
    assert scored[[*listed, *seen[0][0]]].all()
    assert scored.sum() <= 5 * 32
    assert (logits[1][scored] == logits[0][scored]).all()


def test_check_judges_a_head_beside_a_model(tiny, tiny_sibling, head, capsys):
    flags = ["--draft", str(head), "--draft", str(tiny_sibling), "--max-tokens=12", "--json"]
    (head.parent / "prompts.txt").write_text("One\nTwo\n")
    assert (
        run(["check", "-m", str(tiny), "--prompts", str(head.parent / "prompts.txt"), *flags]) == 0
    )
    found = {one["draft"]: one for one in json.loads(capsys.readouterr().out)["drafters"]}
    assert found[head.name]["acceptance"] < 0.2 < found[tiny_sibling.name]["acceptance"]


def without(name):
    return lambda head: edit_tensors(head, lambda tensors: tensors.pop(name))


def spoiled(name, value):
    return lambda head: edit_tensors(head, lambda tensors: tensors[name].fill_(value))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("options", "damage", "reason"),
    [
        ({"layer": {"hidden_size": 32}}, None, "states of 32 values, not 64"),
        ({"layer": {"vocab_size": 300}}, None, "knows 300 tokens, not 258"),
        ({"taps": (0, 1, 3)}, None, "reads layer 3"),
        ({"taps": (0, 1, -1)}, None, TAPS),
        ({"layer": {"num_hidden_layers": 2}}, None, "more than one layer"),
        ({"layer": {"model_type": "gpt2"}}, None, "layer type 'gpt2'"),
        ({"speculators_model_type": "peagle"}, None, "speculator 'peagle'"),
        ({"norm_output": "yes"}, None, "true or false"),
        ({"transformer_layer_config": 3}, None, "an object"),
        ({}, lambda head: edit_json(head / "config.json", **{TAPS: [0, 1]}), "fc.weight has the"),
        ({}, without("layers.0.hidden_norm.weight"), "hidden_norm.weight is missing"),
        ({}, lambda head: (head / "frequent_tokens.json").write_text('{"tokens": 1}'), "list of"),
        ({}, without("d2t"), "d2t is missing"),
        ({}, spoiled("d2t", 100), "outside the vocabulary"),
        ({}, spoiled("fc.weight", float("nan")), "NaN"),
        ({}, lambda head: (head / "model.safetensors").write_bytes(b"\x80\x04"), "damaged"),
    ],
)
def test_a_head_that_cannot_fit_is_refused(tiny, tmp_path, backend, options, damage, reason):
    make_head(tmp_path, **options)
    if damage:
        damage(tmp_path)
    with pytest.raises(ForerunError, match=reason):
        LLM(tiny, draft=tmp_path, **BACKENDS[backend])


def test_a_head_is_no_target(head):
    with pytest.raises(ForerunError, match="give it to --draft"):
        LLM(head)
