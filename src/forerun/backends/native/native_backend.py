"""The backend that runs on the CPU kernels."""

import os
from collections.abc import Sequence
from functools import partial

from forerun import _native
from forerun.backends.base import CHUNK_TOKENS
from forerun.backends.host_result import HostResult
from forerun.backends.native.footprint import page_bytes, recurrent_state_pages
from forerun.backends.native.packed_model import PackedWeights, native_weights
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment, paged, store_hidden_states
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool, SlotPairs
from forerun.kv.stateful_manager import StatefulKvManager
from forerun.models.spec import ModelSpec
from forerun.system.memory import Memory
from forerun.utils.arrays import Floats
from forerun.utils.checks import check_choice

_ROWS_PER_EXPERT = 32  # a prefill chunk is sized to give each expert about this many rows
_MAX_CHUNK_TOKENS = 256  # limits that chunk


def chosen_kernels() -> str:
    supported = _native.supported_kernels()
    forced = os.environ.get("FORERUN_KERNELS")
    return check_choice("FORERUN_KERNELS, on this processor,", forced or supported[0], supported)


class KvMemory:
    """The bytes of a model's KV pages. A page is resident from its first use until its release."""

    def __init__(self, spec: ModelSpec, pages: int, max_idle: int | None = None) -> None:
        size = page_bytes(spec)
        memory = Memory(pages * size, sparse=True)
        self.bytes = memory.bytes

        def discard(page: int) -> None:
            memory.discard(page * size, (page + 1) * size)

        self.pages = PagePool(pages, _native.PAGE_SLOTS, discard, max_idle)
        self.pages.on_allocate = lambda page: memory.claim(page * size, (page + 1) * size)


def _copy_slots(model: _native.Model, pairs: SlotPairs) -> None:
    size = _native.PAGE_SLOTS
    runs: list[tuple[int, list[int]]] = []  # each run fills consecutive slots of one page
    for source, target in pairs:
        if runs and target % size and target == runs[-1][0] + len(runs[-1][1]):
            runs[-1][1].append(source)
        else:
            runs.append((target, [source]))
    for first, sources in runs:
        pages = [slot // size for slot in (first, *sources)]
        positions = [size * number + slot % size for number, slot in enumerate(sources, 1)]
        model.move(pages, positions, first % size)


def _new_kv(spec: ModelSpec, model: _native.Model, pages: PagePool) -> KvManager:
    copy = partial(_copy_slots, model)
    if size := recurrent_state_pages(spec):
        return StatefulKvManager(pages, copy, model, size)
    return KvManager(pages, copy)


def _chunk_tokens(spec: ModelSpec) -> int:
    if not (experts := spec.experts):
        return CHUNK_TOKENS
    chunks = _ROWS_PER_EXPERT * experts.count // experts.chosen // CHUNK_TOKENS
    return min(max(chunks, 1) * CHUNK_TOKENS, _MAX_CHUNK_TOKENS)


class NativeBackend:
    """A model on the C++ kernels. With `borrowed`, it uses another backend's KV cache."""

    exact = True
    padded_sizes: Sequence[int] = ()

    def __init__(
        self,
        weights: PackedWeights,
        pool: _native.Pool,
        context: int,
        memory: KvMemory,
        rope_context: int | None = None,
        borrowed: KvManager | None = None,
    ) -> None:
        layout = weights.layout
        self.weights = weights
        self.pool = pool
        self.vocabulary = layout.spec.vocabulary
        self.context = context
        self.kernels = chosen_kernels()
        kv = " with q8 KV" if layout.spec.attention.quantises_kv else ""
        self.description = f"native {layout.precision.name}{kv} on {self.kernels}"
        self.chunk_tokens = _chunk_tokens(layout.spec)
        self.bytes_per_pass = layout.bytes_per_pass

        self.memory = memory
        self.kv_share = page_bytes(layout.spec) / _native.PAGE_SLOTS / layout.bytes_per_pass
        self.rope_context = rope_context or context
        self.model = self._build(native_weights(weights, self.rope_context))
        self.kv = borrowed or _new_kv(layout.spec, self.model, memory.pages)
        self._stores_hidden_states = borrowed is None

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        taps = self.kv.hidden.taps if self._stores_hidden_states else ()
        logits, hidden = self._run(segments, taps)
        if taps:
            store_hidden_states(self.kv, segments, hidden.reshape(-1, len(taps), hidden.shape[1]))
        return HostResult(logits)

    def table(self, role: str) -> Floats:
        return self.weights.matrix(role).unpack()

    def _build(self, weights: _native.Weights) -> _native.Model:
        return _native.Model(weights, self.context, self.memory.bytes, self.kernels, self.pool)

    def _run(
        self,
        segments: Sequence[Segment],
        taps: Sequence[int],
        hidden_states: Floats | None = None,
        scored: Sequence[int] = (),
    ) -> tuple[Floats, Floats]:
        kv = self.kv
        recurrent_states = (
            [kv.state(segment.sequence) for segment in segments]
            if isinstance(kv, StatefulKvManager)
            else []
        )
        return self.model.forward(
            self._native_segments(segments), taps, hidden_states, scored, recurrent_states
        )

    def _native_segments(self, segments: Sequence[Segment]) -> "_native._Segments":
        return [
            (tree.tokens, tree.parents, pages, start, cached, outputs)
            for tree, pages, start, outputs, cached in paged(self.kv, segments)
        ]
