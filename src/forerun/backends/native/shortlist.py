"""The rough head: a q4 copy of a draft model's LM head, which shortlists the logits to compute."""

from dataclasses import replace

from forerun import _native
from forerun._native import Format
from forerun.backends.native.packed_model import PackedWeights
from forerun.system.memory import Memory
from forerun.weights.packed.layout import Layout

# As a fraction of the bytes that a pass reads. Saving less is not worth the copy's memory.
_MIN_SAVING = 0.08
_PACK_BATCH_ROWS = 1024


def rough_head_bytes(layout: Layout) -> int:
    """The size of the rough head, or 0 if it would save too little."""
    lm_head = layout.tensors["head"]
    size = _native.packed_bytes(Format.q4, *lm_head.shape)
    return size if lm_head.end - lm_head.start - size > _MIN_SAVING * layout.bytes_per_pass else 0


def with_rough_head(weights: PackedWeights, pool: _native.Pool) -> PackedWeights:
    if not (size := rough_head_bytes(weights.layout)):
        return weights
    lm_head, (outputs, inputs) = weights.matrix("head"), weights.layout.tensors["head"].shape
    packed = Memory(size).bytes
    for first in range(0, outputs, _PACK_BATCH_ROWS):
        rows = lm_head.rows(range(first, min(first + _PACK_BATCH_ROWS, outputs)))
        _native.pack(Format.q4, outputs, first, rows, packed, pool)
    rough = _native.Matrix(Format.q4, outputs, inputs, packed)
    return replace(weights, borrowed={**weights.borrowed, "rough_head": rough})
