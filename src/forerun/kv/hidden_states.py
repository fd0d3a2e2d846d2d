"""A model's hidden states, kept slot by slot beside its KV.

So they follow an accepted path and a cached prefix, and a reader can take them as late as it likes.
A tap is a place where they are taken. Tap t is the input of layer t, as transformers numbers
`hidden_states`. The tap after the last layer is what the output matrix reads, and is there only for
rows that gave logits.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.kv.pages import PagePool, SequenceId
from forerun.utils.arrays import Array

# Makes float32 zeros of a shape, where the backend keeps its arrays.
Allocate: TypeAlias = Callable[[tuple[int, ...]], Array]
zeros: Allocate = partial(np.zeros, dtype=np.float32)


class _Page(NamedTuple):
    states: Array  # [slots, taps, width]
    known: NDArray[np.bool_]  # [slots, taps]


class Subscription(NamedTuple):
    """One reader's claim on some taps."""

    store: "HiddenStates"
    taps: tuple[int, ...]

    def read(self, sequence: SequenceId, start: int, end: int) -> Array:
        """A row for each committed token, with the taps side by side."""
        return self.store.read(sequence, start, end, self.taps)

    def known_from(self, sequence: SequenceId, end: int) -> int:
        """Where the unbroken run of tokens with known states begins that ends before `end`."""
        return self.store.known_from(sequence, end, self.taps)

    def cancel(self) -> None:
        self.store.unsubscribe(self.taps)


class HiddenStates:
    """The store of the taps that have a subscriber. Passes keep no others."""

    def __init__(
        self, pool: PagePool, tables: Mapping[SequenceId, Sequence[int]], allocate: Allocate
    ) -> None:
        self.taps: tuple[int, ...] = ()
        self._subscribers: Counter[int] = Counter()
        self._slots, self._tables, self._allocate = pool.slots_per_page, tables, allocate
        pages = self._pages = dict[int, _Page]()
        pool.on_release.append(lambda page: pages.pop(page, None))

    def subscribe(self, taps: Iterable[int]) -> Subscription:
        """Call it between passes. Nothing earlier is known of a tap that is new."""
        subscription = Subscription(self, tuple(taps))
        self._subscribers.update(subscription.taps)
        self._rearrange()
        return subscription

    def unsubscribe(self, taps: Iterable[int]) -> None:
        self._subscribers -= Counter(taps)
        self._rearrange()

    def write(self, pages: Sequence[int], start: int, states: Array) -> None:
        """`states` is [rows, taps, width]."""
        for number, slots, rows in self._runs(pages, start, start + len(states)):
            page = self._page(number, states.shape[2])
            page.states[slots], page.known[slots] = states[rows], True

    def move(self, pages: Sequence[int], sources: Sequence[int], first: int) -> None:
        for slot, source in enumerate(sources if self.taps else (), first):
            number, place = pages[slot // self._slots], slot % self._slots
            if old := self._pages.get(pages[source // self._slots]):
                new = self._page(number, old.states.shape[2])
                new.states[place] = old.states[source % self._slots]
                new.known[place] = old.known[source % self._slots]
            elif number in self._pages:
                self._pages[number].known[place] = False

    def known_from(self, sequence: SequenceId, end: int, taps: Sequence[int]) -> int:
        pages, columns = self._tables[sequence], self._columns(taps)
        while end:
            index, last = divmod(end - 1, self._slots)
            if (page := self._pages.get(pages[index])) is None:
                break
            if not (known := page.known[last::-1, columns].all(1)).all():
                return end - int(known.argmin())
            end -= last + 1
        return end

    def read(self, sequence: SequenceId, start: int, end: int, taps: Sequence[int]) -> Array:
        """What is not known reads as zeros."""
        width = next(iter(self._pages.values())).states.shape[2]
        states, columns = self._allocate((end - start, len(taps), width)), self._columns(taps)
        for number, slots, rows in self._runs(self._tables[sequence], start, end):
            if page := self._pages.get(number):
                states[rows] = page.states[slots, columns]
        return states.reshape(end - start, -1)

    def _columns(self, taps: Iterable[int]) -> list[int]:
        return [self.taps.index(tap) for tap in taps]

    def _rearrange(self) -> None:
        """Keeps what is known of the taps that stay, which other readers may be relying on."""
        if (taps := tuple(sorted(self._subscribers))) == self.taps:
            return
        staying = [tap for tap in taps if tap in self.taps]
        before, self.taps = self._columns(staying), taps
        after = self._columns(staying)
        for number in list(self._pages):
            old = self._pages.pop(number)
            if staying:
                new = self._page(number, old.states.shape[2])
                new.states[:, after], new.known[:, after] = (
                    old.states[:, before],
                    old.known[:, before],
                )

    def _page(self, number: int, width: int) -> _Page:
        if number not in self._pages:
            shape = self._slots, len(self.taps)
            self._pages[number] = _Page(self._allocate((*shape, width)), np.zeros(shape, bool))
        return self._pages[number]

    def _runs(
        self, pages: Sequence[int], start: int, end: int
    ) -> Iterator[tuple[int, slice, slice]]:
        """Each page, the slots within it, and the same counted from `start`."""
        for base in range(start - start % self._slots, end, self._slots):
            low, high = max(base, start), min(base + self._slots, end)
            rows = slice(low - start, high - start)
            yield pages[base // self._slots], slice(low - base, high - base), rows
