"""A row's logits are bit-identical however the row comes to be computed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import FORMATS, SMALL, backend_for, logits_of, random_tokens, read
from families import ALL_FAMILIES
from forerun import _native
from forerun.backends.segments import Segment, TokenTree

each_precision = pytest.mark.parametrize("precision", FORMATS)


@st.composite
def trees(draw):
    size = draw(st.integers(1, 24))
    parents = [draw(st.integers(max(node - 4, -1), node - 1)) for node in range(size)]
    return TokenTree(random_tokens(size, draw(st.integers(0, 99))), parents)


def ancestry(tree, node):
    return [] if node < 0 else [*ancestry(tree, tree.parents[node]), node]


def primed(backend, prefix, room):
    """A new sequence, whose pages lie out of order."""
    sequence = object()
    with backend.kv.scratch(1):
        backend.kv.reserve(sequence, 1)
    backend.kv.reserve(sequence, len(prefix) + room)
    if prefix:
        read(backend, sequence, prefix)
    return sequence


def alone(backend, prefix, tree, last):
    """The logits of each node up to `last`, from plain decoding of that branch."""
    branch = ancestry(tree, last)
    sequence = primed(backend, prefix, len(branch))
    logits = {node: read(backend, sequence, [tree.tokens[node]], 1)[0] for node in branch}
    backend.kv.release(sequence)
    return logits


@each_precision
def test_chunks_and_threads(tiny, precision):
    tokens = random_tokens(150)
    expected = logits_of(backend_for(tiny, precision, threads=1), tokens, chunk=1)
    for threads, chunk in [(1, 150), (2, 1), (2, 7), (3, 32), (5, 33), (16, 64)]:
        assert np.array_equal(
            logits_of(backend_for(tiny, precision, threads), tokens, chunk), expected
        )


sequences = st.lists(st.tuples(st.integers(0, 70), trees()), min_size=1, max_size=3)


@each_precision
@pytest.mark.parametrize("kernels", _native.supported_kernels())
@settings(max_examples=12)
@given(sequences)
def test_trees_beside_other_sequences(tiny, monkeypatch, precision, kernels, sequences):
    monkeypatch.setenv("FORERUN_KERNELS", kernels)
    assert_rows_are_as_alone(backend_for(tiny, precision), sequences)


@each_precision
@settings(max_examples=25)
@given(st.integers(0, 70), trees())
def test_a_tree_grown_over_passes_and_a_branch_moved_into_line(tiny, precision, length, tree):
    assert_grows_and_commits(backend_for(tiny, precision), length, tree)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_family(checkpoint_of, monkeypatch, family):
    @settings(max_examples=8)
    @given(
        st.sampled_from(FORMATS),
        st.sampled_from(_native.supported_kernels()),
        st.integers(1, 3),
        st.booleans(),
        sequences,
    )
    def check(precision, kernels, threads, quantises_kv, sequences):
        monkeypatch.setenv("FORERUN_KERNELS", kernels)
        backend = backend_for(
            checkpoint_of(family), precision, threads, 256, quantises_kv=quantises_kv
        )
        assert_rows_are_as_alone(backend, sequences)
        assert_grows_and_commits(backend, *sequences[0])

    check()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("quantises_kv", [False, True])
def test_trees_and_chunks_across_the_edges_of_attentions_blocks(
    checkpoint_of, family, quantises_kv
):
    backends = [
        backend_for(checkpoint_of(family), "q8", threads, 256, 1024, quantises_kv)
        for threads in (1, 2, 16)
    ]
    tokens = random_tokens(800)
    expected = logits_of(backends[0], tokens, chunk=64)
    for backend, chunk in zip(backends, (800, 7, 3), strict=True):
        assert np.array_equal(logits_of(backend, tokens, chunk), expected)

    @settings(max_examples=4)
    @given(st.sampled_from(backends), st.sampled_from([244, 250, 255, 256, 509]), trees())
    def check(backend, length, tree):
        assert_rows_are_as_alone(backend, [(length, tree)])
        assert_grows_and_commits(backend, length, tree)

    check()


def assert_rows_are_as_alone(backend, sequences):
    sequences = [(random_tokens(length, length), tree) for length, tree in sequences]
    result = backend.forward(
        [Segment(primed(backend, prefix, 24), tree, len(tree.tokens)) for prefix, tree in sequences]
    )
    expected = []
    for prefix, tree in sequences:
        nodes, logits = range(len(tree.tokens)), {}
        for leaf in set(nodes) - set(tree.parents):
            logits |= alone(backend, prefix, tree, leaf)
        expected += [logits[node] for node in nodes]
    assert np.array_equal(result.logits, expected)


def assert_grows_and_commits(backend, length, tree):
    prefix = random_tokens(length)
    sequence, last = primed(backend, prefix, 25), len(tree.tokens) - 1
    for node in range(last + 1):
        grown = TokenTree(tree.tokens[: node + 1], tree.parents[: node + 1])
        result = backend.forward([Segment(sequence, grown, 1, cached=node)])
    assert np.array_equal(result.logits[0], alone(backend, prefix, tree, last)[last])

    backend.kv.commit(sequence, ancestry(tree, last))
    result = backend.forward([Segment(sequence, TokenTree.chain([7]), 1)])
    longer = TokenTree([*tree.tokens, 7], [*tree.parents, last])
    assert np.array_equal(result.logits[0], alone(backend, prefix, longer, last + 1)[last + 1])


@each_precision
def test_the_135m_model(precision):
    tokens = random_tokens(40)
    expected = logits_of(backend_for(SMALL, precision, threads=1), tokens, chunk=1)
    backend = backend_for(SMALL, precision, threads=3)
    for chunk in (5, 40):
        assert np.array_equal(logits_of(backend, tokens, chunk), expected)
