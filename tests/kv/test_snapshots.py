"""Models that keep a state outside their pages: its prefixes, its memory, and its bad luck."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import assert_idle, backend_for, make_checkpoint, random_tokens, read
from families import ALL_FAMILIES, STATEFUL
from forerun import LLM, SamplingParams
from forerun.backends.native.footprint import page_bytes, recurrent_state_pages
from forerun.backends.segments import Segment, TokenTree
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.engine import Engine
from forerun.models.spec import read_spec
from forerun.speculation.verifiers import coupled
from loaded import Loaded


def params(count, seed=0):
    return SamplingParams(max_tokens=count, temperature=1, seed=seed, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module", params=STATEFUL)
def model(request, tmp_path_factory):
    config = ALL_FAMILIES[request.param] | {"max_position_embeddings": 2048}
    return make_checkpoint(tmp_path_factory.mktemp("stateful"), request.param, **config)


def afresh(model, prompt, wanted):
    return LLM(model, draft="none").generate(prompt, wanted).logprobs


@settings(max_examples=15)
@given(st.integers(1, 200), st.integers(1, 120), st.booleans(), st.integers(0, 16))
def test_a_second_turn_reads_what_is_new_and_at_most_64_more(model, asked, said, kept, respelt):
    """A template may drop the answer's thought, or spell its end or the prompt's differently."""
    llm, prompt = LLM(model, draft="self", draft_tokens=3), random_tokens(asked, asked)
    answer = llm.generate(prompt, params(said)).token_ids
    known = (prompt + answer * kept)[: max(asked + said * kept - respelt, 0)]
    second = known + [257] * 5
    reply = llm.generate(second, params(4))
    assert len(known) - 64 <= reply.stats.cached_tokens <= len(known)
    assert reply.logprobs == afresh(model, second, params(4))


def test_a_shared_opening_is_reused_once_it_has_been_left_twice(model):
    llm, opening = LLM(model, draft="none"), random_tokens(1200)
    prompts = [opening + random_tokens(150, seed) for seed in (1, 2, 3)]
    replies = [llm.generate(prompt, params(2)) for prompt in prompts]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 1024, 1184]
    assert replies[2].logprobs == afresh(model, prompts[2], params(2))


def test_another_scope_gets_no_snapshot(model):
    llm, prompt = LLM(model, draft="none"), random_tokens(100)
    salted = [SamplingParams(max_tokens=1, cache_salt=salt) for salt in "aba"]
    assert [llm.generate(prompt, one).stats.cached_tokens for one in salted] == [0, 0, 96]


@pytest.mark.parametrize("spare", [0, 3, 9])
def test_few_pages_preempt_and_evict_but_change_nothing(model, spare):
    size = backend_for(model).kv.pages_for(0)
    target, runtime = (
        backend_for(model, pages=2 * size + 6 + spare * size // 3),
        Loaded(model).runtime,
    )
    engine = Engine(target, runtime.speculator((), None), coupled)
    prompts = [random_tokens(70)[:length] for length in (40, 70, 55, 70)]
    requests = [runtime.chat.request(one, params(90, n)) for n, one in enumerate(prompts)]
    answers = list(BlockingDriver(engine).outcomes(requests))
    assert [one.logprobs for one in answers] == [
        afresh(model, p, params(90, n)) for n, p in enumerate(prompts)
    ]
    assert engine.state().preemptions or spare
    assert_idle(engine)
    target.kv.forget_prefixes()
    assert not target.kv.pool.idle


def test_a_long_answer_keeps_few_snapshots(model):
    llm = Loaded(model, draft="none")
    llm.generate(random_tokens(60), params(600))
    kv = llm.target.kv
    assert kv.pool.idle == kv.pool.pages_for(659) + 3 * kv.pages_for(0)


def test_a_draft_model_with_a_state_keeps_in_step(model):
    llm = LLM(model, draft=model, draft_tokens=4)
    for length in (90, 150):
        assert llm.generate(random_tokens(150)[:length], params(41)).stats.acceptance == 1


def test_a_pass_that_is_not_committed_leaves_no_trace(model):
    backend, tokens = backend_for(model), random_tokens(50)
    read(backend, "a", tokens[:40])
    backend.kv.reserve("a", 140)
    backend.forward([Segment("a", TokenTree.chain(random_tokens(100, 1)), 0)])
    assert (read(backend, "a", tokens[40:], 1) == read(backend, "b", tokens, 1)).all()


def test_the_kernels_refuse_a_state_that_does_not_fit(model, tiny):
    own, other = backend_for(model).model, backend_for(tiny).model
    state, row = own.new_state(), ([1], [-1], [0], 0, 0, 1)
    for call, reason in [
        (lambda: own.forward([row]), "missing"),
        (lambda: own.forward([row], sequences=[other.new_state()]), "another model's"),
        (lambda: own.forward([row, row], sequences=[state, state]), "not that of its sequence"),
        (lambda: own.forward([([1], [-1], [0], 3, 0, 1)], sequences=[state]), "not that of"),
        (lambda: own.forward([([1, 2], [-1, 0], [0], 0, 1, 1)], sequences=[state]), "cached"),
        (lambda: state.commit([0]), "path through the last pass"),
        (lambda: own.snapshot(state, 1), "only go back"),
    ]:
        with pytest.raises(ValueError, match=reason):
            call()


def test_sliding_layers_take_no_room_in_a_page():
    spec = read_spec({"model_type": "gemma4_text"})  # 25 layers of 4 x 256, and 5 of 4 x 512
    assert page_bytes(spec) == 5 * 32 * 2 * 4 * 512 * 2
    windows = 25 * 512 * 2 * 4 * 256 * 2
    assert windows < recurrent_state_pages(spec) * page_bytes(spec) < 1.25 * windows
