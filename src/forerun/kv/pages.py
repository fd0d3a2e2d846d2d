"""Accounts for KV pages. A sequence's pages are a plain list of ids."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

SequenceId: TypeAlias = Hashable
# Slots to copy, in order, from the first of a pair to the second. They count through all pages.
SlotPairs: TypeAlias = Sequence[tuple[int, int]]


class PagePool:
    """The ids of one model's KV pages, and who holds each.

    A page is unused, or held by one or more sequences, or idle: kept in case it is wanted again.
    Idle pages count as free. The longest idle goes first, when there are more than `most_idle` or
    no other page is left.
    """

    def __init__(
        self,
        total: int,
        slots_per_page: int,
        on_release: Callable[[int], object] | None = None,
        most_idle: int | None = None,
    ) -> None:
        self.total = total
        self.slots_per_page = slots_per_page
        self._most_idle = total if most_idle is None else most_idle
        self.on_release = [on_release] if on_release else []
        # Given the idle pages, how many of them the system needs back.
        self.shortage: Callable[[int], int] = lambda _idle: 0
        self._never_used = 0  # ids from here on
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}
        self._kept: dict[int, Callable[[], object]] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.total - len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def is_kept(self, page: int) -> bool:
        return page in self._kept

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.slots_per_page)

    def slots(self, pages: Sequence[int], places: Iterable[int]) -> list[int]:
        """Where places in a sequence lie, counted through all pages."""
        size = self.slots_per_page
        return [pages[place // size] * size + place % size for place in places]

    def grow(self, pages: list[int], slots: int) -> int:
        """Adds pages until they hold `slots` or none is left. Returns the slots that they hold."""
        while len(pages) * self.slots_per_page < slots and self.free:
            if self.free == self.idle:
                self.forget(next(iter(self._idle)))
            if self._returned:
                page = heapq.heappop(self._returned)
            else:
                page, self._never_used = self._never_used, self._never_used + 1
            pages.append(self.hold(page))
        return len(pages) * self.slots_per_page

    def shrink(self, pages: list[int], slots: int = 0) -> None:
        """Takes back the pages that `slots` do not need. The last falls idle first."""
        while len(pages) > self.pages_for(slots):
            self.drop(pages.pop())

    def hold(self, page: int) -> int:
        self._holders[page] = self._holders.get(page, 0) + 1
        self._idle.pop(page, None)
        return page

    def drop(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._kept:
            self._idle[page] = None
            self.trim(self._most_idle)
        else:
            self._release(page)

    def keep(self, page: int, on_forget: Callable[[], object]) -> None:
        """Lets a page outlive its holders, until `on_forget` is called."""
        self._kept[page] = on_forget

    def forget(self, page: int) -> None:
        self._kept.pop(page)()
        if page in self._idle:
            del self._idle[page]
            self._release(page)

    def trim(self, most_idle: int = 0) -> None:
        while self.idle > most_idle:
            self.forget(next(iter(self._idle)))

    def _release(self, page: int) -> None:
        for listener in self.on_release:
            listener(page)
        heapq.heappush(self._returned, page)  # last, in case a listener is interrupted
