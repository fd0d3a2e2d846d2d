"""Hidden states in torch, on the model's device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun.backends.pytorch.devices import on_device, upload
from forerun.kv.pages import SlotPairs


def copy_in_order(planes: Tensor, pairs: SlotPairs) -> None:
    """Copies slots within [planes, slots, ...], as if the pairs were applied in order."""
    origins: dict[int, int] = {}
    for source, target in pairs:
        origins[target] = origins.get(source, source)
    targets, sources = upload([list(origins), list(origins.values())], planes.device)
    planes[:, targets] = planes[:, sources]


class DeviceHiddenStates:
    """A `HiddenStateStore` in one tensor. Slot copies are batched until the next pass or read."""

    def __init__(
        self,
        layers: int,
        slots: int,
        width: int,
        device: torch.device,
        copier: Callable[[Tensor, SlotPairs], None] = copy_in_order,
    ) -> None:
        # For the Triton kernels: each tap's device address, or 0 if it is not stored.
        self.addresses = torch.zeros(layers + 2, dtype=torch.int64, device=device)
        self._states = torch.empty((0, slots, width), device=device)
        self._taps: tuple[int, ...] = ()
        self._copier = copier
        self._copies: list[tuple[int, int]] = []

    def retap(self, taps: tuple[int, ...]) -> None:
        self.copy_now()
        try:
            states = self._states.new_empty((len(taps), *self._states.shape[1:]))
        except torch.OutOfMemoryError:
            raise MemoryError from None
        addresses = [0] * len(self.addresses)
        for tap, plane in zip(taps, states, strict=True):
            addresses[tap] = plane.data_ptr()
            if tap in self._taps:
                plane.copy_(self._states[self._taps.index(tap)])
        self._states, self._taps = states, taps
        self.addresses.copy_(torch.tensor(addresses))

    def write(self, slots: Sequence[int], states: Tensor) -> None:
        self.copy_now()
        self._states[:, upload(slots, self._states.device)] = states.transpose(0, 1)

    def copy(self, pairs: SlotPairs) -> None:
        self._copies += pairs

    def copy_now(self) -> None:
        if self._copies:
            with on_device(self._states.device):
                self._copier(self._states, self._copies)
            self._copies = []

    def read(self, slots: Sequence[int], taps: Sequence[int]) -> Tensor:
        self.copy_now()
        starts = [self._taps.index(tap) * self._states.shape[1] for tap in taps]
        rows = upload([start + slot for slot in slots for start in starts], self._states.device)
        return self._states.flatten(0, 1).index_select(0, rows).view(len(slots), -1)
