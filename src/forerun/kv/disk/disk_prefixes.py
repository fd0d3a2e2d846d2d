"""One model's prefixes on disk: a file per full page, named by a hash of all tokens to its end."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.kv.disk.disk_store import DiskStore
from forerun.kv.disk.entries import Entry, Pieces
from forerun.kv.pages import PagePool

# Bytes read between two passes. This delays running answers less than a prefill chunk does.
_MAX_READ_BYTES = 64 << 20
_READER_THREADS = 4  # a disk is faster with several requests at once


class PageExtras(NamedTuple):
    """What is stored with a page besides its KV. Either part may be absent."""

    hidden: Pieces  # the hidden states at each tap
    snapshot: _native.RecurrentState | None


class DiskPrefixes:
    """Moves a pool's pages to and from the store. `key` must cover all that affects their bits."""

    def __init__(
        self,
        store: DiskStore,
        model: str,
        key: bytes,
        pool: PagePool,
        memory: NDArray[np.uint8],
        hidden_size: int,
    ) -> None:
        self._store, self._model, self._key = store, model, key
        self._size, self._hidden_size = pool.slots_per_page, hidden_size
        self._memory = memory.reshape(pool.total, -1)
        self._jobs: dict[int, int] = {}  # for each page, the last write job that reads it
        pool.on_release.insert(0, self._await_writer)

    def find(self, tokens: Sequence[int], scope: str, known: int = 0) -> list[Entry]:
        """The entries of the leading pages on disk. The first `known` are assumed to be there."""
        chain = self._chain(tokens, scope)
        first = list(itertools.islice(chain, known))
        return first + list(itertools.takewhile(self._store.__contains__, chain))

    def read(self, entries: Sequence[Entry], pages: Sequence[int]) -> Iterator[int]:
        """Reads entries into pages in batches, yielding the count so far. Stops at a bad entry."""
        step = max(_MAX_READ_BYTES // self._memory.shape[1], 1)
        for first in range(0, len(entries), step):
            pieces = [[self._memory[page]] for page in pages[first : first + step]]
            with ThreadPoolExecutor(_READER_THREADS) as readers:
                read = list(readers.map(self._store.read, entries[first : first + step], pieces))
            yield first + [*read, False].index(False)
            if not all(read):
                return

    def hidden_states(self, page: Entry, taps: Sequence[int]) -> NDArray[np.float32] | None:
        """Reads a page's hidden states as [slots, taps, width], or None if they are not stored."""
        states = np.empty((len(taps), self._size, self._hidden_size), np.float32)
        return (
            states.swapaxes(0, 1) if self._store.read(page.child("taps", taps), [states]) else None
        )

    def has_snapshot(self, page: Entry) -> bool:
        return page.child("state") in self._store

    def read_snapshot(self, page: Entry, into: _native.RecurrentState) -> bool:
        return self._store.read(page.child("state"), into.pieces())

    def write(
        self,
        tokens: Sequence[int],
        scope: str,
        pages: Sequence[int],
        taps: Sequence[int],
        extras: Callable[[int], PageExtras],
    ) -> None:
        """Queues the full pages of these tokens for writing, with their extras."""
        pages = pages[: len(tokens) // self._size]
        page_extras = list(map(extras, pages))

        def entries() -> Iterator[tuple[Entry, Pieces]]:
            for entry, page, (hidden, snapshot) in zip(
                self._chain(tokens, scope), pages, page_extras, strict=True
            ):
                yield entry, [self._memory[page]]
                yield entry.child("state"), snapshot.pieces() if snapshot else ()
                if taps:
                    yield entry.child("taps", taps), hidden

        if pages:
            self._jobs |= dict.fromkeys(pages, self._store.write(self._model, entries()))

    def write_note(self, tokens: Sequence[int], scope: str, numbers: Sequence[int]) -> None:
        """Stores three numbers for later prompts that begin with these tokens' full pages."""
        for last in list(self._chain(tokens, scope))[-1:]:
            self._store.write(self._model, [(last.child("note"), [np.array(numbers, np.int64)])])

    def notes(self, tokens: Sequence[int], scope: str) -> Iterator[list[int]]:
        """Yields the notes that were stored for any prefix of these tokens."""
        numbers = np.empty(3, np.int64)
        for entry in self._chain(tokens, scope):
            if self._store.read(entry.child("note"), [numbers]):
                yield numbers.tolist()

    def _chain(self, tokens: Sequence[int], scope: str) -> Iterator[Entry]:
        entry = Entry.of(self._key + scope.encode())
        for end in range(self._size, len(tokens) + 1, self._size):
            yield (entry := entry.child("page", tokens[end - self._size : end]))

    def _await_writer(self, page: int) -> None:
        """Waits until a released page is written, since the writer reads pages in place."""
        if job := self._jobs.pop(page, None):
            self._store.writer.finish(job)
