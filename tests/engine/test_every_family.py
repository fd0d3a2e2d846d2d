"""The faults of speculation that depend on a model's layers, for each native family."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import FORMATS, assert_idle, backend_for, random_tokens
from families import ALL_FAMILIES
from forerun import LLM, SamplingParams
from forerun.chat.query import Query
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.engine import Engine
from forerun.engine.request import RequestOptions
from forerun.speculation.verifiers import coupled
from loaded import Loaded
from outcomes import any_params, outcome

SEEDED = SamplingParams(max_tokens=30, temperature=1, seed=5, logprobs=1, ignore_eos=True)


@pytest.fixture(params=ALL_FAMILIES)
def model(request, checkpoint_of):
    return checkpoint_of(request.param)


def test_any_request_at_any_precision(model):
    @settings(max_examples=5)
    @given(
        any_params, st.integers(1, 90), st.sampled_from(["auto", 1, 8]), st.sampled_from(FORMATS)
    )
    def compare(params, length, k, precision):
        prompt = random_tokens(length, length)
        llm = Loaded(model, draft=["lookup", model], draft_tokens=k, precision=precision)
        plain = LLM(model, draft="none", precision=precision).generate(prompt, params)
        assert outcome(llm.generate(prompt, params)) == outcome(plain)
        assert_idle(llm.engine)

    compare()


def test_the_end_of_the_context(model):
    plain, llm = (LLM(model, draft=one, draft_tokens=4, context=32) for one in ("none", "self"))
    for length in range(27, 32):
        prompt, params = random_tokens(length), SamplingParams(ignore_eos=True)
        answer = llm.generate(prompt, params)
        assert (outcome(answer), len(answer.token_ids)) == (
            outcome(plain.generate(prompt, params)),
            32 - length,
        )


def test_small_chunks_preemption_and_a_cancelled_neighbour(model):
    runtime = Loaded(model, draft=model).runtime
    target = backend_for(model, pages=2 * backend_for(model).kv.pages_for(32) + 3)
    target.chunk_tokens = 8
    engine = Engine(target, runtime.speculator(length=4), coupled)
    prompts = [random_tokens(length, length) for length in (7, 8, 9, 25, 60)]
    dropped, *requests = (runtime.chat.request(one, SEEDED) for one in [prompts[-1], *prompts])
    engine.add_request(dropped)
    while len(dropped.events) < 3:
        engine.step()
    engine.abort(dropped)
    answers = list(BlockingDriver(engine).outcomes(requests))
    assert list(map(outcome, answers)) == list(
        map(outcome, LLM(model, draft="none").generate(prompts, SEEDED))
    )
    assert all(answer.stats.acceptance == 1 for answer in answers)
    assert_idle(engine)


def test_choices_and_echo_from_a_cached_prefix(model):
    def run(llm):
        options = RequestOptions(scores_prompt=True)
        query = Query(prompts=[random_tokens(70)], params=SEEDED, n=3, options=options)
        requests = [choice.request for choice in llm.runtime.chat.prepare(query)]
        list(llm.driver.run(requests))
        return [(one.prompt_logprobs, one.sequence.tokens) for one in requests]

    llm = Loaded(model, draft="self", draft_tokens=4)
    first = run(llm)
    assert first == run(llm) == run(Loaded(model, draft="none"))
    assert (len(first[0][0]), len({tuple(tokens) for _, tokens in first})) == (69, 3)
