"""The same tokens and logprobs with speculation on and off, through the public API."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import (
    FORMATS,
    MEDIUM,
    assert_idle,
    has_side_branch,
    make_checkpoint,
    random_tokens,
    watch_commits,
)
from forerun import LLM, SamplingParams
from loaded import Loaded
from outcomes import any_params, outcome


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("lengths", [st.just("auto"), st.integers(1, 8)], ids=["auto", "fixed"])
def test_any_request(tiny, tiny_sibling, precision, lengths):
    accepted = []

    @settings(max_examples=20)
    @given(any_params, st.integers(1, 90), lengths, st.integers(1, 3))
    def compare(params, length, k, threads):
        prompt = random_tokens(length, length)
        plain = LLM(tiny, draft="none", precision=precision).generate(prompt, params)
        drafts = ["lookup", tiny_sibling]
        llm = Loaded(tiny, draft=drafts, draft_tokens=k, precision=precision, threads=threads)
        answer = llm.generate(prompt, params)
        assert outcome(answer) == outcome(plain)
        assert_idle(llm.engine)
        accepted.append(answer.stats.accepted_tokens)

    compare()
    assert sum(accepted) > len(accepted)


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_trees_with_side_branches(tiny, tiny_sibling, precision, temperature):
    params = SamplingParams(
        max_tokens=150, temperature=temperature, seed=1, ignore_eos=True, logprobs=2
    )
    llm = Loaded(tiny, draft=["lookup", tiny_sibling], precision=precision)
    kept = watch_commits(llm.target)
    plain = LLM(tiny, draft="none", precision=precision).generate("Hello", params)
    assert outcome(llm.generate("Hello", params)) == outcome(plain)
    assert any(map(has_side_branch, kept))


def test_the_sibling_is_both_accepted_and_refused(tiny, tiny_sibling):
    llm = LLM(tiny, draft=tiny_sibling, draft_tokens=2)
    stats = llm.generate([1, 2, 3], SamplingParams(max_tokens=100, ignore_eos=True)).stats
    assert 0.1 < stats.acceptance < 0.9
    assert stats.target_passes + stats.accepted_tokens == stats.completion_tokens == 100


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_perfect_draft_is_always_accepted(tiny, temperature):
    params = SamplingParams(
        max_tokens=41, temperature=temperature, top_p=0.9, frequency_penalty=1, ignore_eos=True
    )
    stats = LLM(tiny, draft=tiny, draft_tokens=4).generate([1, 2, 3], params).stats
    assert (stats.target_passes, stats.drafted_tokens, stats.accepted_tokens) == (9, 32, 32)


@pytest.mark.parametrize("precision", FORMATS)
def test_the_360m_model_drafted_by_the_135m(precision):
    requests = [
        SamplingParams(max_tokens=16, logprobs=2),
        SamplingParams(max_tokens=16, logprobs=2, temperature=0.8, seed=3),
    ]
    prompts = ["Name five rivers."] * 2
    plain = LLM(MEDIUM, draft="none", precision=precision).generate(prompts, requests)
    llm = Loaded(MEDIUM, draft_tokens=1, precision=precision)
    for k in [None, *range(1, 9)]:
        llm.set_length(k)
        answers = llm.generate(prompts, requests)
        assert list(map(outcome, answers)) == list(map(outcome, plain))
        assert answers[0].stats.accepted_tokens > 0


def test_a_seed_gives_one_text_alone_and_beside_others(tiny, tiny_sibling):
    llm = LLM(tiny, draft=tiny_sibling, draft_tokens=4)

    def seeded(seed):
        return SamplingParams(temperature=1, seed=seed, max_tokens=40, ignore_eos=True)

    first = llm.generate("Hello", seeded(11)).token_ids
    assert llm.generate("Hello", seeded(11)).token_ids == first
    batch = llm.generate(["a", "Hello", "b" * 70, "c"], [seeded(s) for s in (1, 11, 2, 3)])
    assert batch[1].token_ids == first
    assert llm.generate("Hello", seeded(12)).token_ids != first
    unseeded = [answer.token_ids for answer in llm.generate(["Hello"] * 2, seeded(None))]
    assert unseeded[0] != unseeded[1]


def test_threads_share_one_llm(tiny, tiny_sibling):
    llm, params = LLM(tiny, draft=tiny_sibling, draft_tokens=3), SamplingParams(max_tokens=60)
    prompts = [random_tokens(5 + 9 * seed, seed) for seed in range(12)]
    expected = [llm.generate(prompt, params).token_ids for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        streamed = pool.map(lambda one: [c.token_id for c in llm.stream(one, params)], prompts)
        assert list(streamed) == expected
    assert_idle(llm._driver.engine)


@pytest.mark.parametrize("verify", ["coupled", "rejection"])
@pytest.mark.parametrize(("target_size", "draft_size"), [(264, 272), (272, 264)])
def test_vocabularies_that_differ_by_padding(tmp_path, verify, target_size, draft_size):
    def favour_padding(model):
        model.lm_head.weight[-2] *= 8
        model.lm_head.weight[-1] = -model.lm_head.weight[-2]

    target = make_checkpoint(tmp_path / "target", vocab_size=target_size, edit=favour_padding)
    draft = make_checkpoint(tmp_path / "draft", vocab_size=draft_size, edit=favour_padding)
    params = SamplingParams(max_tokens=30, ignore_eos=True, repetition_penalty=1.1)
    plain = LLM(target, draft="none").generate("Hello", params)
    assert max(plain.token_ids) >= target_size - 2
    llm = LLM(target, draft=draft, draft_tokens=4, verify=verify)
    assert outcome(llm.generate("Hello", params)) == outcome(plain)
    sampled = llm.generate("Hello", SamplingParams(max_tokens=30, ignore_eos=True, temperature=1))
    assert max(sampled.token_ids) < target_size


def test_a_drafter_with_two_ids_swapped_guesses_text(tiny, tmp_path):
    draft = shutil.copytree(tiny, tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text("utf-8"))
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    answer = LLM(tiny, draft=draft, draft_tokens=3).generate("a bad cab", params)
    assert outcome(answer) == outcome(LLM(tiny, draft="none").generate("a bad cab", params))


@pytest.mark.parametrize("length", range(27, 32))
def test_the_end_of_the_context(tiny, length):
    prompt, params = random_tokens(length), SamplingParams(ignore_eos=True)
    plain = LLM(tiny, draft="none", context=32).generate(prompt, params)
    assert (len(plain.token_ids), plain.finish_reason) == (32 - length, "length")
    llm = LLM(tiny, draft=tiny, draft_tokens=4, context=32)
    assert outcome(llm.generate(prompt, params)) == outcome(plain)


@pytest.mark.parametrize(("length", "drafts"), [(12, True), (20, False)])
def test_a_drafter_with_a_shorter_context(tiny, tmp_path, length, drafts):
    draft = make_checkpoint(tmp_path, max_position_embeddings=16)
    prompt, params = random_tokens(length), SamplingParams(max_tokens=30, ignore_eos=True)
    answer = LLM(tiny, draft=draft, draft_tokens=4, context=64).generate(prompt, params)
    assert outcome(answer) == outcome(LLM(tiny, draft="none").generate(prompt, params))
    assert (answer.stats.drafted_tokens > 0) == drafts


@pytest.mark.parametrize("draft", ["self", "sibling"])
def test_quantised_kv(tiny, tiny_sibling, draft):
    prompt = random_tokens(70)
    params = SamplingParams(max_tokens=60, temperature=1, seed=3, logprobs=2, ignore_eos=True)
    plain = outcome(LLM(tiny, draft="none", kv_precision="q8").generate(prompt, params))
    assert plain != outcome(LLM(tiny, draft="none").generate(prompt, params))
    drafter = tiny_sibling if draft == "sibling" else draft
    llm = LLM(tiny, draft=drafter, draft_tokens=4, kv_precision="q8")
    first, again = (llm.generate(prompt, params) for _ in range(2))
    assert outcome(first) == outcome(again) == plain
    assert first.stats.accepted_tokens
    assert again.stats.cached_tokens
