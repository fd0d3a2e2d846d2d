"""The backend that runs on the CPU kernels."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.base import (
    CHUNK_TOKENS,
    LogitsTable,
    PassResult,
    Segment,
    in_line,
    keep_states,
)
from forerun.kv.hidden_states import HiddenStates
from forerun.kv.pages import PagePool
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.utils.checks import check_choice
from forerun.utils.machine import Memory
from forerun.weights.layout import Layout


def chosen_kernels() -> str:
    supported = _native.supported_kernels()
    forced = os.environ.get("FORERUN_KERNELS")
    return check_choice("FORERUN_KERNELS, on this processor,", forced or supported[0], supported)


def page_bytes(spec: ModelSpec) -> int:
    return _native.kv_page_bytes(spec.layers, spec.kv_heads, spec.head_dim)


class KvMemory:
    """A page is resident from its first use until it is released."""

    def __init__(self, spec: ModelSpec, pages: int, most_idle: int | None = None) -> None:
        size = page_bytes(spec)
        memory = Memory(pages * size)
        self.bytes = memory.bytes

        def discard(page: int) -> None:
            memory.discard(page * size, (page + 1) * size)

        self.pages = PagePool(pages, _native.PAGE_SLOTS, discard, most_idle)


class NativeBackend:
    def __init__(
        self,
        layout: Layout,
        weights: NDArray[np.uint8],
        pool: _native.Pool,
        context: int,
        kv: KvMemory,
        rope_context: int | None = None,
        **head_options: bool,
    ) -> None:
        self.layout = layout
        self.weights = weights
        self.pool = pool
        self.vocabulary = layout.spec.vocabulary
        self.context = context
        self.kernels = chosen_kernels()
        self.description = f"native {layout.precision.name} on {self.kernels}"
        self.chunk_tokens = CHUNK_TOKENS
        self.bytes_per_pass = layout.bytes_per_pass

        self.kv = kv
        self.pages = kv.pages
        self.kv_share = page_bytes(layout.spec) / _native.PAGE_SLOTS / layout.bytes_per_pass
        self._model = self._build_model(rope_context or context, head_options)
        self.hidden = HiddenStates(layout.spec.layers, layout.spec.hidden, kv.pages)

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        taps = self.hidden.taps
        logits, states = self._run(segments, taps)
        if taps:
            keep_states(self.hidden, segments, states.reshape(-1, len(taps), self.hidden.width))
        return LogitsTable(logits)

    def move(self, pages: Sequence[int], sources: Sequence[int], first: int) -> None:
        if not in_line(sources, first):
            self._model.move(pages, sources, first)
            self.hidden.move(pages, sources, first)

    def table(self, role: str) -> Floats:
        return self._matrix(role).unpack()

    def _run(
        self,
        segments: Sequence[Segment],
        taps: Sequence[int],
        states: Floats | None = None,
        scored: Sequence[int] = (),
    ) -> tuple[Floats, Floats]:
        fields = [
            (tree.tokens, tree.parents, pages, start, cached, outputs)
            for tree, pages, start, outputs, cached in segments
        ]
        return self._model.forward(fields, taps, states, scored)

    def _build_model(self, rope_context: int, head_options: dict[str, bool]) -> _native.Model:
        spec, vector, matrix = self.layout.spec, self._vector, self._matrix
        ropes = list(dict.fromkeys(spec.ropes))
        return _native.Model(
            embedding=matrix("embedding"),
            layers=[
                (
                    {role: matrix(f"{layer}.{role}") for role in spec.matrices},
                    {role: vector(f"{layer}.{role}") for role in spec.family.norms},
                    ropes.index(spec.ropes[layer]),
                    spec.windows[layer],
                )
                for layer in range(spec.layers)
            ],
            final_norm=vector("final_norm"),
            head=matrix("head"),
            ropes=[(rope.for_context(rope_context), rope.magnitude) for rope in ropes],
            head_dim=spec.head_dim,
            epsilon=spec.norm_epsilon,
            embedding_scale=spec.embedding_scale,
            score_scale=spec.score_scale,
            gelu=spec.family.gelu,
            context=self.context,
            kv_memory=self.kv.bytes,
            kernels=self.kernels,
            pool=self.pool,
            **head_options,
        )

    def _vector(self, role: str) -> Floats:
        tensor = self.layout.tensors[role]
        return self.weights[tensor.start : tensor.end].view(np.float32)

    def _matrix(self, role: str) -> _native.Matrix:
        tensor = self.layout.tensors[role]
        assert tensor.format is not None
        outputs, inputs = tensor.shape
        bias = self._vector(f"{role}.bias") if f"{role}.bias" in self.layout.tensors else None
        packed = self.weights[tensor.start : tensor.end]
        return _native.Matrix(tensor.format, outputs, inputs, packed, bias)
