"""An EAGLE-3 draft head on the CPU kernels."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import GROUP
from forerun.backends.host_result import HostResult
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.packed_model import PackedWeights
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.models.eagle3 import DraftHeadSpec
from forerun.utils.arrays import Floats

_LANES = np.arange(GROUP)


class NativeDraftHead(NativeBackend):
    """An EAGLE-3 draft head on the C++ kernels.

    `token_ids` has the target's token id for each output. The first `frequent` outputs are always
    scored, and the rest only in groups with a `nearby` token. A draft head is hardly ever right
    about a rare token unless it copies it, and scoring them all would take most of its time.
    """

    def __init__(
        self,
        spec: DraftHeadSpec,
        weights: PackedWeights,
        pool: _native.Pool,
        context: int,
        memory: KvMemory,
        token_ids: NDArray[np.int64],
        frequent: int,
    ) -> None:
        self.spec = spec
        super().__init__(weights, pool, context, memory)
        # Outputs are scored in groups. The last group's padding maps to an extra, unused column.
        padded = np.pad(token_ids, (0, -len(token_ids) % GROUP), constant_values=spec.vocabulary)
        self._token_ids = padded.reshape(-1, GROUP)
        self._group_of = np.zeros(spec.vocabulary, np.intp)
        self._group_of[token_ids] = np.arange(len(token_ids)) // GROUP
        self._always_scored = np.arange(len(self._token_ids)) * GROUP < frequent
        self._fuse = weights.matrix("fuse")
        self._tap_norms = np.array([weights.vector(role) for role in spec.tap_norms])

    def fuse(self, taps: Floats) -> Floats:
        rows = taps
        if len(self._tap_norms):
            parts = rows.reshape(len(rows), *self._tap_norms.shape)
            rms = np.sqrt(np.square(parts).mean(2, keepdims=True) + self.spec.norm_epsilon)
            rows = (parts / rms * self._tap_norms).reshape(rows.shape)
        return self._fuse.multiply(rows, self.kernels, self.pool)

    def forward(
        self, segments: Sequence[Segment], states: Sequence[Floats] = (), nearby: Iterable[int] = ()
    ) -> PassResult:
        ends = np.cumsum([segment.rows for segment in segments])
        inputs = np.concatenate(states or [np.zeros((ends[-1], self.spec.hidden), np.float32)])
        wanted = self._always_scored.copy()
        wanted[self._group_of[np.fromiter(nearby, np.intp)]] = True
        groups = wanted.nonzero()[0]
        scores, next_hidden = self._run(segments, [len(self.spec.layers)], inputs, groups.tolist())
        ids, columns = self._token_ids[groups].ravel(), (groups[:, None] * GROUP + _LANES).ravel()
        logits = np.full((len(scores), self.vocabulary + 1), -np.inf, np.float32)
        for row, row_scores in zip(logits, scores, strict=True):
            row[ids] = row_scores.take(columns, mode="clip")
        outputs = zip(segments, ends, strict=True)
        rows = [row for segment, end in outputs for row in range(end - segment.outputs, end)]
        return HostResult(logits[:, :-1], next_hidden[rows])
