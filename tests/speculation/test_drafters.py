"""Lookup, `self`, and drafters that users write."""

import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import forerun
from checkpoints import SMALL, assert_idle, random_tokens
from forerun import LLM, Drafter, ForerunError, Proposal, SamplingParams
from forerun.speculation.draft import Draft, TokenSequence
from forerun.speculation.proposers.lookup import LookupProposer
from loaded import Loaded

PARAMS = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=1)


def looked_up(tokens, prediction=(), depth=4):
    draft = Draft(
        TokenSequence(0, list(tokens), len(tokens), None, frozenset(), prediction), depth, depth
    )
    LookupProposer().chain([draft])
    return draft.tokens[1:]


def test_lookup_prefers_the_longest_match_and_follows_loops():
    assert looked_up([1, 2, 3, 7, 8, 9, 9, 5, 3, 6, 1, 2, 3]) == [7, 8, 9, 9]
    assert looked_up([5, 1, 2, 1, 2], depth=5) == [1, 2, 1, 2, 1]
    assert looked_up([1, 2, 3]) == []
    assert looked_up([9], prediction=[4, 5]) == [4, 5]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60))
def test_lookup_finds_a_longest_short_match(tokens):
    def match(place):
        pairs = zip(tokens[:place][::-1], tokens[::-1], strict=False)
        return min(len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))), 3)

    longest = max(map(match, range(len(tokens))))
    wanted = {tokens[place] for place in range(len(tokens)) if match(place) == longest > 0}
    guess = looked_up(tokens, depth=1)
    assert set(guess) <= wanted
    assert bool(guess) == bool(wanted)


def test_lookup_keeps_nothing_from_an_earlier_request():
    def second(llm):
        answer = llm.generate("x y " * 6, PARAMS, raw=True)
        return answer.token_ids, answer.stats.drafted_tokens, answer.stats.accepted_tokens

    used, fresh = (LLM(SMALL, draft="lookup", draft_tokens=4) for _ in range(2))
    assert used.generate("a b c " * 40, PARAMS, raw=True).stats.accepted_tokens > 0
    assert second(used) == second(fresh)


def test_a_prediction_changes_the_passes_and_not_the_answer():
    llm = LLM(SMALL, draft="lookup", draft_tokens=8)
    plain = llm.generate("Why is the sky blue?", PARAMS)
    for prediction, most_passes in [(plain.text, 6), ("Nothing like it. " * 9999, 30)]:
        params = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=1, prediction=prediction)
        answer = llm.generate("Why is the sky blue?", params)
        assert answer.logprobs == plain.logprobs
        assert answer.stats.target_passes <= most_passes


@given(st.integers(1, 200), st.sampled_from([None, 1, 8]), st.sampled_from([0, 1]))
def test_drafting_in_the_targets_own_kv_changes_nothing(tiny, length, k, temperature):
    params = SamplingParams(max_tokens=40, logprobs=1, temperature=temperature, seed=1)
    prompts = [random_tokens(length), random_tokens(7)]
    llm = Loaded(tiny, precision="bf16", draft="self", draft_tokens=k or "auto")
    plain = LLM(tiny, precision="bf16", draft=None).generate(prompts, params)
    answers = llm.generate(prompts, params)
    assert [answer.logprobs for answer in answers] == [answer.logprobs for answer in plain]
    assert sum(answer.stats.drafted_tokens for answer in answers) > 0
    assert_idle(llm.engine)


def test_a_model_drafts_for_itself_at_q4(tiny):
    answer = LLM(tiny, precision="bf16", draft="self", draft_tokens=3).generate("Hi", PARAMS)
    assert (
        answer.logprobs == LLM(tiny, precision="bf16", draft=None).generate("Hi", PARAMS).logprobs
    )
    assert 0 < answer.stats.accepted_tokens < answer.stats.drafted_tokens
    with pytest.raises(ForerunError, match="--precision bf16"):
        LLM(tiny, precision="q4", draft="self")


