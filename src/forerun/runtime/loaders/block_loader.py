"""The loader of a block drafter, which runs on the native backend whatever its target runs on."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.base import Backend, TargetBackend
from forerun.backends.native.footprint import page_bytes
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.native_block import NativeBlockDrafter
from forerun.backends.native.packed_model import PackedWeights
from forerun.errors import ModelError
from forerun.runtime.loaders.base import MemoryPlan, TargetLoader, tapped_page_bytes
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.system.memory import Memory, available_memory
from forerun.weights.block_checkpoint import BlockDrafterCheckpoint
from forerun.weights.packed.layout import BlockDrafterLayout, Precision
from forerun.weights.packed.packed_cache import load_packed
from forerun.weights.packed.packing import NOT_FINITE


class NativeBlockDrafterLoader:
    """Loads a block drafter, which may borrow the target's embedding table and LM head.

    A native target's packed tables are shared. Any other target's are copied.
    """

    survives_fork = True
    recurrent_state_pages = 0

    def __init__(
        self, files: BlockDrafterCheckpoint, target: TargetLoader, precision: Precision
    ) -> None:
        spec = files.spec
        self._files, self._layout = files, BlockDrafterLayout(spec, precision)
        self.name, self.identity, self.context = files.name, files.identity, spec.context
        self._target_name = target.name
        table_bytes = _native.packed_bytes(precision.tables, target.vocabulary, target.hidden)
        copies = 0 if isinstance(target, NativeLoader) else len(spec.borrowed)
        self.weight_bytes = self._layout.size + copies * table_bytes
        self.page_bytes = page_bytes(spec) + tapped_page_bytes(spec)
        self._packed: NDArray[np.uint8] | None = None

    def free_memory(self) -> int:
        return available_memory()

    def read(self, pool: _native.Pool) -> NDArray[np.uint8]:
        """Reads and packs the weights, which needs no target."""
        if self._packed is None:
            self._packed = load_packed(self._files, self._layout, pool).data
        return self._packed

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> NativeBlockDrafter:
        files, spec, lender = self._files, self._files.spec, cast(TargetBackend, target)
        borrowed = {role: self._table(lender, role, pool) for role in spec.borrowed}
        weights = PackedWeights(self._layout, self.read(pool), borrowed)
        context = min(plan.context, self.context)
        memory = KvMemory(spec, plan.pages, plan.idle_pages)
        return NativeBlockDrafter(
            spec, weights, pool, context, memory, files.token_ids, lender.vocabulary
        )

    def _table(self, target: TargetBackend, role: str, pool: _native.Pool) -> _native.Matrix:
        if isinstance(target, NativeBackend):
            return target.weights.matrix(role)
        values, format = np.ascontiguousarray(target.table(role)), self._layout.precision.tables
        outputs, inputs = values.shape
        if inputs != self._files.spec.hidden:
            raise ModelError(
                f"{self.name} cannot borrow the {role} of {self._target_name}, which is {inputs} "
                "wide; use the model that it was made for, or another --draft"
            )
        packed = Memory(_native.packed_bytes(format, outputs, inputs)).bytes
        if not _native.pack(format, outputs, 0, values, packed, pool):
            raise ModelError(f"the {role} of {self._target_name} {NOT_FINITE}; check its files")
        return _native.Matrix(format, outputs, inputs, packed)
