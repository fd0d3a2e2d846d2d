"""A model's hidden states, stored slot by slot beside its KV.

Hidden states thus move with an accepted path and are shared with a cached prefix, and a reader can
fetch them as late as it likes.

A tap is a point in the model where they are taken. Tap t is the input of layer t, as transformers
numbers `hidden_states`. The tap after the last layer is the LM head's input. Only the native
backend stores that tap for rows that gave no logits. One further is the last layer's output before
the final norm.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from forerun.kv.pages import PagePool, SequenceId, SlotPairs
from forerun.utils.arrays import Array


class HiddenStateStore(Protocol):
    """A backend's storage for hidden states, by tap and slot."""

    def retap(self, taps: tuple[int, ...]) -> None:
        """Switches to storing these taps. A tap that was already stored keeps its data."""

    def write(self, slots: Sequence[int], states: Array) -> None:
        """Stores `states`, of shape [slots, taps, width]."""

    def copy(self, pairs: SlotPairs) -> None: ...

    def read(self, slots: Sequence[int], taps: Sequence[int]) -> Array:
        """Returns a row for each slot, with the taps concatenated."""


class Span(NamedTuple):
    """A range of a sequence's committed tokens."""

    sequence: SequenceId
    positions: range


class Subscription(NamedTuple):
    """A reader's claim on some taps, which passes keep storing until it is cancelled."""

    hidden: "HiddenStates"
    taps: tuple[int, ...]

    def read(self, spans: Iterable[Span]) -> Array:
        """Returns a row for each token, with the taps concatenated. All must have been stored."""
        return self.hidden.read(spans, self.taps)

    def known_from(self, sequence: SequenceId, end: int) -> int:
        """The first position from which all tokens before `end` have stored hidden states."""
        return self.hidden.known_from(sequence, end, self.taps)

    def cancel(self) -> None:
        self.hidden.unsubscribe(self.taps)


class HiddenStates:
    """Tracks which taps have a subscriber, and which slots' hidden states have been stored.

    Passes store only the subscribed taps.
    """

    def __init__(
        self, pool: PagePool, tables: Mapping[SequenceId, Sequence[int]], store: HiddenStateStore
    ) -> None:
        self.taps: tuple[int, ...] = ()
        self.store = store
        self._pool, self._tables = pool, tables
        self._subscribers: Counter[int] = Counter()
        # The era advances whenever the taps change. A slot holds the taps of the era it was
        # written in.
        self._era = 0
        self._since: dict[int, int] = {}  # the era in which each tap was added
        size = pool.slots_per_page
        eras = self._eras = defaultdict[int, list[int]](lambda: [0] * size)
        pool.on_release.append(lambda page: eras.pop(page, None))

    def subscribe(self, taps: Iterable[int]) -> Subscription:
        """Starts storing these taps. Call it between passes. A new tap has no earlier tokens."""
        subscription = Subscription(self, tuple(taps))
        self._subscribers.update(subscription.taps)
        self._retap()
        return subscription

    def unsubscribe(self, taps: Iterable[int]) -> None:
        self._subscribers -= Counter(taps)
        self._retap()

    def written(self, sequence: SequenceId, positions: range) -> None:
        """Records that a pass has stored the hidden states of these positions."""
        pages, size = self._tables[sequence], self._pool.slots_per_page
        for position in positions:
            self._eras[pages[position // size]][position % size] = self._era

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
        """Whether every slot of the page has its hidden states at every current tap."""
        return bool(self.taps) and min(self._eras[page]) >= max(self._since.values())

    def read(self, spans: Iterable[Span], taps: Sequence[int]) -> Array:
        by_span = (
            self._pool.slots(self._tables[sequence], positions) for sequence, positions in spans
        )
        return self.store.read([slot for slots in by_span for slot in slots], taps)

    def _retap(self) -> None:
        if (taps := tuple(sorted(self._subscribers))) != self.taps:
            self.store.retap(taps)
            self.taps, self._era = taps, self._era + 1
            self._since = {tap: self._since.get(tap, self._era) for tap in taps}
