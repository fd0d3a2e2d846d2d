"""Checks a packed matrix's products against numpy, and each kernel against its scalar twin."""

import numpy as np

from forerun import _native

KERNELS = _native.supported_kernels()
POOL = _native.Pool(2)
WIDE = ("q8", "q4", "q4_k", "q5_k", "q6_k")


def twin_of(kernels):
    return "avx2-twin" if kernels.startswith(("avx2", "avx512bw")) else "scalar"


def packed(format, weights, bias=None):
    format = _native.Format[format]
    data = np.zeros(_native.packed_bytes(format, *weights.shape), np.uint8)
    assert _native.pack(format, len(weights), 0, weights, data, POOL)
    return _native.Matrix(format, *weights.shape, data, bias)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def padded(values, multiple=32):
    return np.pad(values, ((0, 0), (0, -values.shape[1] % multiple)))


def group_maxima(values, size=32):
    maxima = padded(np.abs(values), size).reshape(len(values), -1, size).max(2)
    return maxima.repeat(size, 1)[:, : values.shape[1]]


def assert_products_match(matrix, format, values, weights, bias=0):
    """At q8, `weights` has the columns that pad it too, since rotation rounds those as well."""
    for kernels in KERNELS:
        product = matrix.multiply(values, kernels)
        assert np.array_equal(product, matrix.multiply(values, twin_of(kernels)))
        rounded = values if format == "bf16" else rounded_inputs(values, format, kernels)
        # What is left is float32 rounding, of about 2^-24 for each term's size.
        bound = 1e-6 * (np.abs(rounded) @ np.abs(weights).T + np.abs(bias))
        if format == "q8":  # rotated, every input meets every weight
            bound += 3e-7 * np.outer(*(np.linalg.norm(one, axis=1) for one in (rounded, weights)))
        assert (np.abs(product - (rounded @ weights.astype(np.float64).T + bias)) <= bound).all()


def rounded_inputs(values, format, kernels):
    stepped = format in ("q8_0", "iq4_nl", "iq4_xs") and twin_of(kernels) == "avx2-twin"
    if stepped or format == "q8":
        # The identity shows how they were rounded; tests of their own bound that.
        values = values if stepped else padded(values)
        identity = packed("q8_0" if stepped else "q8", 127 * np.eye(values.shape[1], dtype="f"))
        return identity.multiply(values, kernels) / identity.unpack().diagonal()
    scales = group_maxima(values, 256 if format in WIDE else 32) / np.float32(127)
    return np.rint(values * (1 / scales)) * scales
