"""Converts a checkpoint's tensors to a layout's formats."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.utils.progress import progress_bar
from forerun.weights.packed.layout import Layout, Tensor
from forerun.weights.tensor_reader import TensorReader

# 16 MB as floats. No more of a checkpoint than this is in memory at once.
_WEIGHTS_PER_SLICE = 4 << 20
NOT_FINITE = "holds NaN, infinite or enormous values"


def pack(
    reader: TensorReader, layout: Layout, into: NDArray[np.uint8], pool: _native.Pool, label: str
) -> None:
    with progress_bar(label, layout.size) as show:
        for tensor in layout.distinct_tensors:
            for end in _pack_tensor(reader, tensor, into, pool):
                show(end)


def _pack_tensor(
    reader: TensorReader, tensor: Tensor, into: NDArray[np.uint8], pool: _native.Pool
) -> Iterator[int]:
    """Packs one tensor, yielding progress as a byte offset into the whole layout."""
    if tensor.format is None:
        values = reader.rows(tensor, 0, tensor.shape[0])
        if not np.isfinite(values).all():
            raise reader.tensor_error(tensor, NOT_FINITE)
        into[tensor.start : tensor.end] = values.ravel().view(np.uint8)
        return
    outputs, inputs = tensor.shape[-2:]
    step = max(_WEIGHTS_PER_SLICE // inputs // _native.GROUP, 1) * _native.GROUP
    for index, packed in enumerate(into[tensor.start : tensor.end].reshape(tensor.count, -1)):
        for first in range(0, outputs, step):
            start, end = (index * outputs + row for row in (first, min(first + step, outputs)))
            if (blocks := reader.quantised_blocks(tensor, start, end)) is not None:
                finite = _native.pack_ggml(tensor.format, outputs, first, blocks, packed, pool)
            else:
                rows = reader.rows(tensor, start, end)
                finite = _native.pack(tensor.format, outputs, first, rows, packed, pool)
            if not finite:
                raise reader.tensor_error(tensor, NOT_FINITE)
            yield tensor.start + len(packed) * end // outputs
