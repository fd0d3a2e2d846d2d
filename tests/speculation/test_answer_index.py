"""The index of earlier answers, against a search through all of them."""

import gc
import random
import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.speculation.answer_index import (
    CAPACITY,
    LEAD_IN_TOKENS,
    MAX_MATCH_TOKENS,
    MAX_OCCURRENCES,
    NGRAM_SIZES,
    AnswerIndex,
)

SCOPES = st.sampled_from([None, "a", "b"])


def texts(fewest):
    return st.lists(st.integers(0, 1), min_size=fewest, max_size=30)


def naive_matches(ring, capacity, scope, text):
    """`ring` has a token for each place, and the scope if that is part of an answer."""
    tokens, oldest, found = [token for token, *_ in ring], max(len(ring) - capacity, 1), {}
    for size in (size for size in NGRAM_SIZES if size <= len(text)):
        places = [
            place
            for place in range(oldest + size, len(ring))
            if ring[place][1:] == (scope,) and tokens[place - size : place] == text[-size:]
        ]
        for place in places[-MAX_OCCURRENCES:]:
            lengths = range(1, min(place - oldest, len(text), MAX_MATCH_TOKENS) + 1)
            found[place] = max(n for n in lengths if tokens[place - n : place] == text[-n:])
    return found


@settings(max_examples=200)
@given(
    st.sampled_from([41, 64, 500]),
    st.lists(st.tuples(SCOPES, texts(1), texts(1), st.integers(0, 50)), min_size=1, max_size=10),
)
def test_it_finds_what_a_naive_search_of_the_scope_finds(capacity, answers):
    index, ring = AnswerIndex(capacity), [(None,)]
    for scope, prompt, answer, read in answers:
        index.add(scope, prompt + answer, len(prompt))
        index.index_pending(read)
        ring += [(None,), *((token,) for token in prompt[-LEAD_IN_TOKENS:])]
        ring += [*((token, scope) for token in answer), (None,)]
    index.index_pending(capacity)
    tokens = [token for token, *_ in ring]
    for scope, prompt, answer, _ in answers:
        for text in (prompt, prompt + answer[:-1]):
            matches = index.matches(scope, text)
            assert matches == naive_matches(ring, capacity, scope, text)
            for place in matches:
                assert index.continuation(place, 9) == tokens[place : tokens.index(None, place)][:9]


def test_a_long_answer_is_indexed_a_little_at_a_time_and_only_its_end_is_kept():
    index, answer = AnswerIndex(1000), list(range(5000))
    index.add(None, answer, 1)
    found = []
    for _ in range(10):
        index.index_pending(100)
        found.append(sum(bool(index.matches(None, answer[:end])) for end in range(50, 5000, 100)))
    assert found == list(range(1, 11))


def test_memory_is_as_stated_and_does_not_grow_with_answers_or_scopes():
    luck, own_code = random.Random(0), tracemalloc.Filter(True, "*answer_index.py")
    tracemalloc.start()
    try:
        _full_size = AnswerIndex()
        assert 108 * CAPACITY < tracemalloc.get_traced_memory()[0] < 14.2e6
        index, sizes = AnswerIndex(256), []
        for number in range(400):
            index.add(f"{number:1000}", luck.choices(range(50_000), k=20), 5)
            index.index_pending(100)
            if number in (20, 399):
                gc.collect()  # it empties the interpreter's free lists
                ours = tracemalloc.take_snapshot().filter_traces([own_code])
                sizes.append(sum(trace.size for trace in ours.traces))
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 380  # less than a byte for each answer
