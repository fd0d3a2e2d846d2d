"""Loaders for the PyTorch backend. Importing this imports torch."""

import logging
import math
from typing import Any

import torch

from forerun import _native
from forerun.backends.base import PAGE_SLOTS, Backend, DraftHeadBackend, TargetBackend
from forerun.backends.pytorch import devices, forks, network
from forerun.backends.pytorch.head_network import DraftHeadNetwork
from forerun.backends.pytorch.torch_backend import TorchBackend
from forerun.backends.pytorch.torch_head import TorchDraftHead
from forerun.errors import ModelError
from forerun.kv.pages import PagePool
from forerun.runtime.loaders.base import MemoryPlan, tapped_page_bytes
from forerun.runtime.loaders.triton_loaders import triton_head, triton_model
from forerun.runtime.model import Model
from forerun.weights.packed.layout import PRECISIONS, DraftHeadLayout
from forerun.weights.packed.packing import NOT_FINITE
from forerun.weights.safetensors.folder import Folder
from forerun.weights.safetensors.head_checkpoint import DraftHeadCheckpoint

_log = logging.getLogger("forerun")


class TorchLoader:
    recurrent_state_pages = 0

    def __init__(
        self,
        model: Model,
        precision: str,
        device: str | None,
        threads: int,
        chosen_for: str | None = None,
    ) -> None:
        assert isinstance(model.checkpoint, Folder)
        if model.is_quantised:
            raise ModelError(
                f"{model.name} is quantised, which only the native backend reads; leave out the "
                "options that ask for PyTorch, or use the original weights"
            )
        self.model, self._folder, self._threads = model, model.checkpoint, threads
        self.name, self.identity = model.name, model.checkpoint.identity
        self._outline = network.ModelOutline(model.name, model.config)
        first = devices.named_device(device)
        forks.check_usable(first)
        self._dtype = devices.chosen_dtype(precision, first, self._outline.stored_dtype)
        self.precision_name = devices.dtype_name(self._dtype)
        self.vocabulary, self.context = self._outline.vocabulary, self._outline.context
        self.usual_context = self._outline.usual_context
        self.chosen_for = chosen_for  # why `auto` chose this backend for a target
        self.layers, self.hidden = self._outline.layers, self._outline.hidden
        self.parameters = self._outline.parameters
        self.weight_bytes = self.parameters * self._dtype.itemsize
        self.page_bytes = self._outline.kv_values * PAGE_SLOTS * self._dtype.itemsize
        self.on_gpu = first.type == "cuda"
        self.survives_fork = first.type == "cpu"
        self._devices = devices.enough_devices(first, self.weight_bytes)

    def free_memory(self) -> int:
        return sum(map(devices.free_memory, self._devices))

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> TargetBackend:
        forks.start_using(self._devices[0], self._threads)
        asked = min(plan.asked_context or plan.context, self.context)
        loaded, context = self.load_network(asked), min(plan.context, self.context)
        if len(self._devices) == 1 and (
            fast := triton_model(self.model, loaded, plan, context, asked)
        ):
            return fast
        # On a single GPU, `triton_model` gives the warning.
        if self.chosen_for and not (self.on_gpu and len(self._devices) == 1):
            _log.warning(
                "%s runs on PyTorch, for %s, so speculation keeps only its distribution",
                *(self.name, self.chosen_for),
            )
        return TorchBackend(self.model.name, loaded, context, plan.pages, plan.idle_pages)

    def load_network(self, context: int) -> Any:
        return network.load(self._outline, self._folder, self._dtype, self._devices, context)


class TorchDraftHeadLoader:
    recurrent_state_pages = 0

    def __init__(self, head: DraftHeadCheckpoint, device: str | None) -> None:
        spec = head.spec
        self._head, self.name, self.identity = head, head.name, head.identity
        self.context = spec.context
        self._device = devices.named_device(device)
        forks.check_usable(self._device)
        self.survives_fork = self._device.type == "cpu"
        # Raw hidden states can overflow fp16.
        self._dtype = devices.chosen_dtype("auto", self._device, torch.bfloat16)
        self._dtype = torch.float32 if self._dtype == torch.float16 else self._dtype
        self._layout = DraftHeadLayout(spec, PRECISIONS["bf16"])
        size = self._dtype.itemsize
        self.weight_bytes = size * sum(math.prod(t.shape) for t in self._layout.distinct_tensors)
        kv_values = 2 * spec.attention.kv_heads * spec.head_dim
        self.page_bytes = kv_values * PAGE_SLOTS * size + tapped_page_bytes(spec)

    def free_memory(self) -> int:
        return devices.free_memory(self._device)

    def load(
        self, plan: MemoryPlan, pool: _native.Pool, target: Backend | None = None
    ) -> DraftHeadBackend:
        forks.start_using(self._device)
        head, context, tensors = self._head, min(plan.context, self.context), {}
        weights = head.weights(head.spec)
        weights.check(self._layout)
        for role, tensor in self._layout.tensors.items():
            values = torch.tensor(weights.rows(tensor, 0, tensor.shape[0]))
            if not values.isfinite().all():
                raise weights.tensor_error(tensor, NOT_FINITE)
            tensors[role] = values.to(self._device, self._dtype)
        loaded = DraftHeadNetwork(head.spec, tensors, context).requires_grad_(False)
        pages = PagePool(plan.pages, PAGE_SLOTS, max_idle=plan.idle_pages)
        ids = torch.from_numpy(head.token_ids)
        return triton_head(self.name, loaded, ids, context, pages) or TorchDraftHead(
            loaded, ids, context, pages
        )
