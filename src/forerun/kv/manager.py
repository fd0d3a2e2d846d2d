"""What one model keeps for each sequence, and how that follows the accepted path."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

from forerun import _native
from forerun.kv.disk.disk_prefixes import DiskPrefixes, PageExtras
from forerun.kv.disk.entries import Entry
from forerun.kv.hidden_states import HiddenStates, StateStore
from forerun.kv.host_states import HostStates
from forerun.kv.pages import PagePool, SequenceId, SlotPairs
from forerun.kv.prefix_cache import PrefixCache


class KvManager:
    """A backend's memory of its sequences. Callers name a sequence, and never see its pages.

    A sequence is its committed tokens, and after them the tree that the last pass wrote. `commit`
    says which nodes of that tree stay; the next pass overwrites the rest.
    """

    def __init__(
        self, pool: PagePool, copy: Callable[[SlotPairs], None], states: StateStore | None = None
    ) -> None:
        self.pool = pool
        self._copy_kv = copy
        self._pages: dict[SequenceId, list[int]] = {}
        self._lengths: dict[SequenceId, int] = {}
        self._prefixes = PrefixCache(pool)
        self.hidden = HiddenStates(pool, self._pages, states or HostStates(pool))
        self.disk: DiskPrefixes | None = None

    def length(self, sequence: SequenceId) -> int:
        """Its committed tokens."""
        return self._lengths.get(sequence, 0)

    def pages(self, sequence: SequenceId) -> Sequence[int]:
        """For the backend's own passes."""
        return self._pages.get(sequence, ())

    def pages_for(self, slots: int) -> int:
        """What a sequence of that length takes from the pool."""
        return self.pool.pages_for(slots)

    def own_pages(self, sequence: SequenceId) -> int:
        """How many would be free if it were released."""
        return sum(not self.pool.is_shared(page) for page in self.pages(sequence))

    def reserve(self, sequence: SequenceId, slots: int) -> int:
        """Makes room for so many tokens and nodes in all. Returns how many of them got any."""
        return min(self.pool.grow(self._pages.setdefault(sequence, []), slots), slots)

    def trim(self, sequence: SequenceId, slots: int) -> None:
        """Gives back the room beyond `slots`, which must cover its committed tokens."""
        self.pool.shrink(self._pages.get(sequence, []), slots)

    def commit(self, sequence: SequenceId, kept: Sequence[int]) -> None:
        """`kept` is a path through the last pass's tree, from its top down."""
        start = self.length(sequence)
        if moved := [(node, depth) for depth, node in enumerate(kept) if node != depth]:
            slots = self.pool.slots(self._pages[sequence], range(start, start + kept[-1] + 1))
            self._copy([(slots[node], slots[depth]) for node, depth in moved])
        self._lengths[sequence] = start + len(kept)

    def release(self, sequence: SequenceId) -> None:
        self._lengths.pop(sequence, None)
        self.pool.shrink(self._pages.pop(sequence, []))
        self.pool.trim(max(self.pool.idle - self.pool.shortage(self.pool.idle), 0))

    def save_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        """Offers its committed tokens, with which `tokens` begin, to later sequences of a scope."""
        if length := self.length(sequence):
            self._prefixes.keep(scope, tokens[:length], self._pages[sequence])

    def is_due(self, sequence: SequenceId) -> bool:
        """Whether something would be lost if its prefix were not saved before the next pass."""
        return False

    def saved_length(self, tokens: Sequence[int], scope: Hashable) -> int:
        """How many of the leading tokens could be reused."""
        return self._prefixes.known(scope, tokens)

    def reuse_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        """Commits as many of the leading tokens as have been saved, without computing them."""
        pages, computed = self._pages.setdefault(sequence, []), self.length(sequence)
        self._lengths[sequence] = self._prefixes.reuse(scope, tokens, pages, computed, self._copy)

    def store_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: str | None) -> None:
        """As `save_prefix`, and after it, but for later processes. None is no scope on disk."""
        if self.disk and scope is not None:
            tokens, pages = tokens[: self.length(sequence)], self.pages(sequence)
            self.disk.write(tokens, scope, pages, self.hidden.taps, self._extras)

    def stored_length(self, tokens: Sequence[int], scope: str | None) -> int:
        """How many of the leading tokens could be loaded."""
        return self._usable(self._stored(tokens, scope, 0)) * self.pool.slots_per_page

    def can_load(self, sequence: SequenceId, tokens: Sequence[int], scope: str | None) -> bool:
        """Whether the disk has more of the leading tokens than the sequence has committed."""
        first = self.length(sequence) // self.pool.slots_per_page
        return self._usable(self._stored(tokens, scope, first)) > first

    def load_prefix(
        self, sequence: SequenceId, tokens: Sequence[int], scope: str | None
    ) -> Iterator[bool]:
        """Commits further tokens from the disk, and yields True after each part of the work."""
        size = self.pool.slots_per_page
        first = self.length(sequence) // size
        entries = self._stored(tokens, scope, first)
        if self.disk and (usable := self._usable(entries)) > first:
            end = self.reserve(sequence, usable * size) // size
            pages, done = self._pages[sequence][first:end], first
            self._lengths[sequence] = first * size  # a page that it has in part is overwritten
            for count in self.disk.read(entries[first:end], pages):
                for index in range(done, done := first + count):
                    self._load_hidden_states(sequence, index, entries[index])
                self._lengths[sequence] = done * size
                yield True
            self._loaded(sequence, entries, done)

    def forget_scope(self, scope: Hashable) -> None:
        self._prefixes.forget(scope)

    def forget_prefixes(self) -> None:
        self.pool.trim()

    @contextlib.contextmanager
    def scratch(self, slots: int) -> Iterator[SequenceId]:
        """A sequence that lasts as long as the block, for measurements."""
        sequence = object()
        try:
            self.reserve(sequence, slots)
            yield sequence
        finally:
            self.release(sequence)

    def _stored(self, tokens: Sequence[int], scope: str | None, known: int) -> list[Entry]:
        return self.disk.find(tokens, scope, known) if self.disk and scope is not None else []

    def _usable(self, entries: Sequence[Entry]) -> int:
        """After how many of these stored pages a sequence can go on."""
        return len(entries)

    def _loaded(self, sequence: SequenceId, entries: Sequence[Entry], count: int) -> None:
        """So many of them are now in the sequence's own pages."""

    def _checkpoint(self, page: int) -> _native.State | None:
        return None

    def _extras(self, page: int) -> PageExtras:
        store, is_known = self.hidden.store, self.hidden.knows_page(page)
        hidden = store.of_page(page) if is_known and isinstance(store, HostStates) else ()
        return PageExtras(hidden, self._checkpoint(page))

    def _load_hidden_states(self, sequence: SequenceId, index: int, entry: Entry) -> None:
        hidden, size = self.hidden, self.pool.slots_per_page
        if self.disk and hidden.taps:
            states = self.disk.hidden_states(entry, hidden.taps)
            if states is not None:
                places = range(index * size, (index + 1) * size)
                hidden.store.write(self.pool.slots(self._pages[sequence], places), states)
                hidden.written(sequence, places)

    def _copy(self, pairs: SlotPairs) -> None:
        self._copy_kv(pairs)
        self.hidden.copy(pairs)
