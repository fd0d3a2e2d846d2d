"""A q4 copy of a draft model's output matrix, which picks the logits that are worth computing."""

from dataclasses import replace

from forerun import _native
from forerun._native import Format
from forerun.backends.native.packed_model import PackedWeights
from forerun.system.memory import Memory
from forerun.weights.packed.layout import Layout

# Of the bytes that a step reads. Saving less is not worth the copy's memory.
_LEAST_SAVING = 0.08
_ROWS_AT_ONCE = 1024


def rough_head_bytes(layout: Layout) -> int:
    """Zero if the model is better off without one."""
    head = layout.tensors["head"]
    size = _native.packed_bytes(Format.q4, *head.shape)
    return size if head.end - head.start - size > _LEAST_SAVING * layout.bytes_per_pass else 0


def with_rough_head(weights: PackedWeights, pool: _native.Pool) -> PackedWeights:
    if not (size := rough_head_bytes(weights.layout)):
        return weights
    head, (outputs, inputs) = weights.matrix("head"), weights.layout.tensors["head"].shape
    packed = Memory(size).bytes
    for first in range(0, outputs, _ROWS_AT_ONCE):
        rows = head.rows(range(first, min(first + _ROWS_AT_ONCE, outputs)))
        _native.pack(Format.q4, outputs, first, rows, packed, pool)
    rough = _native.Matrix(Format.q4, outputs, inputs, packed)
    return replace(weights, borrowed={**weights.borrowed, "rough_head": rough})
