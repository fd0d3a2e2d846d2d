"""The native module checks every id and shape that it is given."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import backend_for
from forerun import _native
from forerun.backends.native.packed_model import native_weights

Q8 = _native.Format.q8
SILU = _native.Activation(_native.ActivationKind.silu)


@pytest.fixture(scope="module")
def built(tiny):
    backend = backend_for(tiny, pages=16)
    backend.kv.pool.grow([], 16 * _native.PAGE_SLOTS)  # only allocated pages may be touched
    weights = native_weights(backend.weights, 256)
    return _native.Model(weights, 256, backend.memory.bytes, backend.kernels, backend.pool)


def segment(tokens=(1, 2), parents=(-1, 0), pages=(0,), start=0, outputs=1, cached=0):
    return tokens, parents, pages, start, cached, outputs


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tokens": [1, 258]}, "vocabulary"),
        ({"tokens": [-1, 2]}, "vocabulary"),
        ({"tokens": [], "parents": []}, "needs a node"),
        ({"parents": [-1]}, "one parent"),
        ({"parents": [-1, 1]}, "before its child"),
        ({"parents": [-2, 0]}, "before its child"),
        ({"pages": [16]}, "page id"),
        ({"pages": [-1]}, "page id"),
        ({"start": 31}, "do not hold"),
        ({"start": -1}, "outside the context"),
        ({"start": 2**31 - 1}, "outside the context"),
        ({"start": 255, "pages": range(9)}, "position is outside"),
        ({"outputs": 3}, "not computed"),
        ({"outputs": 2, "cached": 1}, "not computed"),
        ({"cached": -1}, "needs a node"),
        ({"tokens": [1] * 5000, "parents": [-1] * 5000}, "4096"),
    ],
)
def test_a_bad_segment_is_refused(built, changes, reason):
    with pytest.raises(ValueError, match=reason):
        built.forward([segment(), segment(**changes)])


@pytest.mark.parametrize(
    ("pages", "sources", "first"), [([0], [32], 0), ([0], [-1], 3), ([0], [1], 32), ([99], [2], 0)]
)
def test_a_bad_move_is_refused(built, pages, sources, first):
    with pytest.raises(ValueError, match="outside"):
        built.move(pages, sources, first)


numbers = st.integers(-2, 5) | st.sampled_from([31, 32, 255, 258, 2**31 - 1, -(2**31)])
lists = st.lists(numbers, min_size=1, max_size=2)


@settings(max_examples=500)
@given(lists, lists, lists, numbers, numbers, numbers)
def test_any_segment_runs_or_is_refused(built, tokens, parents, pages, start, outputs, cached):
    try:
        logits, _ = built.forward([segment(tokens, parents, pages, start, outputs, cached)])
    except ValueError:
        return
    assert logits.shape == (outputs, 258)


def matrix(outputs, inputs, **options):
    data = np.zeros(_native.packed_bytes(Q8, outputs, inputs), np.uint8)
    return _native.Matrix(Q8, outputs, inputs, data, **options)


def layer(head_dim=4, frequencies=(1, 1), window=0, wide=8, **norms):
    norms |= dict.fromkeys(("attention_norm", "mlp_norm"), np.ones(8, np.float32))
    square = dict.fromkeys(("query", "key", "value", "output", "up", "down"), matrix(8, 8))
    return (
        _native.attention(square, norms, head_dim, 1, frequencies, 1, window),
        [_native.gated_mlp(square | {"gate": matrix(wide, 8)}, norms, SILU)],
        1,
    )


def model(layers=None, head=None, **changes):
    tables = {"embedding": matrix(8, 8), "head": head or matrix(8, 8)}
    layers = [layer()] if layers is None else layers
    fields = {
        "weights": _native.Weights(tables, {"final_norm": np.ones(8, np.float32)}, layers, 1e-5, 1),
        "context": 8,
        "kv_memory": np.zeros(_native.kv_page_bytes(2, 4), np.uint8),
        "kernels": "scalar",
        "pool": _native.Pool(1),
    }
    return _native.Model(**fields | changes)


ONE_ROW = [([0], [-1], [0], 0, 0, 1)]


def pack(outputs, first, rows, size):
    weights, data = np.zeros((rows, 8), np.float32), np.zeros(size, np.uint8)
    _native.pack(Q8, outputs, first, weights, data, _native.Pool(1))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: _native.Matrix(Q8, 8, 8, np.zeros(10, np.uint8)), "wrong size"),
        (lambda: matrix(8, 8, bias=np.zeros(7, np.float32)), "bias"),
        (lambda: matrix(0, 8), "a matrix has 1 to"),
        (lambda: matrix(8, 8).multiply(np.zeros((1, 9), np.float32), "scalar"), "wrong length"),
        (lambda: pack(8, 0, 8, 10), "wrong size"),
        (lambda: pack(8, 32, 8, _native.packed_bytes(Q8, 8, 8)), "within the matrix"),
        (lambda: model(head=matrix(8, 9)), "do not match"),
        (lambda: model(layers=[]), "needs a layer"),
        (lambda: model(layers=[layer(head_dim=6)]), "wrong shape"),
        (lambda: model(layers=[layer(frequencies=[1, 1, 1])]), "wider than a head"),
        (lambda: model(layers=[layer(wide=9)]), "MLP weights"),
        (lambda: model(layers=[layer(window=-1)]), "out of range"),
        (lambda: model(layers=[layer(key_norm=np.ones(3, np.float32))]), "wrong size"),
        (lambda: _native.gated_mlp({}, {}, SILU), "lacks a matrix"),
        (lambda: _native.dequantise(Q8, np.zeros((1, 33), np.uint8)), "whole blocks"),
        (lambda: _native.Matrix(_native.Format.q4_k, 8, 32, np.zeros(9, np.uint8)), "whole blocks"),
        (lambda: model(kv_memory=np.zeros(64, np.uint8)), "smaller than one page"),
        (lambda: model(kernels="abacus"), "no kernels named"),
        (lambda: model().forward([]), "at least one"),
        (lambda: model().forward(ONE_ROW, taps=[3]), "outside the layers"),
        (lambda: model().forward(ONE_ROW, states=np.zeros((1, 8), np.float32)), "needs a state"),
        (lambda: model().forward(ONE_ROW, scored=[0, 0]), "must ascend"),
        (lambda: model().forward(ONE_ROW, scored=[1]), "must ascend"),
        (lambda: model(layers=[layer(state_norm=np.ones(8, np.float32))]), "wrong shape"),
        (lambda: _native.Pool(0), "threads"),
        (lambda: _native.top_k(np.zeros(4, np.float32), 0), "k must"),
    ],
)
def test_a_bad_shape_is_refused(call, reason):
    with pytest.raises(ValueError, match=reason):
        call()


def test_layers_may_differ_in_their_heads():
    layers = [layer(head_dim=4), layer(head_dim=2, frequencies=[1])]
    page = _native.kv_page_bytes(2, 4) + _native.kv_page_bytes(4, 2)
    with pytest.raises(ValueError, match="smaller than one page"):
        model(layers=layers, kv_memory=np.zeros(page - 2, np.uint8))
    logits, _ = model(layers=layers, kv_memory=np.zeros(page, np.uint8)).forward(ONE_ROW)
    assert logits.tolist() == [[0] * 8]
