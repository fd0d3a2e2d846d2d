"""An EAGLE-3 head on the CPU kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.base import HeadResult, Segment, pass_size
from forerun.backends.native import KvMemory, NativeBackend
from forerun.models.head import HeadLayout
from forerun.tree import Floats


class NativeHead(NativeBackend):
    """`token_ids` says which of the target's tokens each of its outputs scores."""

    def __init__(
        self,
        layout: HeadLayout,
        weights: NDArray[np.uint8],
        pool: _native.Pool,
        context: int,
        kv: KvMemory,
        token_ids: NDArray[np.int64],
    ) -> None:
        spec = self.spec = layout.spec
        super().__init__(
            layout,
            weights,
            pool,
            context,
            kv,
            norm_before_residual=spec.norm_before_residual,
            norm_output=spec.norm_output,
        )
        self._token_ids = token_ids
        self._fuse = self._matrix("fuse")
        self._tap_norms = np.array([self._vector(role) for role in spec.tap_norms])

    def fuse(self, taps: Floats) -> Floats:
        if len(self._tap_norms):
            parts = taps.reshape(len(taps), *self._tap_norms.shape)
            sizes = np.sqrt(np.square(parts).mean(2, keepdims=True) + self.spec.norm_epsilon)
            taps = (parts / sizes * self._tap_norms).reshape(taps.shape)
        return self._fuse.multiply(taps, self.kernels, self.pool)

    def forward(self, segments: Sequence[Segment], states: Floats | None = None) -> HeadResult:
        if states is None:
            states = np.zeros((pass_size(segments)[0], self.spec.hidden), np.float32)
        scores, following = self._run(segments, [self.spec.layers], states)
        logits = np.full((len(scores), self.vocabulary), -np.inf, np.float32)
        for row, some in zip(logits, scores, strict=True):
            row[self._token_ids] = some
        ends = np.cumsum([len(one.tree.tokens) - one.cached for one in segments])
        outputs = zip(segments, ends, strict=True)
        rows = [row for segment, end in outputs for row in range(end - segment.outputs, end)]
        return HeadResult(logits, following[rows])
