"""A model's layers on the Triton kernels, with their KV."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.backends.triton.matmul import Matrix, gated_product, partial_products
from forerun.backends.triton.norms import add_and_normalise
from forerun.backends.triton.paged_attention import AttentionWeights, attend
from forerun.backends.triton.slot_copies import copy_slots
from forerun.errors import Unsupported
from forerun.kv.pages import SlotPairs
from forerun.models.rope import Rope
from forerun.models.spec import ModelSpec

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


class _Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Matrix
    attention: AttentionWeights
    output: Matrix
    mlp_norm: Tensor
    gate_and_up: Matrix
    down: Matrix


def check_supported(spec: ModelSpec) -> None:
    if spec.family.name not in _FAMILIES:
        raise Unsupported(f"the architecture {spec.family.name!r}")


class LayerStack:
    """A model's layers and KV cache, built from its parameters by role.

    Parameters that are fused (Q, K and V; gate and up) become views of the fused matrix.
    """

    def __init__(
        self,
        spec: ModelSpec,
        roles: Mapping[str, Tensor],
        slots: int,
        context: int,
        rope_context: int,
    ) -> None:
        self._spec, self._final_norm = spec, roles["final_norm"]
        like = self._final_norm

        @cache
        def rotation(rope: Rope) -> Tensor:
            frequencies = like.new_tensor(rope.for_context(rope_context), dtype=torch.float32)
            angles = torch.arange(context, device=like.device)[:, None] * frequencies
            return rope.magnitude * torch.stack([angles.cos(), angles.sin()], 1)

        def matrix(layer: int, *names: str) -> Matrix:
            biases = [roles[key] for name in names if (key := f"{layer}.{name}.bias") in roles]
            weights = _joined([roles[f"{layer}.{name}"] for name in names])
            return Matrix(weights, _joined(biases) if biases else None)

        self._layers = [
            _Layer(
                roles[f"{number}.attention_norm"],
                matrix(number, "query", "key", "value"),
                AttentionWeights(
                    mixer,
                    rotation(mixer.rope),
                    roles.get(f"{number}.query_norm"),
                    roles.get(f"{number}.key_norm"),
                    spec.norm_epsilon,
                ),
                matrix(number, "output"),
                roles[f"{number}.mlp_norm"],
                matrix(number, "gate", "up"),
                matrix(number, "down"),
            )
            for number, mixer in enumerate(spec.attentions)
        ]
        width = spec.attention.kv_heads * spec.head_dim
        self._cache = like.new_empty((len(spec.layers), 2, slots, width))
        self.slot_bytes = self._cache[:, :, 0].numel() * like.element_size()
        self._copies: list[tuple[int, int]] = []

    def copy_later(self, pairs: SlotPairs) -> None:
        self._copies += pairs

    def copy_now(self) -> None:
        """Runs the queued KV slot copies. Call it before a pass."""
        if self._copies:
            copy_slots(self._cache.flatten(0, 1), self._copies)
            self._copies = []

    def run(
        self, residual: Tensor, layout: Tensor, taps: Tensor | None, inputs: Tensor | None = None
    ) -> Tensor:
        """Runs all layers, updating `residual` in place, and returns its final norm.

        A draft head passes the first layer's `inputs` itself.
        """
        epsilon, parts = self._spec.norm_epsilon, None
        for number, (layer, kv) in enumerate(zip(self._layers, self._cache, strict=True)):
            if number or inputs is None:
                norm = layer.attention_norm
                inputs = add_and_normalise(residual, parts, norm, epsilon, layout, taps, number)
            attended = attend(partial_products(inputs, layer.qkv), layout, kv, layer.attention)
            parts = partial_products(attended, layer.output)
            inputs = add_and_normalise(residual, parts, layer.mlp_norm, epsilon)
            parts = partial_products(gated_product(inputs, layer.gate_and_up), layer.down)
        last = len(self._layers)
        return add_and_normalise(residual, parts, self._final_norm, epsilon, layout, taps, last)


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0].detach()
    joined = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, view in zip(parameters, joined.split(list(map(len, parameters))), strict=True):
        parameter.data = view
    return joined
