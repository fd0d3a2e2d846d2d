"""Packing and matrix products against numpy, and every vector kernel against its scalar twin."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import FORMATS, backend_for, logits_of, make_checkpoint, random_tokens
from forerun import _native
from products import (
    KERNELS,
    assert_products_match,
    group_maxima,
    normal,
    packed,
    padded,
    rounded_inputs,
    twin_of,
)

ROUNDED = [*FORMATS, "q8_0", "q4_0"]


@pytest.mark.parametrize(("format", "step"), [("q8_0", 0.5 / 127), ("q4_0", 1 / 8)])
def test_narrow_weights_are_within_a_step(format, step):
    weights = normal(0, 45, 70)
    error = np.abs(packed(format, weights).unpack() - weights)
    # The f16 scale adds a relative error of 2^-11.
    assert (error <= group_maxima(weights) * (step + 2**-11)).all()


def rms(values):
    return np.sqrt(np.square(values, dtype=np.float64).mean())


@pytest.mark.parametrize("inputs", [32, 70, 256, 480, 576, 960])
@pytest.mark.parametrize("tails", [1000, 3])
def test_wide_weights_are_about_as_fine_as_narrow_ones(inputs, tails):
    weights = np.random.default_rng(0).standard_t(tails, (200, inputs)).astype(np.float32)
    q8, q8_0, q4, q4_0 = (
        rms(packed(format, weights).unpack() - weights) for format in ("q8", "q8_0", "q4", "q4_0")
    )
    # The largest of 256 normal values is about 1.27 times the largest of 32.
    assert q8 < 1.35 * q8_0
    assert q4 < 1.02 * q4_0


@pytest.mark.parametrize(("wide", "narrow"), [("q8", "q8_0"), ("q4", "q4_0")])
@given(st.integers(1, 5000), st.integers(1, 20000))
def test_wide_weights_take_no_more_memory(wide, narrow, outputs, inputs):
    sizes = [_native.packed_bytes(_native.Format[one], outputs, inputs) for one in (wide, narrow)]
    assert sizes[0] <= sizes[1] or inputs <= 32


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("inputs", [64, 256, 576, 960])
@pytest.mark.parametrize("kind", ["normal", "outliers", "one sign"])
def test_rotation_keeps_the_rounding_of_inputs_small(kernels, inputs, kind):
    values = normal(0, 100, inputs) + (kind == "one sign") * np.float32(10)
    values[:, 5::64] *= 100 if kind == "outliers" else 1
    # A step is about 3 deviations over 127, and the error a step over the root of 12.
    assert rms(rounded_inputs(values, "q8", kernels) - values) < 0.0075 * rms(values)


def test_bf16_rounds_to_nearest_even():
    weights = normal(0, 33, 47)
    weights[0, :2] = [1 + 2**-8, 1 + 3 * 2**-8]
    expected = weights.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert np.array_equal(packed("bf16", weights).unpack(), expected)


@pytest.mark.parametrize("magnitude", [1e-7, 3e-5, 1e-3, 1, 700, 6e4])
def test_scales_round_like_float16(magnitude):
    weights = np.zeros((500, 32), np.float32)
    weights[:, 0] = np.random.default_rng(0).uniform(0.1, 1, 500) * magnitude * 127
    scales = (weights[:, 0] / np.float32(127)).astype(np.float16).astype(np.float32)
    assert np.array_equal(packed("q8_0", weights).unpack()[:, 0], scales * 127)


@pytest.mark.parametrize("format", ROUNDED)
@given(st.integers(1, 70), st.integers(1, 600), st.integers(1, 40), st.integers(0, 999))
def test_products_match_numpy_and_the_scalar_twin(format, outputs, inputs, rows, seed):
    bias = normal(seed + 2, outputs)
    weights, values = normal(seed, outputs, inputs), normal(seed + 1, rows, inputs)
    held = packed(format, padded(weights) if format == "q8" else weights).unpack()
    assert_products_match(packed(format, weights, bias), format, values, held, bias)


@pytest.mark.parametrize(("format", "top", "bottom"), [("q8_0", 127, -127), ("q4_0", 7, -8)])
def test_extreme_values_do_not_saturate(format, top, bottom):
    weights = np.array([[top] * 31 + [bottom], [bottom] * 32, [top, bottom] * 16], np.float32)
    values = np.array([[127] * 32, [-127] * 32, [127, -127] * 16], np.float32)
    # Among these, four levels all round up as far as they can.
    values = np.vstack([values, np.abs(normal(0, 2000, 32)), -np.abs(normal(1, 2000, 32))])
    assert_products_match(packed(format, weights), format, values, weights)


@pytest.mark.parametrize("format", ["q8", "q4"])
def test_a_span_of_extreme_values_does_not_overflow(format):
    """Rotated, a lone input has the same magnitude everywhere."""
    extremes = np.vstack([np.eye(256)[:20], -np.eye(256)[:20], [[1] * 256, [-1] * 256]])
    matrix = packed(format, values := extremes.astype(np.float32))
    assert_products_match(matrix, format, values, matrix.unpack())
    assert np.allclose(matrix.multiply(values, KERNELS[0]), values @ values.T, rtol=0.08, atol=0.1)


@pytest.mark.skipif("avx2" not in KERNELS, reason="needs AVX2")
@given(st.integers(0, 999), st.sampled_from([1e-20, 1e-3, 1, 1e20]))
def test_on_avx2_an_outlier_coarsens_only_its_three_neighbours(seed, size):
    values = np.random.default_rng(seed).standard_t(2, (8, 64)).astype(np.float32) * size
    fours = values.reshape(8, -1, 2, 2, 2)
    needs = np.maximum(*(np.maximum(s * fours, 0).sum((2, 4), keepdims=True) for s in (1, -1)))
    needs = np.broadcast_to(needs, fours.shape).reshape(values.shape)
    errors = np.abs(rounded_inputs(values, "q8_0", "avx2") - values)
    assert (errors <= (needs + group_maxima(needs) / 4096) / 122 / 2).all()


@pytest.mark.skipif("avx2" not in KERNELS, reason="needs AVX2")
@pytest.mark.parametrize(("tails", "share"), [(1000, 1), (3, 0.8)])
def test_avx2_rounds_inputs_no_worse_than_the_others(tails, share):
    values = np.random.default_rng(0).standard_t(tails, (500, 64)).astype(np.float32)
    ours, theirs = ((rounded_inputs(values, "q8_0", k) - values).std() for k in ("avx2", "scalar"))
    assert ours < share * theirs


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_huge_activation_is_held_exactly(kernels):
    values = normal(0, 50, 32)
    values[:, 5] += 300
    product = packed("q8_0", 127 * np.eye(32, dtype=np.float32)).multiply(values, kernels)
    assert np.allclose(product[:, 5] / 127, values[:, 5], rtol=1e-6, atol=0)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("format", ROUNDED)
@pytest.mark.parametrize(("rows", "bad"), [(3, 1), (27, 13), (27, 26)])
def test_a_nan_spoils_its_own_row_and_no_other(kernels, format, rows, bad):
    values = normal(1, rows, 64)
    values[bad, 40] = np.nan
    spoiled = np.isnan(packed(format, normal(0, 20, 64)).multiply(values, kernels))
    expected = [row == bad for row in range(rows)]
    assert spoiled.all(1).tolist() == spoiled.any(1).tolist() == expected


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("format", ROUNDED)
@pytest.mark.parametrize("inputs", [340, 1100])
def test_every_count_of_rows_gives_the_same_bits(kernels, format, inputs):
    matrix, values = packed(format, normal(0, 40, inputs)), normal(1, 135, inputs)
    twin = matrix.multiply(values, twin_of(kernels))
    for rows in range(1, len(values) + 1):
        assert np.array_equal(matrix.multiply(values[:rows], kernels), twin[:rows])


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_new_thread_needs_no_setting_up(kernels):
    matrix, values = packed("q8", normal(0, 40, 64)), normal(1, 32, 64)
    here = matrix.multiply(values, kernels)
    with ThreadPoolExecutor(1) as thread:
        assert np.array_equal(thread.submit(matrix.multiply, values, kernels).result(), here)


def test_amx_comes_first_where_linux_grants_it():
    """Kernels that fail their self-check are left out, and no other test would miss them."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("needs Linux on x86-64")
    if ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) != 0:
        pytest.skip("needs AMX")
    assert KERNELS[0] == "amx"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(4, 2, 16), (3, 3, 6), (7, 1, 40), (2, 2, 128)]
)
def test_whole_passes_match_the_scalar_twin(
    tmp_path, monkeypatch, format, heads, kv_heads, head_dim
):
    make_checkpoint(
        tmp_path,
        hidden_size=heads * 14,
        intermediate_size=75,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
    )
    tokens = random_tokens(75)
    for kernels in KERNELS:
        monkeypatch.setenv("FORERUN_KERNELS", twin_of(kernels))
        twin = logits_of(backend_for(tmp_path, format), tokens)
        monkeypatch.setenv("FORERUN_KERNELS", kernels)
        backend = backend_for(tmp_path, format)
        assert backend.kernels == kernels
        for chunk in (1, 2, 5, 13, 75):
            assert np.array_equal(logits_of(backend, tokens, chunk), twin)


