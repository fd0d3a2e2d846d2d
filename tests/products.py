"""Checks a packed matrix's products against numpy, and each kernel against its scalar twin."""

import numpy as np

from forerun import _native

KERNELS = _native.supported_kernels()
POOL = _native.Pool(2)


def twin_of(kernels):
    return "avx2-twin" if kernels.startswith(("avx2", "avx512bw")) else "scalar"


def packed(format, weights, bias=None):
    format = _native.Format[format]
    data = np.zeros(_native.packed_bytes(format, *weights.shape), np.uint8)
    assert _native.pack(format, len(weights), 0, weights, data, POOL)
    return _native.Matrix(format, *weights.shape, data, bias)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def group_maxima(values):
    padded = np.pad(np.abs(values), ((0, 0), (0, -values.shape[1] % 32)))
    return padded.reshape(len(values), -1, 32).max(2).repeat(32, 1)[:, : values.shape[1]]


def assert_products_match(matrix, format, values, weights, bias=0):
    for kernels in KERNELS:
        product = matrix.multiply(values, kernels)
        assert np.array_equal(product, matrix.multiply(values, twin_of(kernels)))
        rounded = values if format == "bf16" else rounded_inputs(values, format, kernels)
        # What is left is float32 rounding, of about 2^-24 for each term's size.
        bound = 1e-6 * (np.abs(rounded) @ np.abs(weights).T + np.abs(bias))
        assert (np.abs(product - (rounded @ weights.astype(np.float64).T + bias)) <= bound).all()


def rounded_inputs(values, format, kernels):
    if format in ("q8", "iq4_nl", "iq4_xs") and twin_of(kernels) == "avx2-twin":
        # The identity shows how they were rounded; a test of its own bounds that.
        return (
            packed("q8", 127 * np.eye(values.shape[1], dtype=np.float32)).multiply(values, kernels)
            / 127
        )
    scales = group_maxima(values) / np.float32(127)
    return np.rint(values * (1 / scales)) * scales
