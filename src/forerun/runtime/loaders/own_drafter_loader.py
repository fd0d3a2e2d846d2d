"""The loader of a drafter that ships with a model, and borrows tables from its native target."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Format
from forerun.backends.base import Backend
from forerun.backends.native.footprint import page_bytes
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.native_own_drafters import NativeAssistant, NativeMtp
from forerun.backends.native.packed_model import PackedWeights
from forerun.models.own_drafters import AssistantSpec, MtpSpec
from forerun.runtime.loaders.base import MemoryPlan, tapped_page_bytes
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.system.memory import available_memory
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.packed.layout import PRECISIONS, OwnDrafterLayout, Precision
from forerun.weights.packed.packed_cache import load_packed


def _precision(spec: MtpSpec | AssistantSpec, target: NativeLoader) -> Precision:
    if isinstance(spec, AssistantSpec):  # most of an assistant is its LM head
        return Precision("q8", Format.q8, Format.q4)
    return PRECISIONS["q4" if target.precision_name == "q4" else "q8"]


class OwnDrafterLoader:
    survives_fork = True
    recurrent_state_pages = 0

    def __init__(
        self, files: Checkpoint, spec: MtpSpec | AssistantSpec, target: NativeLoader
    ) -> None:
        self._files, self._spec = files, spec
        self.name, self.identity, self.context = files.name, files.identity, spec.context
        precision = files.own_precision(spec) or _precision(spec, target)
        if isinstance(
            spec, MtpSpec
        ):  # an MTP layer may be packed from the same files as the target
            precision = replace(precision, name=f"{precision.name}_mtp")
        self._layout = OwnDrafterLayout(spec, precision)
        self.weight_bytes = self._layout.size
        self.page_bytes = page_bytes(spec) + tapped_page_bytes(spec)
        self._packed: NDArray[np.uint8] | None = None

    def free_memory(self) -> int:
        return available_memory()

    def read(self, pool: _native.Pool) -> NDArray[np.uint8]:
        """Reads and packs the weights: the part of loading that can fail. It needs no target."""
        if self._packed is None:
            self._packed = load_packed(self._files, self._layout, pool).data
        return self._packed

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> NativeMtp:
        assert isinstance(target, NativeBackend)
        spec, lacking = self._spec, {"embedding", "head"} - self._layout.tensors.keys()
        borrowed = {role: target.weights.matrix(role) for role in lacking}
        weights = PackedWeights(self._layout, self.read(pool), borrowed)
        if isinstance(spec, AssistantSpec):
            return NativeAssistant(spec, weights, target)
        return NativeMtp(spec, weights, target, KvMemory(spec, plan.pages, plan.idle_pages))