@given(st.integers(1, 300), st.integers(1, 12), st.integers(0, 99))
def test_top_k_is_a_stable_sort(size, k, seed):
    scores = normal(seed, size).round(1)
    assert [token for token, _ in _native.top_k(scores, k)] == np.argsort(-scores, stable=True)[
        :k
    ].tolist()


@given(st.integers(0, 2**64 - 1), st.floats(0, 30))
def test_skipping_hopeless_tokens_changes_no_noisy_rank(key, spread):
    noise = dict(_native.top_k(np.zeros(1000, np.float32), 1000, key))
    scores = normal(0, 1000) * np.float32(spread)
    expected = sorted(noise, key=lambda token: -(float(scores[token]) + noise[token]))[:3]
    assert [token for token, _ in _native.top_k(scores, 3, key)] == expected


@given(st.integers(0, 2**64 - 1), st.integers(0, 999))
def test_a_floor_is_the_same_as_striking_out_what_is_under_it(key, place):
    scores = normal(0, 1000).round(1)
    struck = np.where(scores < scores[place], -np.inf, scores)
    assert _native.top_k(scores, 8, key, scores[place]) == _native.top_k(struck, 8, key)


@given(st.integers(0, 999), st.none() | st.integers(0, 99))
def test_a_nan_anywhere_comes_back_alone(place, key):
    scores = normal(0, 1000) * 100
    scores[place] = np.nan
    [(token, score)] = _native.top_k(scores, 3, key)
    assert token == place
    assert np.isnan(score)
