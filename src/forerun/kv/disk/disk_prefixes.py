"""One model's prefixes on disk: a file for each whole page, named by all tokens up to its end."""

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

# So much is read between two passes, which delays running answers less than a prompt's chunk does.
_BYTES_AT_ONCE = 64 << 20
_READERS = 4  # a disk is faster with several requests at once


class PageExtras(NamedTuple):
    """What belongs to a page besides its KV, if that is known."""

    hidden: Pieces  # the hidden states at each tap
    checkpoint: _native.State | None


class DiskPrefixes:
    """Moves a pool's pages to and from the store. `key` covers all that decides their bits."""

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
        self._jobs: dict[int, int] = {}  # for each page, the last that reads it
        pool.on_release.insert(0, self._await_writer)

    def find(self, tokens: Sequence[int], scope: str, known: int = 0) -> list[Entry]:
        """The entries of their leading pages, as far as those after the first `known` are there."""
        chain = self._chain(tokens, scope)
        first = list(itertools.islice(chain, known))
        return first + list(itertools.takewhile(self._store.__contains__, chain))

    def read(self, entries: Sequence[Entry], pages: Sequence[int]) -> Iterator[int]:
        """Fills some pages at a time, and yields how many so far. It stops at one that fails."""
        step = max(_BYTES_AT_ONCE // self._memory.shape[1], 1)
        for first in range(0, len(entries), step):
            pieces = [[self._memory[page]] for page in pages[first : first + step]]
            with ThreadPoolExecutor(_READERS) as readers:
                read = list(readers.map(self._store.read, entries[first : first + step], pieces))
            yield first + [*read, False].index(False)
            if not all(read):
                return

    def hidden_states(self, page: Entry, taps: Sequence[int]) -> NDArray[np.float32] | None:
        """[slots, taps, width], if they are there."""
        states = np.empty((len(taps), self._size, self._hidden_size), np.float32)
        return (
            states.swapaxes(0, 1) if self._store.read(page.child("taps", taps), [states]) else None
        )

    def has_checkpoint(self, page: Entry) -> bool:
        return page.child("state") in self._store

    def read_checkpoint(self, page: Entry, into: _native.State) -> bool:
        return self._store.read(page.child("state"), into.pieces())

    def write(
        self,
        tokens: Sequence[int],
        scope: str,
        pages: Sequence[int],
        taps: Sequence[int],
        extras: Callable[[int], PageExtras],
    ) -> None:
        """Of these tokens, it keeps the whole pages."""
        pages = pages[: len(tokens) // self._size]
        others = list(map(extras, pages))

        def entries() -> Iterator[tuple[Entry, Pieces]]:
            for entry, page, (hidden, state) in zip(
                self._chain(tokens, scope), pages, others, strict=True
            ):
                yield entry, [self._memory[page]]
                yield entry.child("state"), state.pieces() if state else ()
                if taps:
                    yield entry.child("taps", taps), hidden

        if pages:
            self._jobs |= dict.fromkeys(pages, self._store.write(self._model, entries()))

    def write_note(self, tokens: Sequence[int], scope: str, numbers: Sequence[int]) -> None:
        """Leaves three numbers for later texts that begin with these tokens' whole pages."""
        for last in list(self._chain(tokens, scope))[-1:]:
            self._store.write(self._model, [(last.child("note"), [np.array(numbers, np.int64)])])

    def notes(self, tokens: Sequence[int], scope: str) -> Iterator[list[int]]:
        numbers = np.empty(3, np.int64)
        for entry in self._chain(tokens, scope):
            if self._store.read(entry.child("note"), [numbers]):
                yield numbers.tolist()

    def _chain(self, tokens: Sequence[int], scope: str) -> Iterator[Entry]:
        entry = Entry.of(self._key + scope.encode())
        for end in range(self._size, len(tokens) + 1, self._size):
            yield (entry := entry.child("page", tokens[end - self._size : end]))

    def _await_writer(self, page: int) -> None:
        """The writer reads pages where they lie, so one that is given up waits for it."""
        if job := self._jobs.pop(page, None):
            self._store.writer.finish(job)
