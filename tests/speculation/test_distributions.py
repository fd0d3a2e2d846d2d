"""Both verifiers give the target's distribution, and the tests notice a rule that does not."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers.generation import logits_process as processors

from forerun import SamplingParams
from forerun.backends import host_result
from forerun.backends.host_result import HostResult, accept_or_resample
from forerun.sampling.sampler import Sampler
from forerun.speculation.proposers.lookup import LookupProposer
from forerun.speculation.verifiers import VERIFIERS
from scripted import Scripted, ScriptedBackend, chances, flat_to_three

RISING, FALLING, UNIFORM = (
    chances(0.1, 0.2, 0.3, 0.4),
    chances(0.4, 0.3, 0.2, 0.1),
    chances(*[1] * 4),
)
both_verifiers = pytest.mark.parametrize("verify", VERIFIERS)


@both_verifiers
@pytest.mark.parametrize(
    ("draft", "options", "expected"),
    [
        (FALLING, {"top_k": 2}, [0, 0, 3 / 7, 4 / 7]),
        (chances(0, 0, 0, 1), {}, [0.1, 0.2, 0.3, 0.4]),
        (UNIFORM, {"min_p": 0.4}, [0, 2 / 9, 3 / 9, 4 / 9]),
        (UNIFORM, {"logit_bias": {3: -100}}, [1 / 6, 2 / 6, 3 / 6, 0]),
        (FALLING, {"top_p": 0.65, "temperature": 0.5}, [0, 0, 9 / 25, 16 / 25]),
    ],
)
def test_frequencies_at_every_place_in_a_block(verify, draft, options, expected):
    model = Scripted(RISING, draft, verify=verify)
    options = {"temperature": 1, "max_tokens": 10} | options
    answers = model.driver.outcomes(model.request(seed=seed, **options) for seed in range(2000))
    tokens = np.array([answer.token_ids for answer in answers])
    overall = np.bincount(tokens.ravel(), minlength=4) / tokens.size
    assert np.abs(overall - expected).max() < 0.015
    assert (overall == 0).tolist() == [chance == 0 for chance in expected]
    for place in tokens.T:  # four standard errors
        assert np.abs(np.bincount(place, minlength=4) / len(place) - expected).max() < 0.045


P = np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.3, 0.5, 0.2]])
Q = np.array([[0.2, 0.3, 0.5], [0.5, 0.3, 0.2], [0.3, 0.6, 0.1]])


def markov(table):
    return lambda text: np.log(table[text[-1]])


def sequence_p_value(model, count=5000, batched=True):
    options = [{"temperature": 1, "max_tokens": 4, "seed": seed} for seed in range(count)]
    if batched:
        answers = model.driver.outcomes(model.request(**one) for one in options)
    else:
        answers = (model.run(**one) for one in options)
    counts = Counter(tuple(answer.token_ids) for answer in answers)
    sequences = list(itertools.product(range(3), repeat=4))
    expected = [count * P[(0, *one[:-1]), one].prod() for one in sequences]
    return chisquare([counts[one] for one in sequences], expected).pvalue


def redraws_from_p(p, guess, q, uniform):
    return guess if uniform() * q[guess] < p[guess] else host_result._pick(p, uniform())


@both_verifiers
@pytest.mark.parametrize("k", [4, None])
def test_whole_sequences(verify, k):
    """With the controller on, lookup's guesses are merged in and the tree is pruned."""
    target = ScriptedBackend(markov(P), cost=flat_to_three)
    model = Scripted(target, markov(Q), k, verify, proposers=[LookupProposer()])
    # In a full batch the controller would rightly stop drafting.
    assert sequence_p_value(model, batched=k is not None) > 0.001
    assert sum(map(len, model.draft.passes)) > 4000
    assert model.engine.counts.accepted_by["model"] > 1000


def test_whole_sequences_expose_a_rule_without_the_correction(monkeypatch):
    model = Scripted(markov(P), markov(Q), verify="rejection")
    monkeypatch.setattr(host_result, "accept_or_resample", redraws_from_p)
    assert sequence_p_value(model, 1000) < 1e-9


def enumerated(rule, p, q, steps=600):
    """The rule's output over every guess and an even grid of its acceptance draw."""
    total = np.zeros(len(p))
    for guess, step in itertools.product(range(len(p)), range(steps)):
        result = rule(p, guess, q, lambda step=step: (step + 0.5) / steps)
        total += q[guess] / steps * (np.eye(len(p))[result] if np.isscalar(result) else result)
    return total


@pytest.mark.parametrize("row", range(3))
def test_rejection_by_enumeration(row, monkeypatch):
    monkeypatch.setattr(host_result, "_pick", lambda weights, uniform: weights / weights.sum())
    assert enumerated(accept_or_resample, P[row], Q[row]) == pytest.approx(P[row], abs=1e-9)
    assert enumerated(redraws_from_p, P[row], Q[row]) != pytest.approx(P[row], abs=0.01)


def test_rejection_accepts_what_the_distributions_share():
    model = Scripted(RISING, FALLING, k=1, verify="rejection")
    runs = [model.run(temperature=1, max_tokens=50, seed=seed).stats for seed in range(100)]
    rate = sum(run.accepted_tokens for run in runs) / sum(run.drafted_tokens for run in runs)
    assert rate == pytest.approx(0.6, abs=0.03)


@given(
    st.integers(0, 999),
    st.floats(0.2, 3),
    st.integers(1, 250),
    st.floats(0.05, 0.999),
    st.floats(0, 0.5),
    st.floats(0.5, 2),
)
def test_processors_match_transformers(seed, temperature, top_k, top_p, min_p, penalty):
    logits = np.random.default_rng(seed).standard_normal(200, np.float32) * 3
    prompt = [3, 4, 4, int(logits.argmax())]
    chain = processors.LogitsProcessorList(
        [
            processors.RepetitionPenaltyLogitsProcessor(penalty),
            processors.TemperatureLogitsWarper(temperature),
            processors.TopKLogitsWarper(top_k),
            processors.TopPLogitsWarper(top_p),
            processors.MinPLogitsWarper(min_p),
        ]
    )
    expected = chain(torch.tensor([prompt]), torch.tensor(logits[None])).softmax(1)[0].numpy()
    params = SamplingParams(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty
    )
    found = HostResult(logits[None]).distribution(0, Sampler(params, prompt).scoring)
    assert found == pytest.approx(expected, abs=1e-5)
