"""Builds the C++ model from a description and its packed weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.models.eagle3 import DraftHeadSpec
from forerun.models.layers import (
    Attention,
    DeltaNet,
    Experts,
    FeedForward,
    GatedMlp,
    Layer,
    Mixer,
    ShortConvolution,
    Sublayer,
)
from forerun.models.streams import NgramEmbedding, StreamGate
from forerun.utils.arrays import Floats
from forerun.weights.packed.layout import Layout

# The roles outside the layers that a pass reads.
_MATRICES = ("embedding", "head", "rough_head", "layer_table", "layer_table_projection", "intake")
_VECTORS = ("final_norm", "layer_table_norm", "intake_embedding_norm", "intake_state_norm")


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """A model's packed weights: one buffer, from which tensors are taken by role."""

    layout: Layout
    data: NDArray[np.uint8]
    borrowed: Mapping[str, _native.Matrix] = field(default_factory=dict)  # held outside `data`
    checksum: bytes | None = None  # only for a whole model, whose KV depends on its tokens alone

    def __contains__(self, role: str) -> bool:
        return role in self.layout.tensors or role in self.borrowed

    def vector(self, role: str) -> Floats:
        tensor = self.layout.tensors[role]
        return self.data[tensor.start : tensor.end].view(np.float32)

    def matrix(self, role: str) -> _native.Matrix:
        if role in self.borrowed:
            return self.borrowed[role]
        tensor = self.layout.tensors[role]
        assert tensor.format is not None
        *_, outputs, inputs = tensor.shape
        bias = self.vector(f"{role}.bias") if f"{role}.bias" in self else None
        packed = self.data[tensor.start : tensor.end]
        return _native.Matrix(tensor.format, outputs, inputs, packed, bias, tensor.count)

    def sublayer(
        self, layer: int, part: Sublayer
    ) -> tuple[dict[str, _native.Matrix], dict[str, Floats]]:
        """The matrices and the vectors of one part of a layer, by role."""
        own = self.layout.spec.layers[layer].vectors
        return (
            {role: self.matrix(f"{layer}.{role}") for role in part.matrices},
            {role: self.vector(f"{layer}.{role}") for role in part.vectors if role in own},
        )


def native_weights(weights: PackedWeights, rope_context: int) -> _native.Weights:
    spec = weights.layout.spec
    vectors = {role: weights.vector(role) for role in _VECTORS if role in weights}
    if not spec.final_gate:
        vectors["final_norm"] = vectors["final_norm"] * np.float32(spec.scales.logits)
    return _native.Weights(
        {role: weights.matrix(role) for role in _MATRICES if role in weights},
        vectors,
        [_layer(weights, number, layer, rope_context) for number, layer in enumerate(spec.layers)],
        epsilon=spec.norm_epsilon,
        embedding_scale=spec.scales.embedding,
        taps_final_norm=not isinstance(spec, DraftHeadSpec) or spec.norm_output,
        logit_cap=spec.scales.logit_cap,
        streams=_streams(weights),
    )


def _streams(weights: PackedWeights) -> "_native._Streams | None":
    spec = weights.layout.spec
    if not spec.final_gate:
        return None

    def gate(prefix: str, part: StreamGate) -> _native.StreamGate:
        return _native.stream_gate(
            {role.rpartition("_")[2]: weights.matrix(prefix + role) for role in part.matrices},
            {"norm": weights.vector(f"{prefix}{part.name}_norm")},
        )

    def ngrams(layer: int, part: NgramEmbedding) -> _native.NgramEmbedding:
        matrices, vectors = weights.sublayer(layer, part)
        matrices["ngram_table"] = weights.matrix(f"{layer}.ngram_table")
        return _native.ngram_embedding(
            matrices, vectors, part.multipliers, part.sizes, part.boundary
        )

    layers = [
        (
            [gate(f"{number}.", part) for part in layer.gates],
            ngrams(number, layer.ngrams) if layer.ngrams else None,
        )
        for number, layer in enumerate(spec.layers)
    ]
    return layers, gate("", spec.final_gate)


def _layer(
    weights: PackedWeights, number: int, layer: Layer, rope_context: int
) -> tuple[_native.Mixer, list[_native.FeedForward], float]:
    feed_forwards = [_feed_forward(weights, number, layer.feed_forward)]
    if part := layer.embedding:
        first, total = number * part.size, len(weights.layout.spec.layers) * part.size
        feed_forwards.append(_native.layer_embedding(*weights.sublayer(number, part), first, total))
    scale = float(weights.vector(f"{number}.layer_scale")[0]) if layer.scaled else 1
    return _mixer(weights, number, layer.mixer, rope_context), feed_forwards, scale


def _mixer(weights: PackedWeights, layer: int, mixer: Mixer, rope_context: int) -> _native.Mixer:
    tensors = weights.sublayer(layer, mixer)
    match mixer:
        case Attention():
            return _native.attention(
                *tensors,
                head_dim=mixer.head_dim,
                score_scale=mixer.score_scale,
                rope_frequencies=mixer.rope.for_context(rope_context),
                rope_magnitude=mixer.rope.magnitude,
                window=mixer.window,
                norm_before_residual=mixer.norm_before_residual,
                bidirectional=mixer.bidirectional,
                shared_window=mixer.shared_window,
                branch_scale=weights.layout.spec.scales.branch,
                gated=mixer.gated,
                norms_values=mixer.norms_values,
                kv_layer=-1 if mixer.kv_layer is None else mixer.kv_layer,
                keeps_only_window=mixer.keeps_only_window,
                index_block=mixer.indexer.block if mixer.indexer else 0,
                index_chosen=mixer.indexer.chosen if mixer.indexer else 0,
                quantises_kv=mixer.quantises_kv,
                query_growth=mixer.rope.query_growth,
                query_period=mixer.rope.query_period,
            )
        case DeltaNet():
            return _native.delta_net(*tensors, mixer.key_heads, mixer.tiled, mixer.sigmoid_gate)
        case ShortConvolution():
            return _native.short_convolution(*tensors)


def _feed_forward(weights: PackedWeights, layer: int, part: FeedForward) -> _native.FeedForward:
    matrices, vectors = weights.sublayer(layer, part)
    kind, branch = _native.ActivationKind[part.activation], weights.layout.spec.scales.branch
    match part:
        case GatedMlp():
            return _native.gated_mlp(matrices, vectors, _native.Activation(kind), branch)
        case Experts():
            if part.own_norms:
                vectors["router_norm"] = vectors["router_norm"] * np.float32(part.hidden**-0.5)
            return _native.experts(
                matrices,
                vectors,
                _native.Activation(kind, part.limit, part.slope),
                branch,
                part.chosen,
                part.sigmoid,
                part.normalised,
                part.scale,
            )
