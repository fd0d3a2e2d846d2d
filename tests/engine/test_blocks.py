"""What happens inside an accepted block, and after a refusal."""

import itertools
import math

import numpy as np
import pytest

from checkpoints import assert_idle
from forerun import ForerunError
from forerun.runtime.model import Model
from forerun.speculation.verifiers import VERIFIERS
from scripted import Scripted, only, reciting, tokenizer_of


@pytest.mark.parametrize("verify", VERIFIERS)
@pytest.mark.parametrize(("k", "place"), [(4, 0), (4, 2), (4, 3), (1, 0)])
def test_no_refused_token_stays_in_either_cache(verify, k, place):
    def legal(text):
        return all((b - a) % 8 in (1, 2) for a, b in itertools.pairwise(text))

    def target(text):
        return [0 if (token - text[-1]) % 8 in (1, 2) else -np.inf for token in range(8)]

    def draft(text):
        committed = request.sequence.tokens if request else text
        assert text[: len(committed)] == committed
        return only((text[-1] + 4) % 8, 8) if len(text) - len(committed) == place else target(text)

    request = None
    model = Scripted(target, draft, k, verify)
    request = model.request(temperature=1, seed=1, max_tokens=80)
    answer = list(model.driver.run([request]))[-1].completion
    assert legal([0, *answer.token_ids])
    assert answer.stats.accepted_tokens >= place * (answer.stats.target_passes - 2)


@pytest.mark.parametrize("draft", [None, lambda text: [3, 2.5, -9], lambda text: only(0, 3)])
@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"frequency_penalty": 1}, [0, 1, 0, 1, 0, 1]),
        ({"presence_penalty": 1}, [0, 1, 0, 0, 0, 0]),
        ({"repetition_penalty": 2}, [0, 1, 0, 0, 0, 0]),
    ],
)
def test_penalties_count_accepted_tokens_once(draft, penalty, expected):
    model = Scripted(lambda text: [3, 2.5, -9], draft)
    assert model.run([2], max_tokens=6, **penalty).token_ids == expected


def test_an_end_token_inside_a_block():
    script = reciting([1, 5, 9, 6, 7], 10)
    answer = Scripted(script, script, ends=[9]).run()
    assert (answer.text, answer.token_ids, answer.finish_reason) == ("15", [1, 5, 9], "stop")
    stats = answer.stats
    assert (stats.completion_tokens, stats.accepted_tokens, stats.target_passes) == (3, 2, 2)


def test_a_refused_end_token_ends_nothing():
    model = Scripted(reciting([1, 5, 6, 7], 10), reciting([1, 5, 9], 10), ends=[9])
    answer = model.run(max_tokens=4)
    assert (answer.text, answer.finish_reason) == ("1567", "length")


def colours(k):
    script = reciting([1, 2, 3, 4, 5], 6)
    words = tokenizer_of(["?", ">", "red", " green", " blue", " pink"])
    return Scripted(script, script, k, tokenizer=words)


@pytest.mark.parametrize("k", [0, 1, 2, 4])
def test_a_stop_string_inside_a_block_or_across_two(k):
    chunks = colours(k).chunks(stop="en bl", logprobs=0)
    answer = chunks[-1].completion
    assert [chunk.text for chunk in chunks] == [">", "red", " gre", ""]
    assert (answer.text, answer.finish_reason) == (">red gre", "stop")
    assert [entry.token for entry in answer.logprobs] == [">", "red", " green", " blue"]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ((), ">red green blue", "length"),
        (" green", ">red", "stop"),
        (" pink", ">red green blue", "length"),
        (" blue sky", ">red green blue", "length"),
        (["blue", "n b"], ">red gree", "stop"),
    ],
)
def test_the_token_limit_inside_a_block(stop, text, reason):
    answer = colours(4).run(max_tokens=4, stop=stop)
    assert (answer.text, answer.finish_reason) == (text, reason)


@pytest.mark.parametrize("k", range(6))
def test_characters_split_over_tokens_and_blocks(tiny, k):
    tokenizer = Model.open(tiny).tokenizer
    tokens = tokenizer.encode("añ 🦉 森")
    wrong = [*tokens[:6], 0, *tokens[7:]]
    model = Scripted(reciting(tokens, 258), reciting(wrong, 258), k, tokenizer=tokenizer)
    pieces = [chunk.text for chunk in model.chunks(max_tokens=len(tokens))]
    assert [piece for piece in pieces if piece] == list("añ 🦉 森")


def test_logprobs_are_the_targets_for_accepted_corrected_and_bonus_tokens():
    def target(text):
        return np.roll([2.0, 1.0, 0.5, 0.0, -1.0], len(text)) * (1 + len(text) / 8)

    def draft(text):
        return -target(text) if len(text) % 3 == 0 else target(text) * 3

    options = {"max_tokens": 12, "logprobs": 3, "logit_bias": {0: 0.25}}
    for k in (1, 4):
        answer = Scripted(target, draft, k).run(**options)
        assert answer.logprobs == Scripted(target).run(**options).logprobs
        assert 0 < answer.stats.accepted_tokens < answer.stats.drafted_tokens
    for length, entry in enumerate(answer.logprobs, 1):
        logits = target([0] * length)
        expected = np.sort(logits - math.log(np.exp(logits).sum()))[::-1]
        assert [top.logprob for top in entry.top] == pytest.approx(expected[:3], abs=1e-6)
        assert entry.logprob == entry.top[0].logprob


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("broken", [[0, np.nan, 1], [-np.inf] * 3, [0, np.inf, 1]])
def test_nothing_left_to_sample_ends_only_that_request(temperature, broken):
    def script(text):
        return broken if text[0] == 2 and len(text) > 3 else only(1, 3)

    model = Scripted(script, script)
    good, bad = (model.request([first], max_tokens=9, temperature=temperature) for first in (0, 2))
    chunks = model.driver.run([good, bad])
    assert [chunk.token_id for chunk in itertools.islice(chunks, 12)] == [1] * 12
    with pytest.raises(ForerunError, match="not finite"):
        next(chunks)
    assert_idle(model.engine)