class Calling(Drafter):
    def __init__(self, answer):
        self.answer, self.heard = answer, []

    def propose(self, requests):
        self.heard += requests
        return self.answer(requests)

    def commit(self, request_id, tokens):
        self.heard.append(list(tokens))

    def finish(self, request_id):
        self.heard.append(request_id)


def each(answer):
    return lambda requests: [answer] * len(requests)


@pytest.fixture(scope="module")
def plain(tiny):
    return LLM(tiny, draft="none").generate([1, 2, 3], PARAMS)


@pytest.mark.parametrize("k", ["auto", 3])
@pytest.mark.parametrize(
    "answer",
    [
        lambda requests: 1 / 0,
        lambda requests: None,
        lambda requests: [],
        lambda requests: itertools.repeat([1]),
        lambda requests: requests[0].tokens.append(5),
        *map(each, ["text", [258], [-1], [1.5], [None], [10**30], None, np.ones((2, 2), int)]),
        each(Proposal([1, 2], parents=[1, 0])),
        each(Proposal([1, 2], parents=[-1])),
        each(Proposal([1, 2], chances=[float("nan"), 7])),
    ],
)
def test_nonsense_is_reported_once_and_changes_nothing(tiny, plain, caplog, k, answer):
    llm = Loaded(tiny, draft=Calling(answer), draft_tokens=k)
    assert llm.generate([1, 2, 3], PARAMS).logprobs == plain.logprobs
    assert caplog.text.count("the drafter Calling failed") == 1
    assert_idle(llm.engine)


@given(st.data(), st.sampled_from(["auto", 5]), st.sampled_from(["coupled", "rejection"]))
def test_any_tree_changes_nothing(tiny, plain, data, k, verify):
    size = data.draw(st.integers(0, 40))
    parents = [data.draw(st.integers(-1, index - 1)) for index in range(size)]
    right = data.draw(st.lists(st.booleans(), min_size=size, max_size=size))

    def answer(requests):
        coming, depths = plain.token_ids[len(requests[0].tokens) - 3 :] + [0] * 40, {-1: -1}
        for index, parent in enumerate(parents):
            depths[index] = depths[parent] + 1
        tokens = [coming[depths[index]] if right[index] else index for index in range(size)]
        return [Proposal(tokens, parents, [0.9] * size)]

    llm = Loaded(tiny, draft=Calling(answer), draft_tokens=k, verify=verify)
    found = llm.generate([1, 2, 3], PARAMS)
    assert found.logprobs == plain.logprobs
    assert bool(found.stats.drafted_tokens) == bool(size)


def test_an_endless_proposal_is_cut(tiny, plain):
    llm = LLM(tiny, draft=Calling(each(itertools.repeat(7))), draft_tokens=64)
    assert llm.generate([1, 2, 3], PARAMS).logprobs == plain.logprobs


def test_a_drafter_hears_every_token_and_the_end(tiny, plain):
    drafter = Calling(lambda requests: [plain.token_ids[len(requests[0].tokens) - 3 :]])
    chunks = list(LLM(tiny, draft=drafter, draft_tokens=4).stream([1, 2, 3], PARAMS))
    first, *_, finished = drafter.heard
    assert (first.tokens, first.prompt_length) == ((1, 2, 3, plain.token_ids[0]), 3)
    committed = [token for event in drafter.heard if isinstance(event, list) for token in event]
    assert (committed, finished) == (plain.token_ids[1:], first.id)
    assert [chunk.origin for chunk in chunks[:6]] == ["target", *["Calling"] * 4, "target"]


def test_the_documented_drafter_runs_and_is_accepted(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    [example] = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "Drafter" in code
    ]
    (tmp_path / "example.py").write_text(example)
    monkeypatch.setattr(
        forerun, "LLM", lambda **options: LLM(SMALL, draft_tokens=8, **options), raising=False
    )
    assert runpy.run_path(str(tmp_path / "example.py"))["answer"].stats.accepted_tokens > 0
