"""Snapshots: saved copies of a recurrent state, from which a later sequence can resume."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from forerun import _native
from forerun.kv.pages import PagePool


class _Snapshot(NamedTuple):
    state: _native.RecurrentState
    charge: list[int]  # idle pool pages that account for the snapshot's memory


class Snapshots:
    """The prefix cache's snapshots, keyed by the KV page at whose end each was taken.

    A snapshot is dropped when that page is released, or when a page charged for it is evicted.
    """

    def __init__(self, pool: PagePool, slots: int) -> None:
        self._pool, self._slots = pool, slots
        self._by_page: dict[int, _Snapshot] = {}
        # A weak reference, or an unloaded model's snapshots would wait for the garbage collector.
        drop = weakref.WeakMethod(self.drop)
        self._drop: Callable[[int], object] = lambda page: (alive := drop()) and alive(page)
        pool.on_release.append(self._drop)

    def __contains__(self, page: int) -> bool:
        return page in self._by_page

    def add(self, page: int, make: Callable[[], _native.RecurrentState]) -> None:
        """Stores `make()` as the page's snapshot, unless running sequences leave no room."""
        pool, charge = self._pool, list[int]()
        if pool.free < pool.pages_for(self._slots):
            return
        state = make()
        pool.grow(charge, self._slots)
        self._by_page[page] = _Snapshot(state, list(charge))
        for charged in charge:
            pool.keep(charged, partial(self._drop, page))
        pool.shrink(charge)

    def get(self, page: int) -> _native.RecurrentState | None:
        return self._by_page[page].state if page in self._by_page else None

    def use(self, page: int) -> _native.RecurrentState:
        """Returns the page's snapshot, and makes it the last to be evicted."""
        state, charge = self._by_page[page]
        self._pool.shrink([self._pool.hold(charged) for charged in charge])
        return state

    def drop(self, page: int) -> None:
        if snapshot := self._by_page.pop(page, None):
            for charged in snapshot.charge:
                if self._pool.is_kept(charged):
                    self._pool.forget(charged)
