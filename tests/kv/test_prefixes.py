"""The prefix caches of target and drafter."""

import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import assert_idle, make_checkpoint, random_tokens
from forerun import LLM, SamplingParams
from forerun.kv import prefix_cache
from forerun.kv.prefix_cache import common_length
from forerun.runtime import memory_plan
from loaded import Loaded
from scripted import Scripted, ScriptedBackend, cheap, hashed, mostly_right, plain


def rows_read(backend):
    rows = sum(rows for one in backend.passes for _, rows in one)
    backend.passes.clear()
    return rows


def spread(count, seed=0):
    return [token % 7 for token in random_tokens(count, seed)]


@pytest.mark.parametrize("k", [4, None])
def test_a_second_turn_recomputes_nothing_in_either_model(k):
    model = Scripted(hashed, mostly_right, k)
    first = model.run(spread(40), max_tokens=160)
    assert 0 < first.stats.accepted_tokens < first.stats.drafted_tokens
    chat = [*spread(40), *first.token_ids, 3, 1, 4]
    rows_read(model.draft)
    second = model.run(chat, max_tokens=6)
    assert second.token_ids == plain(chat, 6)
    assert second.stats.cached_tokens == 199
    assert second.stats.drafted_tokens > 0
    assert rows_read(model.draft) < 30


def test_the_drafter_goes_on_in_the_window_of_the_last_turn():
    model = Scripted(hashed, lambda text: hashed([]), k=None)

    def three_tokens(prompt):
        with contextlib.closing(model.driver.run([model.request(prompt)])) as chunks:
            return [next(chunks).token_id for _ in range(3)]

    first = three_tokens(spread(2000))
    assert 100 < rows_read(model.draft) < 1500
    three_tokens([*spread(2000), *first, 5])
    assert 0 < rows_read(model.draft) < 20


def test_refused_guesses_are_never_reused():
    model = Scripted(hashed, mostly_right)
    chunks = model.chunks(spread(20), max_tokens=30)
    refusals = [place for place, chunk in enumerate(chunks) if chunk.refused]
    assert refusals
    for place in refusals:
        said = [chunk.token_id for chunk in chunks[:place]]
        prompt = [*spread(20), *said, *map(int, chunks[place].refused), 0]
        answer = model.run(prompt, max_tokens=3)
        assert answer.token_ids == plain(prompt, 3)
        assert answer.stats.cached_tokens == 20 + place


def test_requests_that_arrive_together_read_their_common_opening_once():
    model = Scripted(hashed)
    prompts = [[*spread(128), own] for own in range(7)]
    chunks = model.driver.run([model.request(prompt, max_tokens=1) for prompt in prompts])
    assert [chunk.token_id for chunk in chunks] == [plain(prompt, 1)[0] for prompt in prompts]
    assert rows_read(model.target) == 128 + 7


def test_the_least_recently_used_text_is_forgotten_from_its_end():
    backend = ScriptedBackend(hashed, pages=100, max_idle=10)
    model = Scripted(backend, ScriptedBackend(mostly_right, cost=cheap))
    old, used, new = ([first, *spread(15)] for first in range(3))
    for prompt in (used, old, used, new):
        model.run(prompt, max_tokens=1)
    assert backend.kv.pool.idle == 10
    assert model.run(used, max_tokens=1).stats.cached_tokens == 15
    assert model.run(old, max_tokens=1).stats.cached_tokens == 8


@pytest.mark.parametrize("shared", [1, 31, 32, 33, 64, 99])
def test_a_cached_prefix_changes_no_bit(tiny, tiny_sibling, shared):
    params = SamplingParams(max_tokens=40, temperature=1, seed=3, logprobs=2, ignore_eos=True)
    prompt = random_tokens(100)
    expected = LLM(tiny, draft="none").generate(prompt, params)
    llm = Loaded(tiny, draft=tiny_sibling, draft_tokens=3)
    llm.generate([*prompt[:shared], 256, 256], params)
    answer = llm.generate(prompt, params)
    assert answer.stats.cached_tokens == shared
    assert answer.logprobs == expected.logprobs
    assert_idle(llm.engine)


def test_a_salt_parts_the_prefixes_of_both_models():
    model = Scripted(hashed, mostly_right)

    def reused(salt):
        cached = model.run(spread(40), max_tokens=4, cache_salt=salt).stats.cached_tokens
        return cached, rows_read(model.draft) < 40

    assert [reused(salt) for salt in (None, "a", "b")] == [(0, False)] * 3
    assert [reused(salt) for salt in (None, "a", "b")] == [(39, True)] * 3


def test_a_scope_is_forgotten_with_its_last_page():
    backend = ScriptedBackend(hashed, pages=100, max_idle=10)
    model = Scripted(backend)
    for salt in range(50):
        for length in (2, 8):  # the second replaces the first's only page
            model.run(spread(length), max_tokens=1, cache_salt=str(salt))
    assert len(backend.kv._prefixes._trees) == 5
    backend.kv.forget_prefixes()
    assert backend.kv._prefixes._trees == {}


def test_a_chat_of_any_length_reads_only_what_is_new(tmp_path):
    model = make_checkpoint(tmp_path, num_hidden_layers=1, max_position_embeddings=32768)
    llm, chat = LLM(model, draft="none"), random_tokens(17000)
    chat += llm.generate(chat, SamplingParams(max_tokens=3, ignore_eos=True)).token_ids
    assert llm.generate([*chat, 1], SamplingParams(max_tokens=1)).stats.cached_tokens == 17002


def test_a_limit_bounds_the_cache_and_a_shortage_leaves_it_one_context(tiny, monkeypatch):
    def idle_pages(**options):
        llm = Loaded(tiny, draft="none", context=128, **options)
        llm.generate([random_tokens(64, seed) for seed in range(100)], SamplingParams(max_tokens=1))
        return llm.target.kv.pool.idle, llm.runtime.loader.page_bytes

    idle, page = idle_pages()
    assert idle == 200
    assert (idle_pages(prefix_cache=7 * page)[0], idle_pages(prefix_cache="off")[0]) == (7, 0)
    monkeypatch.setattr(memory_plan, "available_memory", lambda: 0)
    assert idle_pages()[0] == 4


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=14), max_size=30))
def test_the_longest_known_opening_is_found(prompts):
    model = Scripted(hashed)
    for number, prompt in enumerate(prompts):
        known = max((common_length(prompt[:-1], one) for one in prompts[:number]), default=0)
        assert model.run(prompt, max_tokens=1).stats.cached_tokens == known


def test_matching_does_not_go_through_all_earlier_prompts(monkeypatch):
    model, compared = Scripted(hashed), []

    def counting(ours, theirs):
        compared.append(theirs)
        return common_length(ours, theirs)

    monkeypatch.setattr(prefix_cache, "common_length", counting)
    for prompt in itertools.product(range(5), repeat=4):
        compared.clear()
        model.run(list(prompt), max_tokens=1)
    assert 0 < len(compared) < 10
