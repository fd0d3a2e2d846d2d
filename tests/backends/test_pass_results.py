"""A result on a device answers as one on the host does."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import ForerunError, SamplingParams
from forerun.backends.host_result import HostResult
from forerun.backends.pass_result import RowSampler, Scoring
from forerun.backends.pytorch import device_scores
from forerun.backends.pytorch.device_result import DeviceResult
from forerun.backends.triton import ranking
from forerun.errors import DeadEnd
from forerun.sampling.sampler import Sampler
from gpus import DEVICE

WIDTH = 2100
options = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 0.5, 1.5]), "seed": st.integers(0, 2**64 - 1)},
    optional={
        "top_k": st.integers(0, 9),
        "top_p": st.sampled_from([0.1, 0.7]),
        "min_p": st.just(0.2),
        "repetition_penalty": st.just(1.7),
        "frequency_penalty": st.just(1.0),
        "logit_bias": st.just({3: 5.0}),
    },
)


@pytest.fixture(params=["torch", "triton"])
def both(request):
    summarise = {"torch": device_scores, "triton": ranking}[request.param].summarise
    return lambda logits: (
        HostResult(logits),
        DeviceResult(torch.tensor(logits, device=DEVICE), None, summarise),
    )


def assert_same_ranking(ours, theirs):
    assert [token for token, _ in ours] == [token for token, _ in theirs]
    gaps = [[score - one[0][1] for _, score in one] for one in (ours, theirs)]
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-4)


@settings(max_examples=25)
@given(st.lists(options, min_size=1, max_size=5), st.sampled_from([WIDTH - 9, WIDTH, WIDTH + 9]))
def test_rows_with_different_options_are_answered_together(both, each, width):
    logits = np.random.default_rng(each[0]["seed"]).standard_normal((7, WIDTH), np.float32)
    scorers = {
        row: partial(
            Sampler(SamplingParams(**one), range(50)).scoring,
            path=logits[row, :400].argsort()[-2:].tolist(),
        )
        for row, one in zip([6, 0, 3, 1, 4], each, strict=False)
    }
    host, device = (result.resized(width) for result in both(logits))
    row_samplers = {row: RowSampler(scorer, lambda: 0.37) for row, scorer in scorers.items()}
    ranks, draws, logprobs = zip(
        *(
            (r.rank(scorers, 4), r.draw(row_samplers), r.logprobs(dict.fromkeys(scorers, 7), 6))
            for r in (host, device)
        ),
        strict=True,
    )
    for row, one in zip(scorers, each, strict=True):
        assert_same_ranking(ranks[0](row), ranks[1](row))
        assert_same_ranking(host.top_k([row], 3)[0], device.top_k([row], 3)[0])
        assert_same_ranking(logprobs[0](row).top, logprobs[1](row).top)
        assert logprobs[0](row).chosen == pytest.approx(logprobs[1](row).chosen)
        if one["temperature"]:
            assert draws[0](row).q == pytest.approx(draws[1](row).q.cpu().numpy(), abs=1e-6)
            assert draws[0](row)[:2] == pytest.approx(draws[1](row)[:2], abs=1e-6)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("place", [0, 1], ids=["host", "device"])
def test_a_row_with_nothing_to_pick_fails_alone(both, temperature, place):
    def giving_up(width):
        raise DeadEnd("the grammar gave up")

    def allowing(*tokens):
        forbidden = ~np.isin(range(3), tokens)
        return lambda width: Scoring(forbidden=forbidden, temperature=temperature, top_p=0.9)

    result = both(np.float32([[0, np.nan, 1], [0, 2, 1], [0, 2, 1], [0, 2, 1]]))[place]
    ranked = result.rank({0: allowing(0), 1: allowing(), 2: giving_up, 3: allowing(2)}, 2)
    for row, reason in enumerate(["not finite", "logit_bias bans", "gave up"]):
        with pytest.raises(ForerunError, match=reason):
            ranked(row)
    assert [token for token, _ in ranked(3)] == [2]
    with pytest.raises(ForerunError, match="not finite"):
        result.logprobs({0: 0}, 0)(0)


def test_rejection_on_the_device_gives_the_targets_distribution():
    p, q, rows = [0.5, 0.3, 0.2, 0], [0.1, 0.2, 0.3, 0.4], range(20_000)
    drafter, target = (
        DeviceResult(torch.tensor([one] * len(rows), device=DEVICE).log()) for one in (q, p)
    )
    row_sampler = RowSampler(lambda width: Scoring(temperature=1), np.random.default_rng(0).random)
    draw = drafter.draw(dict.fromkeys(rows, row_sampler))
    judged = target.judge({row: (row_sampler, draw(row)) for row in rows})
    tokens = [judged(row) for row in rows]
    # Four standard errors.
    assert np.bincount(tokens, minlength=4) / len(rows) == pytest.approx(p, abs=0.015)
    assert 3 not in tokens
    kept = np.mean([draw(row).token == tokens[row] for row in rows])
    assert kept == pytest.approx(np.minimum(p, q).sum(), abs=0.015)
