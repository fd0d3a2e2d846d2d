"""A transformers model's weights, run by the Triton kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.backends.base import PAGE_SLOTS
from forerun.backends.pass_result import PassResult
from forerun.backends.pytorch.device_hidden_states import DeviceHiddenStates
from forerun.backends.pytorch.device_result import DeviceResult
from forerun.backends.pytorch.devices import GPU_CHUNK_TOKENS, dtype_name, on_device
from forerun.backends.segments import Segment, mark_hidden_states, paged
from forerun.backends.triton import matmul, ranking
from forerun.backends.triton.graphs import PADDED_SIZES, Graphs, padded_size
from forerun.backends.triton.layer_stack import LayerStack
from forerun.backends.triton.paged_attention import tile_rows
from forerun.backends.triton.pass_layout import OUTPUT, TOKEN
from forerun.backends.triton.slot_copies import copy_slots
from forerun.kv.manager import KvManager
from forerun.kv.pages import PagePool
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.weights.locator import Locator
from forerun.weights.packed.layout import PRECISIONS, Layout
from forerun.weights.safetensors.transformers_names import model_tensor_names


class TritonBackend:
    """A GPU `TargetBackend` that is bit-exact across batches. Its passes never synchronise."""

    exact = True
    chunk_tokens = GPU_CHUNK_TOKENS
    padded_sizes: Sequence[int] = PADDED_SIZES

    def __init__(
        self, network: Any, spec: ModelSpec, pool: PagePool, context: int, rope_context: int
    ) -> None:
        self.vocabulary, self.context, self._device = spec.vocabulary, context, network.device
        self.description = f"Triton {dtype_name(network.dtype)} on {network.device}"
        names, slots = model_tensor_names(spec), pool.total * PAGE_SLOTS
        self._roles = roles = {
            role: network.get_parameter(Locator(spec, names).slice_of(tensor).name)
            for role, tensor in Layout(spec, PRECISIONS["bf16"]).tensors.items()
        }
        self.bytes_per_pass = sum(
            weights.nbytes for role, weights in roles.items() if role != "embedding"
        )
        self._stack = LayerStack(spec, roles, slots, context, rope_context)
        self.kv_share = self._stack.slot_bytes / self.bytes_per_pass
        self._hidden_store = DeviceHiddenStates(
            len(spec.layers), slots, spec.hidden, self._device, copy_slots
        )
        self.kv = KvManager(pool, self._stack.copy_later, self._hidden_store)
        self._graphs = Graphs(tile_rows(spec.attention), self._device)
        with on_device(self._device):
            self._graphs.capture(self._body)

    def forward(self, segments: Sequence[Segment]) -> PassResult:
        size = padded_size(sum(segment.rows for segment in segments))
        with on_device(self._device):
            self._stack.copy_now()
            self._hidden_store.copy_now()
            layout, finals = self._graphs.run(self._body, paged(self.kv, segments), size)
            picked = output_rows(layout, size, segments)
            lm_head = matmul.Matrix(self._roles["head"])
            logits = matmul.logits(finals, picked, lm_head, self.vocabulary)
        if self.kv.hidden.taps:
            mark_hidden_states(self.kv, segments)
        return DeviceResult(logits, summarise=ranking.summarise)

    def table(self, role: str) -> Floats:
        values: Floats = self._roles[role].to("cpu", torch.float32, copy=True).numpy()
        return values

    def _body(self, layout: Tensor, size: int) -> tuple[Tensor]:
        residual = embedded(self._roles["embedding"], layout, size)
        return (self._stack.run(residual, layout, self._hidden_store.addresses),)


def embedded(embedding: Tensor, layout: Tensor, size: int) -> Tensor:
    first = TOKEN.value * size
    return embedding.index_select(0, layout[first : first + size]).float()


def output_rows(layout: Tensor, size: int, segments: Sequence[Segment]) -> Tensor:
    first = OUTPUT.value * size
    return layout[first : first + sum(segment.outputs for segment in segments)]
