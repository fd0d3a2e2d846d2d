"""A block drafter on the CPU kernels."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.host_result import HostResult
from forerun.backends.native.native_backend import KvMemory, NativeBackend
from forerun.backends.native.packed_model import PackedWeights
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.models.dflash import BlockDrafterSpec
from forerun.utils.arrays import Array, Floats

_SELECTOR_ROLES = ("selector_hidden", "selector_previous", "selector_next")


class NativeBlockDrafter(NativeBackend):
    """A block drafter on the C++ kernels. `token_ids` has the token that each output scores."""

    def __init__(
        self,
        spec: BlockDrafterSpec,
        weights: PackedWeights,
        pool: _native.Pool,
        context: int,
        memory: KvMemory,
        token_ids: NDArray[np.int64],
        target_vocabulary: int,
    ) -> None:
        self.spec = spec
        super().__init__(weights, pool, context, memory)
        self.vocabulary = target_vocabulary
        self._embedded = target_vocabulary if "embedding" in spec.borrowed else spec.vocabulary
        in_order = np.array_equal(token_ids, np.arange(spec.vocabulary))
        self._token_ids = None if in_order else token_ids
        self._matrices: dict[str, _native.Matrix] = {
            role: weights.matrix(role)
            for role in ("fuse", "markov_in", "markov_out", "confidence", *_SELECTOR_ROLES)
            if role in weights.layout.tensors
        }
        keys = sum(math.prod(layer.matrices["key"]) for layer in spec.layers)
        fuse = math.prod(weights.layout.tensors["fuse"].shape)
        self.context_share = (fuse + 2 * keys) / spec.active_parameters

    def fuse(self, taps: Array) -> Floats:
        rows = self._product("fuse", taps if isinstance(taps, np.ndarray) else taps.cpu().numpy())
        rms = np.sqrt(np.square(rows).mean(1, keepdims=True) + self.spec.norm_epsilon)
        fused: Floats = rows / rms * self.weights.vector("context_norm")
        return fused

    def forward(
        self, segments: Sequence[Segment], states: Sequence[Floats] = (), nearby: Iterable[int] = ()
    ) -> PassResult:
        segments = [
            segment._replace(
                tree=segment.tree._replace(
                    tokens=_in_vocabulary(segment.tree.tokens, self._embedded)
                )
            )
            for segment in segments
        ]
        if states:
            self.model.store_context(self._native_segments(segments), np.concatenate(states))
            return HostResult(np.empty((0, self.vocabulary), np.float32))
        logits, finals = self._run(segments, [len(self.spec.layers)])
        wanted = [
            row >= segment.rows - segment.outputs
            for segment in segments
            for row in range(segment.rows)
        ]
        # The final norm's weights include the logits' multiplier.
        return HostResult(logits, finals[wanted] / np.float32(self.spec.scales.logits))

    def logits_after(
        self, blocks: PassResult, rows: Sequence[int], previous: Sequence[int]
    ) -> tuple[PassResult, list[float]]:
        spec, features = self.spec, blocks.hidden_states[rows]
        # An LM head borrowed from the target has the target's padding.
        logits = HostResult(blocks.logits[rows]).resized(spec.outputs).logits
        if spec.selector_rank:
            logits = self._selected(logits, features, previous)
        if spec.markov_rank:
            vectors = self._matrices["markov_in"].rows(_in_vocabulary(previous, spec.vocabulary))
            logits += self._product("markov_out", vectors)
            features = np.concatenate([features, vectors], 1)
        confidences = np.zeros(len(rows), np.float32)
        if spec.confidence_inputs:
            confidences = self._product("confidence", features[:, : spec.confidence_inputs])[:, 0]
        if self._token_ids is not None:
            reduced, logits = logits, np.full((len(rows), spec.vocabulary), -np.inf, np.float32)
            logits[:, self._token_ids] = reduced
        return HostResult(logits).resized(self.vocabulary), np.nan_to_num(confidences).tolist()

    def _selected(self, logits: Floats, states: Floats, previous: Sequence[int]) -> Floats:
        """DFlash 2's scores: each row's best tokens are scored again, and the others ruled out."""
        spec, scores = self.spec, np.full_like(logits, -np.inf)
        before = self._matrices["selector_previous"].rows(_in_vocabulary(previous, spec.vocabulary))
        for row, query in enumerate(before * self._product("selector_hidden", states)):
            if ids := [token for token, _ in _native.top_k(logits[row], spec.selector_candidates)]:
                after = self._matrices["selector_next"].rows(ids)
                scores[row, ids] = logits[row, ids] + (after * query).sum(1)
        return scores

    def _product(self, role: str, rows: Floats) -> Floats:
        return self._matrices[role].multiply(rows, self.kernels, self.pool)


def _in_vocabulary(tokens: Sequence[int], vocabulary: int) -> list[int]:
    """Replaces tokens beyond the drafter's tables with 0. The target's padding may reach there."""
    return [token if token < vocabulary else 0 for token in tokens]
