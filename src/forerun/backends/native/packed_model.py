"""Builds the C++ model from a description and its packed weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.models.eagle3 import HeadSpec
from forerun.models.layers import Attention, FeedForward, GatedMlp, Mixer
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.weights.layout import Layout


def page_bytes(spec: ModelSpec) -> int:
    """Of one KV page, through all layers."""
    mixers = (layer.mixer for layer in spec.layers)
    return sum(_native.kv_page_bytes(mixer.kv_heads, mixer.head_dim) for mixer in mixers)


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """A model's one block of bytes, from which tensors are taken by role."""

    layout: Layout
    data: NDArray[np.uint8]
    borrowed: Mapping[str, _native.Matrix] = field(default_factory=dict)  # from another model

    def vector(self, role: str) -> Floats:
        tensor = self.layout.tensors[role]
        return self.data[tensor.start : tensor.end].view(np.float32)

    def matrix(self, role: str) -> _native.Matrix:
        if role in self.borrowed:
            return self.borrowed[role]
        tensor = self.layout.tensors[role]
        assert tensor.format is not None
        outputs, inputs = tensor.shape
        bias = self.vector(f"{role}.bias") if f"{role}.bias" in self.layout.tensors else None
        packed = self.data[tensor.start : tensor.end]
        return _native.Matrix(tensor.format, outputs, inputs, packed, bias)

    def block(
        self, layer: int, block: Mixer | FeedForward
    ) -> tuple[dict[str, _native.Matrix], dict[str, Floats]]:
        return (
            {role: self.matrix(f"{layer}.{role}") for role in block.matrices},
            {role: self.vector(f"{layer}.{role}") for role in block.norms},
        )


def build_model(
    weights: PackedWeights,
    context: int,
    rope_context: int,
    kv_memory: NDArray[np.uint8],
    kernels: str,
    pool: _native.Pool,
) -> _native.Model:
    spec = weights.layout.spec
    return _native.Model(
        embedding=weights.matrix("embedding"),
        layers=[
            (
                _mixer(weights, number, layer.mixer, rope_context),
                _feed_forward(weights, number, layer.feed_forward),
            )
            for number, layer in enumerate(spec.layers)
        ],
        final_norm=weights.vector("final_norm"),
        head=weights.matrix("head"),
        epsilon=spec.norm_epsilon,
        embedding_scale=spec.embedding_scale,
        context=context,
        kv_memory=kv_memory,
        kernels=kernels,
        pool=pool,
        taps_final_norm=not isinstance(spec, HeadSpec) or spec.norm_output,
    )


def _mixer(weights: PackedWeights, layer: int, mixer: Mixer, rope_context: int) -> _native.Mixer:
    match mixer:
        case Attention():
            return _native.attention(
                *weights.block(layer, mixer),
                head_dim=mixer.head_dim,
                score_scale=mixer.score_scale,
                rope_frequencies=mixer.rope.for_context(rope_context),
                rope_magnitude=mixer.rope.magnitude,
                window=mixer.window,
                norm_before_residual=mixer.norm_before_residual,
                bidirectional=mixer.bidirectional,
                shared_window=mixer.shared_window,
            )


def _feed_forward(weights: PackedWeights, layer: int, block: FeedForward) -> _native.FeedForward:
    match block:
        case GatedMlp():
            return _native.gated_mlp(*weights.block(layer, block), gelu=block.activation == "gelu")
