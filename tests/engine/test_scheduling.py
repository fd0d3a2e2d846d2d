"""Batches, prompt chunks, cancellation and preemption."""

from typing import NamedTuple

from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import assert_idle
from forerun.engine.request import RequestOptions
from scripted import Scripted, ScriptedBackend, cheap, hashed, mostly_right, plain


def answer_of(request):
    return request.events[-1].completion


def test_prompts_are_read_in_chunks_beside_a_running_request():
    model = Scripted(ScriptedBackend(hashed, chunk_tokens=8), hashed)
    prompts = [[1], *([2] * length for length in (7, 8, 9, 25))]
    requests = [model.request(prompt, max_tokens=41) for prompt in prompts]
    model.engine.add_request(*requests)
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
    assert model.draft.kv.pool.free < model.draft.kv.pool.total
    stream.close()
    assert_idle(model.engine)


def test_cancelling_between_drafting_and_checking():
    model = Scripted(ScriptedBackend(hashed, context=24, pages=12), mostly_right)
    requests = [model.request([first] * 4, max_tokens=20) for first in range(3)]
    fill = model.engine.speculator.fill

    def fill_then_cancel(*arguments):
        fill(*arguments)
        if requests[1].stats.completion_tokens > 3:
            model.engine.abort(requests[1])

    model.engine.speculator.fill = fill_then_cancel
    model.engine.add_request(*requests)
    while not all(request.ended for request in requests):
        model.engine.step()
    assert requests[1].stats.completion_tokens < 20
    for first in (0, 2):
        assert answer_of(requests[first]).token_ids == plain([first] * 4, 20)
    assert_idle(model.engine)


def test_a_request_may_fix_its_own_draft_length():
    model = Scripted(hashed, hashed, k=None)
    requests = [
        model.request([1, 2], options=RequestOptions(draft_tokens=k), max_tokens=41)
        for k in (0, 3, None)
    ]
    answers = [chunk.completion for chunk in model.driver.run(requests) if chunk.completion]
    assert [answer.token_ids for answer in answers] == [plain([1, 2], 41)] * 3
    off, fixed, free = (answer.stats for answer in answers)
    assert (off.drafted_tokens, fixed.drafted_tokens, fixed.target_passes) == (0, 30, 11)
    assert free.accepted_tokens > 0


def test_speculation_fades_under_load_and_returns():
    model = Scripted(hashed, mostly_right, k=None)

    def guesses_a_token(clients):
        requests = [model.request([n % 7, n // 7], max_tokens=60) for n in range(clients)]
        list(model.driver.run(requests))
        return sum(request.stats.drafted_tokens for request in requests) / (60 * clients)

    alone, crowded, alone_again = map(guesses_a_token, (1, 32, 1))
    assert crowded < 0.05
    assert min(alone, alone_again) > 0.6


class Arrival(NamedTuple):
    step: int
    prompt: list[int]
    count: int
    cancel_after: int | None
    scores_prompt: bool


# Few different tokens, so that prompts often begin alike.
prompts = st.builds(
    lambda shared, own: [1] * shared + own,
    st.integers(0, 12),
    st.lists(st.integers(0, 2), min_size=1, max_size=8),
)
arrivals = st.builds(
    Arrival,
    st.integers(0, 20),
    prompts,
    st.integers(1, 20),
    st.none() | st.integers(0, 20),
    st.booleans(),
)


@settings(max_examples=200)
@given(
    st.lists(arrivals, min_size=1, max_size=8),
    st.integers(10, 24),
    st.integers(1, 24),
    st.sampled_from([4, None]),
    st.integers(1, 8),
)
def test_every_request_ends_and_every_page_returns(plans, pages, draft_pages, k, max_running):
    model = Scripted(
        ScriptedBackend(hashed, 40, pages, chunk_tokens=8),
        ScriptedBackend(mostly_right, 40, draft_pages, cheap),
        k,
        max_running=max_running,
    )
    kv, pool = model.target.kv, model.target.kv.pool
    requests = {
        model.request(
            plan.prompt,
            options=RequestOptions(scores_prompt=plan.scores_prompt),
            max_tokens=plan.count,
        ): plan
        for plan in plans
    }
    for step in range(400):
        for request, plan in requests.items():
            if step == plan.step:
                model.engine.add_request(request)
            if plan.cancel_after is not None and step == plan.step + plan.cancel_after:
                model.engine.abort(request)
        model.engine.step()
        held = {page for request in requests for page in kv.pages(request.sequence.id)}
        assert len(held) == pages - pool.free
        written = {page for page, _ in model.target.slots}
        assert len(written - held) == pool.idle
    for request, plan in requests.items():
        tokens = [chunk.token_id for chunk in request.events]
        assert tokens == plain(
            plan.prompt, plan.count if plan.cancel_after is None else len(tokens)
        )
        if plan.scores_prompt and tokens:
            assert [entry.logprob for entry in request.prompt_logprobs] == [
                hashed(plan.prompt[:place])[plan.prompt[place]]
                for place in range(1, len(plan.prompt))
            ]
    assert_idle(model.engine)
    for backend in (model.target, model.draft):
        backend.kv.forget_prefixes()
        assert not backend.slots
