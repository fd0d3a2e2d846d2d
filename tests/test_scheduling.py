"""Batches, prompt chunks, cancellation and preemption."""

import random

from hypothesis import given
from hypothesis import strategies as st

from checkpoints import assert_idle
from scripted import Scripted, ScriptedBackend, cheap, only


def hashed(text):
    """Every earlier token matters."""
    return only(random.Random(str(text)).randrange(7), 7)


def mostly_right(text):
    return hashed(text) if len(text) % 3 else only(0, 7)


def plain(prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(hashed(text).index(0))
    return text[len(prompt) :]


def answer_of(request):
    return request.events[-1].completion


def test_prompts_are_read_in_chunks_beside_a_running_request():
    model = Scripted(hashed, hashed)
    model.engine.scheduler.chunk_tokens = 8
    prompts = [[1], *([2] * length for length in (7, 8, 9, 25))]
    requests = [model.request(prompt, max_tokens=41) for prompt in prompts]
    model.engine.scheduler.waiting.extend(requests)
    while not all(request.ended for request in requests):
        model.engine.step()
        assert all(r.stats.drafted_tokens == 0 for r in requests if r.stats.completion_tokens < 2)
    for prompt, request in zip(prompts, requests, strict=True):
        assert answer_of(request).token_ids == plain(prompt, 41)
        assert request.stats.accepted_tokens == request.stats.drafted_tokens == 32
    assert max(rows for one in model.target.passes for _, rows in one) == 8


def test_the_drafter_reads_each_token_once():
    model = Scripted(hashed, hashed)
    model.run([1] * 100, max_tokens=41)
    assert sum(rows for one in model.draft.passes for _, rows in one) == 100 + 41 - 2


def test_closing_a_stream_frees_both_caches():
    model = Scripted(hashed, mostly_right)
    stream = model.driver.run([model.request(max_tokens=50)])
    assert [next(stream).token_id for _ in range(5)] == plain([0], 5)
    assert model.draft.pages.free < model.draft.pages.total
    stream.close()
    assert_idle(model.engine)


def test_cancelling_between_drafting_and_checking():
    model = Scripted(ScriptedBackend(hashed, context=24, pages=12), mostly_right)
    requests = [model.request([first] * 4, max_tokens=20) for first in range(3)]
    fill = model.engine.speculator.fill

    def fill_then_cancel(*arguments):
        fill(*arguments)
        if requests[1].stats.completion_tokens > 3:
            requests[1].ended = True

    model.engine.speculator.fill = fill_then_cancel
    model.engine.scheduler.waiting.extend(requests)
    while not all(request.ended for request in requests):
        model.engine.step()
    assert requests[1].stats.completion_tokens < 20
    for first in (0, 2):
        assert answer_of(requests[first]).token_ids == plain([first] * 4, 20)
    assert_idle(model.engine)


arrivals = st.tuples(
    st.integers(0, 10), st.integers(1, 20), st.integers(1, 20), st.none() | st.integers(0, 20)
)


@given(
    st.lists(arrivals, min_size=1, max_size=6),
    st.integers(10, 24),
    st.integers(1, 24),
    st.sampled_from([4, None]),
)
def test_every_request_ends_and_every_page_returns(plans, pages, draft_pages, k):
    model = Scripted(
        ScriptedBackend(hashed, 40, pages), ScriptedBackend(mostly_right, 40, draft_pages, cheap), k
    )
    scheduler = model.engine.scheduler
    scheduler.chunk_tokens = 8
    requests = [
        model.request([index] * length, max_tokens=count)
        for index, (_, length, count, _) in enumerate(plans)
    ]
    for step in range(400):
        for request, (arrival, _, _, cancel_after) in zip(requests, plans, strict=True):
            if step == arrival:
                scheduler.waiting.append(request)
            if cancel_after is not None and step == arrival + cancel_after:
                request.ended = True
        model.engine.step()
        held = [page for request in requests for page in request.pages]
        assert len(set(held)) == len(held) == pages - model.target.pages.free
    for index, (request, (_, length, count, cancel_after)) in enumerate(
        zip(requests, plans, strict=True)
    ):
        tokens = [chunk.token_id for chunk in request.events]
        assert tokens == plain([index] * length, count if cancel_after is None else len(tokens))
    assert_idle(model.engine)
