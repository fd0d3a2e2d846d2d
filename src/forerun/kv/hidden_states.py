"""A model's hidden states, kept slot by slot beside its KV.

So they follow an accepted path and a cached prefix, and a reader can take them as late as it likes.
A tap is a place where they are taken. Tap t is the input of layer t, as transformers numbers
`hidden_states`. The tap after the last layer is what the output matrix reads. Only the native
backend has it for rows that gave no logits.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from forerun.kv.pages import PagePool, SequenceId, SlotPairs
from forerun.utils.arrays import Array


class StateStore(Protocol):
    """Where a backend keeps the states of each tap, by slot."""

    def retap(self, taps: tuple[int, ...]) -> None:
        """From now on it holds these, and keeps what it has of them."""

    def write(self, slots: Sequence[int], states: Array) -> None:
        """`states` is [slots, taps, width]."""

    def copy(self, pairs: SlotPairs) -> None: ...

    def read(self, slots: Sequence[int], taps: Sequence[int]) -> Array:
        """A row for each slot, with the taps side by side."""


class Span(NamedTuple):
    """Some of a sequence's committed tokens."""

    sequence: SequenceId
    places: range


class Subscription(NamedTuple):
    """One reader's claim on some taps."""

    hidden: "HiddenStates"
    taps: tuple[int, ...]

    def read(self, spans: Iterable[Span]) -> Array:
        """A row for each token, with the taps side by side. Their states must be known."""
        return self.hidden.read(spans, self.taps)

    def known_from(self, sequence: SequenceId, end: int) -> int:
        """Where the unbroken run of tokens with known states begins that ends before `end`."""
        return self.hidden.known_from(sequence, end, self.taps)

    def cancel(self) -> None:
        self.hidden.unsubscribe(self.taps)


class HiddenStates:
    """The taps that have a subscriber, and which slots' states are known. Passes keep no others."""

    def __init__(
        self, pool: PagePool, tables: Mapping[SequenceId, Sequence[int]], store: StateStore
    ) -> None:
        self.taps: tuple[int, ...] = ()
        self.store = store
        self._pool, self._tables = pool, tables
        self._subscribers: Counter[int] = Counter()
        # An era ends when the taps change. A slot has the taps that were there in its own era.
        self._era = 0
        self._since: dict[int, int] = {}
        size = pool.slots_per_page
        eras = self._eras = defaultdict[int, list[int]](lambda: [0] * size)
        pool.on_release.append(lambda page: eras.pop(page, None))

    def subscribe(self, taps: Iterable[int]) -> Subscription:
        """Call it between passes. Nothing earlier is known of a tap that is new."""
        subscription = Subscription(self, tuple(taps))
        self._subscribers.update(subscription.taps)
        self._retap()
        return subscription

    def unsubscribe(self, taps: Iterable[int]) -> None:
        self._subscribers -= Counter(taps)
        self._retap()

    def written(self, sequence: SequenceId, places: range) -> None:
        """A pass has put the states of these places into the store."""
        pages, size = self._tables[sequence], self._pool.slots_per_page
        for place in places:
            self._eras[pages[place // size]][place % size] = self._era

    def copy(self, pairs: SlotPairs) -> None:
        if self.taps:
            eras, size = self._eras, self._pool.slots_per_page
            for source, target in pairs:
                eras[target // size][target % size] = eras[source // size][source % size]
            self.store.copy(pairs)

    def known_from(self, sequence: SequenceId, end: int, taps: Sequence[int]) -> int:
        pages, size = self._tables[sequence], self._pool.slots_per_page
        since = max(self._since[tap] for tap in taps)
        while end:
            page, last = divmod(end - 1, size)
            eras = self._eras[pages[page]][last::-1]
            if min(eras) < since:
                return end - next(back for back, era in enumerate(eras) if era < since)
            end -= last + 1
        return end

    def knows_page(self, page: int) -> bool:
        return bool(self.taps) and min(self._eras[page]) >= max(self._since.values())

    def read(self, spans: Iterable[Span], taps: Sequence[int]) -> Array:
        each = (self._pool.slots(self._tables[sequence], places) for sequence, places in spans)
        return self.store.read([slot for slots in each for slot in slots], taps)

    def _retap(self) -> None:
        if (taps := tuple(sorted(self._subscribers))) != self.taps:
            self.store.retap(taps)
            self.taps, self._era = taps, self._era + 1
            self._since = {tap: self._since.get(tap, self._era) for tap in taps}
