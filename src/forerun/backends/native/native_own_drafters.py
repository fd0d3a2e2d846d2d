"""Drafters that ship with a model (MTP layers, Gemma 4's assistant) on the CPU kernels."""

from collections.abc import Iterable, Sequence

import numpy as np

from forerun import _native
from forerun.backends.host_result import HostResult
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.packed_model import PackedWeights
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.kv.manager import KvManager
from forerun.models.eagle3 import DraftHeadSpec
from forerun.utils.arrays import Floats


class NativeMtp(NativeBackend):
    """A multi-token prediction (MTP) draft head.

    Its first input is the target's final hidden state, unchanged; later steps take its own.
    """

    def __init__(
        self,
        spec: DraftHeadSpec,
        weights: PackedWeights,
        target: NativeBackend,
        memory: KvMemory,
        borrowed: KvManager | None = None,
    ) -> None:
        self.spec = spec
        super().__init__(weights, target.pool, target.context, memory, borrowed=borrowed)

    def fuse(self, taps: Floats) -> Floats:
        return taps

    def forward(
        self, segments: Sequence[Segment], states: Sequence[Floats] = (), nearby: Iterable[int] = ()
    ) -> PassResult:
        wanted = [
            row >= segment.rows - segment.outputs
            for segment in segments
            for row in range(segment.rows)
        ]
        blank = np.zeros((len(wanted), self.spec.target_hidden), np.float32)
        inputs = np.concatenate(states) if states else blank
        logits, finals = self._run(segments, [len(self.spec.layers)], inputs)
        return HostResult(logits, self._next_hidden(finals[wanted]))

    def _next_hidden(self, finals: Floats) -> Floats:
        return finals


class NativeAssistant(NativeMtp):
    """Gemma 4's assistant. It attends to the target's committed KV, and writes no KV itself."""

    def __init__(self, spec: DraftHeadSpec, weights: PackedWeights, target: NativeBackend) -> None:
        self._target_model, self._next_state = target.model, weights.matrix("next_state")
        super().__init__(spec, weights, target, target.memory, target.kv)

    def _build(self, weights: _native.Weights) -> _native.Model:
        return _native.Model(weights, self._target_model, self.kernels, self.pool)

    def _next_hidden(self, finals: Floats) -> Floats:
        return self._next_state.multiply(finals, self.kernels, self.pool) if len(finals) else finals
