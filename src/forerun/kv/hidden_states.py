"""A model's hidden states, kept slot by slot beside its KV.

So they follow a moved branch and a cached prefix, and a head can read them as late as it likes.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from forerun.kv.pages import PagePool
from forerun.utils.arrays import Floats


class _Page:
    def __init__(self, slots: int, taps: int, width: int) -> None:
        self.states = np.zeros((slots, taps, width), np.float32)
        self.known = np.zeros(slots, bool)


class HiddenStates:
    """Tap t is the input of layer t, as transformers numbers `hidden_states`.

    Tap `layers` is what the output matrix reads, and is there only for rows that gave logits.
    """

    def __init__(self, layers: int, width: int, pool: PagePool) -> None:
        self.layers, self.width = layers, width
        self.taps: tuple[int, ...] = ()
        self._slots = pool.slots_per_page
        self._pages: dict[int, _Page] = {}
        self._pool = pool

    def tap(self, layers: Iterable[int]) -> None:
        """Passes keep these from now on. If they are new, nothing earlier is known."""
        if (taps := tuple(sorted(set(layers)))) != self.taps:
            self.taps = taps
            self._pages.clear()
            if self._forget not in self._pool.on_release:
                self._pool.on_release.append(self._forget)

    def write(self, pages: Sequence[int], start: int, states: Floats) -> None:
        for page, slots, rows in self._runs(pages, start, start + len(states)):
            page.states[slots], page.known[slots] = states[rows], True

    def move(self, pages: Sequence[int], sources: Sequence[int], first: int) -> None:
        for slot, source in enumerate(sources if self.taps else (), first):
            old, new = (self._page(pages[one // self._slots]) for one in (source, slot))
            new.states[slot % self._slots] = old.states[source % self._slots]
            new.known[slot % self._slots] = old.known[source % self._slots]

    def known_from(self, pages: Sequence[int], end: int) -> int:
        """Where the unbroken run of known slots begins that ends before `end`."""
        while end:
            index, last = divmod(end - 1, self._slots)
            if (page := self._pages.get(pages[index])) is None:
                break
            if not page.known[: last + 1].all():
                return end - int(page.known[last::-1].argmin())
            end -= last + 1
        return end

    def read(self, pages: Sequence[int], start: int, end: int, taps: Sequence[int]) -> Floats:
        """A row for each slot, with the taps side by side."""
        columns = [self.taps.index(tap) for tap in taps]
        parts = [page.states[slots, columns] for page, slots, _ in self._runs(pages, start, end)]
        return np.concatenate(parts).reshape(end - start, -1)

    def _forget(self, page: int) -> None:
        self._pages.pop(page, None)

    def _page(self, page: int) -> _Page:
        if page not in self._pages:
            self._pages[page] = _Page(self._slots, len(self.taps), self.width)
        return self._pages[page]

    def _runs(
        self, pages: Sequence[int], start: int, end: int
    ) -> Iterator[tuple[_Page, slice, slice]]:
        """Each page, the slots within it, and the same counted from `start`."""
        for base in range(start - start % self._slots, end, self._slots):
            low, high = max(base, start), min(base + self._slots, end)
            page = self._page(pages[base // self._slots])
            yield page, slice(low - base, high - base), slice(low - start, high - start)
