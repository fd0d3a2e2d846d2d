"""What one request gains from another's answer, and what it can never learn of it."""

import itertools
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun import LLM, ForerunError, SamplingParams
from forerun.cli.app import run
from forerun.engine.request import RequestOptions
from forerun.speculation.answer_index import AnswerIndex
from forerun.speculation.proposers.lookup import LookupProposer
from forerun.speculation.proposers.shared_lookup import SharedLookupProposer
from loaded import Loaded
from scripted import Scripted, ScriptedBackend, only, tokenizer_of

SHARED = "shared-lookup"
PARAMS = SamplingParams(max_tokens=40, temperature=1, seed=1, ignore_eos=True, logprobs=2)
# A token is a letter. Only the first request's answer has capitals.
LETTERS = "012abcdefghijklmnopqrstuvwxyzABCDEFGHIJ"
OPENING, SECRET = "abcdefghijkl", "ABCDEFGHIJ"


def ids(text):
    return [LETTERS.index(letter) for letter in text]


def lookups():
    own = LookupProposer()
    return [own, SharedLookupProposer(own)]


def speaker(answers, k=None, **options):
    """To a prompt that begins with the digit n and has one token, it gives the nth answer."""

    def script(text):
        return only(ids(answers[text[0]].ljust(len(text), "z"))[len(text) - 1], len(LETTERS))

    options.setdefault("proposers", lookups())
    return Scripted(script, k=k, tokenizer=tokenizer_of(LETTERS), **options)


def guessed(chunks, origin=SHARED):
    return sum(chunk.origin == origin for chunk in chunks)


@pytest.mark.parametrize("k", [None, 4])
def test_an_earlier_answer_is_guessed_only_in_its_scope(k):
    text = LETTERS[3:]
    model = speaker([text, text], k)
    assert guessed(model.chunks([0], max_tokens=len(text), cache_salt="ours")) == 0
    for salt in (None, "theirs"):
        assert model.run([1], max_tokens=len(text), cache_salt=salt).stats.drafted_tokens == 0
    assert guessed(model.chunks([1], max_tokens=len(text), cache_salt="ours")) > len(text) * 2 / 3


@pytest.mark.parametrize("k", [None, 4])
def test_no_statistic_depends_on_what_another_scope_was_told(k):
    """The same answer, or one of the same shape in other letters."""

    def seen_after(theirs):
        model = speaker([theirs, OPENING * 2], k)
        model.run([0], max_tokens=24, cache_salt="theirs")
        chunks = model.chunks([1], max_tokens=24)
        stats = replace(chunks[-1].completion.stats, prefill_seconds=0, decode_seconds=0)
        return stats, [(chunk.origin, chunk.refused) for chunk in chunks]

    assert seen_after(OPENING * 2) == seen_after("mnopqrstuvwx" * 2)


def echo(text):
    """A draft model that repeats the last token, and so gives away whatever it is shown."""
    return only(text[-1], len(LETTERS))


@settings(max_examples=16)
@given(
    st.sampled_from(["shared", "fixed", "draft model"]),
    st.text("mnopq", min_size=8, max_size=16),
)
def test_a_refused_guess_from_another_answer_is_never_shown(drafters, ending):
    options = {
        "shared": {},
        "fixed": {"k": 4},
        "draft model": {"draft": echo},
    }[drafters]
    checked, opening = [], OPENING[:10]  # so that it ends in the middle of a round

    def observe(outcomes, _result):
        checked.extend(one.draft.tokens[node] for one in outcomes for node in one.draft.rows)

    model = speaker([opening + SECRET, opening + ending], observer=observe, **options)
    for _ in range(3):
        model.run([0], max_tokens=len(opening + SECRET))
    checked.clear()
    chunks = model.chunks([1], max_tokens=len(opening + ending))
    assert LETTERS.index(SECRET[0]) in checked
    assert "".join(chunk.text for chunk in chunks) == opening + ending
    assert set("".join(chunk.refused for chunk in chunks)) & set(SECRET) == set()


def test_a_reply_does_not_tell_which_of_its_own_guesses_another_answer_had():
    model = speaker([OPENING + "mn", OPENING + "zz"])
    model.run([0], max_tokens=14)
    chunks = model.chunks([1], max_tokens=14, prediction=ids(OPENING + "mn"))
    assert [chunk.refused for chunk in chunks] == [""] * 14
    alone = model.chunks([1], max_tokens=14, prediction=ids(OPENING + "mn"), cache_salt="alone")
    assert alone[12].refused == "m"


def test_an_earlier_answer_is_not_counted_as_a_prediction():
    model = speaker([OPENING + SECRET] * 2)
    model.run([0], max_tokens=22)
    request = model.request([1], prediction=ids("z"), max_tokens=22)
    assert guessed(model.driver.run([request])) > 10
    assert request.counts.predicted_accepted == 0


