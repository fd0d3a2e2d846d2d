"""Hidden states in host memory, as numpy arrays."""

from collections.abc import Sequence

import numpy as np

from forerun.kv.pages import PagePool, SlotPairs
from forerun.utils.arrays import Floats


class HostHiddenStates:
    """A `HiddenStateStore` that allocates memory only for the pages in use."""

    def __init__(self, pool: PagePool) -> None:
        self._size, self._width = pool.slots_per_page, 0
        taps = self._taps = dict[int, dict[int, Floats]]()  # [slots, width], by tap and page

        def discard(page: int) -> None:
            for pages in taps.values():
                pages.pop(page, None)

        pool.on_release.append(discard)

    def retap(self, taps: tuple[int, ...]) -> None:
        kept = {tap: self._taps.get(tap, {}) for tap in taps}
        self._taps.clear()
        self._taps.update(kept)

    def write(self, slots: Sequence[int], states: Floats) -> None:
        self._width = states.shape[2]
        for slot, row in zip(slots, states, strict=True):
            for tap, state in zip(self._taps, row, strict=True):
                self._state(tap, slot)[:] = state

    def copy(self, pairs: SlotPairs) -> None:
        for source, target in pairs if self._width else ():
            for tap in self._taps:
                self._state(tap, target)[:] = self._state(tap, source)

    def read(self, slots: Sequence[int], taps: Sequence[int]) -> Floats:
        states = [self._state(tap, slot) for slot in slots for tap in taps]
        return np.concatenate(states).reshape(len(slots), -1)

    def of_page(self, page: int) -> list[Floats]:
        """The page's [slots, width] array for each tap. The arrays are not copies."""
        return [pages[page] for pages in self._taps.values()]

    def _state(self, tap: int, slot: int) -> Floats:
        pages, (page, offset) = self._taps[tap], divmod(slot, self._size)
        if page not in pages:
            pages[page] = np.zeros((self._size, self._width), np.float32)
        state: Floats = pages[page][offset]
        return state
