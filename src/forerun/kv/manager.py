"""The KV cache of one model: each sequence's pages, commits and prefix reuse."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

from forerun import _native
from forerun.kv.disk.disk_prefixes import DiskPrefixes, PageExtras
from forerun.kv.disk.entries import Entry
from forerun.kv.hidden_states import HiddenStates, HiddenStateStore
from forerun.kv.host_hidden_states import HostHiddenStates
from forerun.kv.pages import PagePool, SequenceId, SlotPairs
from forerun.kv.prefix_cache import PrefixCache


class KvManager:
    """Owns a backend's KV cache. Callers name a sequence, and never handle its pages.

    A sequence's KV holds its committed tokens, followed by the tree that the last pass wrote.
    `commit` says which nodes of that tree stay; the next pass overwrites the rest.
    """

    def __init__(
        self,
        pool: PagePool,
        copy: Callable[[SlotPairs], None],
        hidden_store: HiddenStateStore | None = None,
    ) -> None:
        self.pool = pool
        self._copy_kv = copy
        self._pages: dict[SequenceId, list[int]] = {}
        self._lengths: dict[SequenceId, int] = {}
        self._prefixes = PrefixCache(pool)
        self.hidden = HiddenStates(pool, self._pages, hidden_store or HostHiddenStates(pool))
        self.disk: DiskPrefixes | None = None

    def length(self, sequence: SequenceId) -> int:
        """The number of tokens that the sequence has committed."""
        return self._lengths.get(sequence, 0)

    def pages(self, sequence: SequenceId) -> Sequence[int]:
        """The sequence's page table, which only the backend's own passes should need."""
        return self._pages.get(sequence, ())

    def pages_for(self, slots: int) -> int:
        """How many pages a sequence of `slots` tokens takes from the pool."""
        return self.pool.pages_for(slots)

    def own_pages(self, sequence: SequenceId) -> int:
        """How many pages releasing the sequence would free."""
        return sum(not self.pool.is_shared(page) for page in self.pages(sequence))

    def reserve(self, sequence: SequenceId, slots: int) -> int:
        """Makes room for `slots` committed tokens and tree nodes. Returns how many of them fit."""
        return min(self.pool.grow(self._pages.setdefault(sequence, []), slots), slots)

    def trim(self, sequence: SequenceId, slots: int) -> None:
        """Frees the pages beyond `slots`, which must cover the sequence's committed tokens."""
        self.pool.shrink(self._pages.get(sequence, []), slots)

    def commit(self, sequence: SequenceId, accepted: Sequence[int]) -> None:
        """Commits the `accepted` nodes: a path through the last pass's tree, from the top down."""
        start = self.length(sequence)
        if moved := [(node, depth) for depth, node in enumerate(accepted) if node != depth]:
            slots = self.pool.slots(self._pages[sequence], range(start, start + accepted[-1] + 1))
            self._copy([(slots[node], slots[depth]) for node, depth in moved])
        self._lengths[sequence] = start + len(accepted)

    def release(self, sequence: SequenceId) -> None:
        self._lengths.pop(sequence, None)
        self.pool.shrink(self._pages.pop(sequence, []))
        self.pool.trim(max(self.pool.idle - self.pool.shortage(self.pool.idle), 0))

    def save_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        """Adds the committed part of `tokens` to the prefix cache, for sequences of this scope."""
        if length := self.length(sequence):
            self._prefixes.keep(scope, tokens[:length], self._pages[sequence])

    def must_save_prefix(self, sequence: SequenceId) -> bool:
        """Whether `save_prefix` must be called before the next pass, or a snapshot may be lost."""
        return False

    def saved_length(self, tokens: Sequence[int], scope: Hashable) -> int:
        """How many leading tokens the prefix cache could supply."""
        return self._prefixes.known(scope, tokens)

    def reuse_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: Hashable) -> None:
        """Commits as many leading tokens as the prefix cache has, without computing them."""
        pages, computed = self._pages.setdefault(sequence, []), self.length(sequence)
        self._lengths[sequence] = self._prefixes.reuse(scope, tokens, pages, computed, self._copy)

    def store_prefix(self, sequence: SequenceId, tokens: Sequence[int], scope: str | None) -> None:
        """Writes the committed prefix to the disk cache. Call it after `save_prefix`.

        A scope of None writes nothing.
        """
        if self.disk and scope is not None:
            tokens, pages = tokens[: self.length(sequence)], self.pages(sequence)
            self.disk.write(tokens, scope, pages, self.hidden.taps, self._extras)

    def stored_length(self, tokens: Sequence[int], scope: str | None) -> int:
        """How many leading tokens the disk cache could supply."""
        return self._usable(self._stored(tokens, scope, 0)) * self.pool.slots_per_page

    def can_load(self, sequence: SequenceId, tokens: Sequence[int], scope: str | None) -> bool:
        """Whether the disk cache has more leading tokens than the sequence has committed."""
        first = self.length(sequence) // self.pool.slots_per_page
        return self._usable(self._stored(tokens, scope, first)) > first

    def load_prefix(
        self, sequence: SequenceId, tokens: Sequence[int], scope: str | None
    ) -> Iterator[bool]:
        """Commits further tokens from the disk cache, and yields True after each batch of pages."""
        size = self.pool.slots_per_page
        first = self.length(sequence) // size
        entries = self._stored(tokens, scope, first)
        if self.disk and (usable := self._usable(entries)) > first:
            end = self.reserve(sequence, usable * size) // size
            pages, done = self._pages[sequence][first:end], first
            self._lengths[sequence] = first * size  # a partly filled page is overwritten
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
        """A temporary sequence for measurements, which is released on exit."""
        sequence = object()
        try:
            self.reserve(sequence, slots)
            yield sequence
        finally:
            self.release(sequence)

    def _stored(self, tokens: Sequence[int], scope: str | None, known: int) -> list[Entry]:
        return self.disk.find(tokens, scope, known) if self.disk and scope is not None else []

    def _usable(self, entries: Sequence[Entry]) -> int:
        """The largest number of these stored pages that a sequence can resume from."""
        return len(entries)

    def _loaded(self, sequence: SequenceId, entries: Sequence[Entry], count: int) -> None:
        """A hook, called once the first `count` entries are in the sequence's pages."""

    def _snapshot(self, page: int) -> _native.RecurrentState | None:
        return None

    def _extras(self, page: int) -> PageExtras:
        store, is_known = self.hidden.store, self.hidden.knows_page(page)
        hidden = store.of_page(page) if is_known and isinstance(store, HostHiddenStates) else ()
        return PageExtras(hidden, self._snapshot(page))

    def _load_hidden_states(self, sequence: SequenceId, index: int, entry: Entry) -> None:
        hidden, size = self.hidden, self.pool.slots_per_page
        if self.disk and hidden.taps:
            states = self.disk.hidden_states(entry, hidden.taps)
            if states is not None:
                positions = range(index * size, (index + 1) * size)
                hidden.store.write(self.pool.slots(self._pages[sequence], positions), states)
                hidden.written(sequence, positions)

    def _copy(self, pairs: SlotPairs) -> None:
        self._copy_kv(pairs)
        self.hidden.copy(pairs)