def test_a_fixed_chain_comes_from_the_longer_match():
    model = speaker(["uvabcwxy", OPENING], k=3)
    model.run([0], max_tokens=8)
    chunks = model.chunks([1], max_tokens=12, prediction=ids(OPENING))
    assert (guessed(chunks), chunks[-1].completion.stats.acceptance) == (0, 1)


def test_a_request_without_speculation_leaves_nothing_behind():
    model = speaker([OPENING], k=4)
    model.run([0], max_tokens=12, options=RequestOptions(draft_tokens=0))
    assert model.run([0], max_tokens=12).stats.drafted_tokens == 0


def test_a_preempted_answer_is_indexed_once():
    target = ScriptedBackend(lambda text: only(text[0] * 40 + len(text), 80), pages=12)
    model = Scripted(target, proposers=lookups())
    requests = [model.request([first], max_tokens=36) for first in (0, 1)]
    list(model.driver.run(requests))
    assert model.engine.state().preemptions > 0
    index = model.proposers[1].index
    index.index_pending(1000)
    for tokens in (request.sequence.tokens for request in requests):
        assert {len(index.matches(None, tokens[:end])) for end in range(2, 37)} == {1}


def test_matches_that_lead_nowhere_get_next_to_no_rows():
    """Each answer is random, in so few letters that every ending has been seen before."""

    def script(text):
        return only(random.Random(str(text)).randrange(12), 12)

    target = ScriptedBackend(script, cost=lambda rows: 0.06 + 0.02 * rows)
    model = Scripted(target, k=None, proposers=lookups())
    for first in range(12):
        model.run([first], max_tokens=100)
    assert model.engine.counts.drafted_by[SHARED] < 0.02 * 1200


@pytest.mark.parametrize("length", ["auto", 3])
@pytest.mark.parametrize("verify", ["coupled", "rejection"])
def test_no_bit_of_an_answer_changes(tiny, verify, length):
    """Looked-up guesses are not drawn, so even rejection sampling gives plain decoding's tokens."""
    plain = LLM(tiny, draft="none")
    llm = Loaded(tiny, verify=verify, draft_tokens=length)
    for prompt in ("One", "One", "Two", "Three"):
        assert llm.generate(prompt, PARAMS).logprobs == plain.generate(prompt, PARAMS).logprobs
    counts = llm.engine.counts
    assert 20 < counts.accepted_by[SHARED] < counts.drafted_by[SHARED]


@pytest.mark.parametrize("shared_lookup", [True, False])
def test_the_option_turns_it_off(tiny, shared_lookup):
    llm = LLM(tiny, draft_tokens=4, shared_lookup=shared_lookup)
    llm.generate("Hi", PARAMS)
    assert bool(guessed(llm.stream("Hi", PARAMS))) == shared_lookup


@pytest.mark.parametrize("flag", ["--shared-lookup", "--no-shared-lookup"])
def test_the_flag_reaches_the_engine(tiny, monkeypatch, flag):
    released = []
    monkeypatch.setattr(SharedLookupProposer, "release", lambda _, one: released.append(one))
    assert run(["generate", "Hi", "-m", str(tiny), "--max-tokens=3", flag]) == 0
    assert len(released) == (flag == "--shared-lookup")


@pytest.mark.parametrize("salt", ["", "s" * 1025, 7, b"s", "\udc00"])
def test_a_bad_salt_is_refused(salt):
    with pytest.raises(ForerunError, match="cache_salt"):
        SamplingParams(cache_salt=salt)


def test_a_salt_is_not_printed():
    assert "sesame" not in repr(SamplingParams(cache_salt="sesame"))


def test_an_earlier_answer_is_followed_past_a_replaced_token():
    model = speaker([OPENING + "m" + SECRET, OPENING + "n" + SECRET])
    model.run([0], max_tokens=23)
    chunks = model.chunks([1], max_tokens=23)
    assert guessed(chunks[13:15]) == 2  # no ending of two tokens matches there


def test_a_followed_answer_is_dropped_when_another_scope_takes_its_place():
    own, shared = lookups()
    shared.index = AnswerIndex(64)
    model = speaker([OPENING * 2, OPENING + "z" * 9], k=4, proposers=[own, shared])
    model.run([0], max_tokens=24)
    chunks = model.driver.run([model.request([1], max_tokens=21)])
    assert guessed(itertools.islice(chunks, 8)) > 0
    shared.index.add("another", ids(SECRET * 6), 0)
    before = model.engine.counts.drafted_by[SHARED]
    assert len(list(chunks)) == 13
    assert model.engine.counts.drafted_by[SHARED] == before
