"""What a request may expect of the scheduler, whatever the others ask for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import assert_idle
from forerun.engine.request import RequestOptions
from forerun.speculation.proposers.lookup import LookupProposer
from scripted import Scripted, ScriptedBackend, chances, hashed, mostly_right, plain


def steps_until(model, condition, most=2000):
    for steps in range(most):
        if condition():
            return steps
        model.engine.step()
    raise AssertionError("it never came about")


def choices(model, prompt, count, scored=False, **params):
    options = RequestOptions(scores_prompt=scored)
    first = model.request(prompt, options=options, **params)
    return [first, *(model.request(prompt, (), options, first, **params) for _ in range(count - 1))]


def tokens_of(request):
    return [chunk.token_id for chunk in request.events]


def test_a_short_prompt_is_read_before_the_rest_of_a_long_one():
    model = Scripted(ScriptedBackend(hashed, chunk_tokens=8))
    long, short = model.request([1] * 400, max_tokens=1), model.request([2] * 6, max_tokens=1)
    model.engine.add_request(long)
    model.engine.step()
    model.engine.add_request(short)
    assert steps_until(model, lambda: short.ended) == 1


def test_short_prompts_cannot_starve_a_long_one():
    model = Scripted(ScriptedBackend(hashed, chunk_tokens=8))
    model.engine.add_request(long := model.request([1] * 100, max_tokens=1))
    for number in range(50):
        model.engine.add_request(model.request([2 + number % 5, number % 7] * 4, max_tokens=1))
        model.engine.step()
    assert tokens_of(long) == plain([1] * 100, 1)


@pytest.mark.parametrize(("places", "pages"), [(4, 4096), (32, 30)])
def test_a_client_with_many_answers_makes_way(places, pages):
    model = Scripted(ScriptedBackend(hashed, 60, pages), mostly_right, max_running=places)
    crowd = [model.request([n % 7, n // 7] * 10, max_tokens=30) for n in range(12)]
    model.engine.add_request(*crowd)
    model.engine.step()
    model.engine.add_request(newcomer := model.request([6] * 20, max_tokens=1))
    assert steps_until(model, lambda: newcomer.ended) <= 2
    steps_until(model, lambda: not model.engine.has_work)
    for request in crowd:
        assert tokens_of(request) == plain(request.sequence.tokens[:20], 30)


def test_with_one_place_clients_take_turns():
    model = Scripted(hashed, max_running=1)
    model.engine.add_request(*(crowd := [model.request([n], max_tokens=3) for n in range(6)]))
    model.engine.step()
    model.engine.add_request(newcomer := model.request([6], max_tokens=1))
    steps_until(model, lambda: newcomer.ended)
    assert sum(request.ended for request in crowd) <= 2


def test_a_prompt_that_waits_for_pages_is_overtaken_but_not_for_ever():
    model = Scripted(ScriptedBackend(hashed, 80, 20))
    model.engine.add_request(model.request([1] * 8, max_tokens=6))
    model.engine.step()
    model.engine.add_request(large := model.request([2] * 76, max_tokens=1))
    small = []
    while not large.ended:
        small.append(model.request([3] * 4, max_tokens=3))
        model.engine.add_request(small[-1])
        model.engine.step()
        assert len(small) < 40
    assert all(request.ended for request in small[:30])


@pytest.mark.parametrize("scored", [False, True])
def test_choices_share_one_reading_of_their_prompt(scored):
    model = Scripted(ScriptedBackend(hashed, chunk_tokens=16), max_running=8)
    prompt = [n % 7 for n in range(100)]
    requests = choices(model, prompt, 32, scored, max_tokens=1, logprobs=0)
    list(model.driver.run(requests))
    assert sum(rows for one in model.target.passes for _, rows in one) == 100 + 31
    assert {len(request.prompt_logprobs) for request in requests} == {99 * scored}


def test_one_client_cannot_fill_a_pass_with_guesses():
    model = Scripted(hashed, hashed, k=None)
    options = RequestOptions(draft_tokens=64)
    list(model.driver.run([model.request([1], (), options, max_tokens=20) for _ in range(32)]))
    assert max(sum(rows for _, rows in one) for one in model.target.passes) == 32 + 128


@given(
    st.lists(
        st.tuples(st.integers(0, 10), st.integers(1, 20), st.integers(1, 5), st.booleans()),
        min_size=1,
        max_size=5,
    ),
    st.integers(8, 24),
    st.integers(1, 6),
)
def test_every_choice_gets_the_answer_that_it_gets_alone(clients, pages, places):
    model = Scripted(ScriptedBackend(hashed, 32, pages, chunk_tokens=8), hashed, max_running=places)
    everyone = []
    for number, (delay, length, count, scored) in enumerate(clients):
        for _ in range(delay):
            model.engine.step()
        requests = choices(model, [number] * length, count, scored, max_tokens=10)
        model.engine.add_request(*requests)
        everyone += [(request, [number] * length, scored) for request in requests]
    steps_until(model, lambda: not model.engine.has_work)
    for request, prompt, scored in everyone:
        assert tokens_of(request) == plain(prompt, 10)
        assert len(request.prompt_logprobs) == (len(prompt) - 1) * scored
    assert_idle(model.engine)


def test_a_drafter_reads_a_long_prompt_over_many_rounds_for_a_request_that_insists():
    model, prompt = Scripted(hashed, hashed, k=None), [n % 7 for n in range(1000)]
    request = model.request(prompt, options=RequestOptions(draft_tokens=4), max_tokens=20)
    model.engine.add_request(request)
    while not request.ended:
        model.draft.passes.clear()
        model.engine.step()
        assert sum(rows for one in model.draft.passes for _, rows in one) <= 5 * 64 + 8
    assert tokens_of(request) == plain(prompt, 20)
    assert request.stats.accepted_tokens == request.stats.drafted_tokens > 8


def test_lookup_indexes_long_predictions_over_many_rounds():
    model = Scripted(chances(1, 0), proposers=[LookupProposer()])
    requests = [model.request([1], [0] * 10_000, max_tokens=30) for _ in range(4)]
    model.engine.add_request(*requests)
    guessed_for = []
    for _ in range(4):
        model.engine.step()
        guessed_for.append(sum(bool(request.stats.drafted_tokens) for request in requests))
    assert guessed_for == [0, 1, 3, 4]
