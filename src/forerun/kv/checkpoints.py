"""Copies of sequences' states, from which a later sequence can go on."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from forerun import _native
from forerun.kv.pages import PagePool


class _Checkpoint(NamedTuple):
    state: _native.State
    charge: list[int]  # idle pages that stand for its memory


class Checkpoints:
    """States by the page at whose end they were taken. Each goes with its page, or its charge."""

    def __init__(self, pool: PagePool, slots: int) -> None:
        self._pool, self._slots = pool, slots
        self._by_page: dict[int, _Checkpoint] = {}
        # Weakly, or a dropped model's states would wait for the garbage collector.
        drop = weakref.WeakMethod(self.drop)
        self._drop: Callable[[int], object] = lambda page: (alive := drop()) and alive(page)
        pool.on_release.append(self._drop)

    def __contains__(self, page: int) -> bool:
        return page in self._by_page

    def add(self, page: int, make: Callable[[], _native.State]) -> None:
        """Unless running sequences leave no room."""
        pool, charge = self._pool, list[int]()
        if pool.free < pool.pages_for(self._slots):
            return
        state = make()
        pool.grow(charge, self._slots)
        self._by_page[page] = _Checkpoint(state, list(charge))
        for one in charge:
            pool.keep(one, partial(self._drop, page))
        pool.shrink(charge)

    def get(self, page: int) -> _native.State | None:
        return self._by_page[page].state if page in self._by_page else None

    def use(self, page: int) -> _native.State:
        state, charge = self._by_page[page]
        self._pool.shrink([self._pool.hold(one) for one in charge])  # now the last to be evicted
        return state

    def drop(self, page: int) -> None:
        if checkpoint := self._by_page.pop(page, None):
            for one in checkpoint.charge:
                if self._pool.is_kept(one):
                    self._pool.forget(one)
