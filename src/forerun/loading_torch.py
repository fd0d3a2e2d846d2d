"""A model on its way to the PyTorch backend. Importing this imports torch."""

import torch

from forerun import _native
from forerun.backends.base import PAGE_SLOTS, Backend
from forerun.backends.pytorch import devices, network
from forerun.backends.pytorch.backend import TorchBackend
from forerun.loading import Budget
from forerun.model import Model
from forerun.models.folder import Folder


class TorchPart:
    def __init__(self, model: Model, precision: str, device: str | None, threads: int) -> None:
        assert isinstance(model.source, Folder)
        self.model, self._folder, self._threads = model, model.source, threads
        self._outline = network.Outline(model.name, model.config)
        first = devices.best_device() if device is None else devices.named_device(device)
        self._dtype = devices.chosen_dtype(precision, first, self._outline.stored_dtype)
        self.precision_name = devices.dtype_name(self._dtype)
        self.vocabulary, self.context = self._outline.vocabulary, self._outline.context
        self.weight_bytes = self._outline.parameters * self._dtype.itemsize
        self.page_bytes = self._outline.kv_values * PAGE_SLOTS * self._dtype.itemsize
        self._devices = devices.enough_devices(first, self.weight_bytes)

    def free_memory(self) -> int:
        return sum(map(devices.free_memory, self._devices))

    def load(self, budget: Budget, pool: _native.Pool, twin: Backend | None = None) -> TorchBackend:
        torch.set_num_threads(self._threads)
        loaded = network.load(
            self._outline, self._folder, self._dtype, self._devices, budget.asked_context or 0
        )
        context = min(budget.context, self.context)
        return TorchBackend(self.model.name, loaded, context, budget.pages, budget.idle_pages)
