"""The allocator of KV pages. A sequence's page table is a plain list of page ids."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias

SequenceId: TypeAlias = Hashable
# (source, target) slots to copy, in order. A slot's number is page id * slots per page + offset.
SlotPairs: TypeAlias = Sequence[tuple[int, int]]


class PagePool:
    """Allocates the ids of one model's KV pages, and counts references to each.

    A page is unused, or held by one or more sequences, or idle: cached in case it is wanted again.
    Idle pages count as free. The page that has been idle longest is evicted when there are more
    than `max_idle`, or when no unused page is left.
    """

    def __init__(
        self,
        total: int,
        slots_per_page: int,
        on_release: Callable[[int], object] | None = None,
        max_idle: int | None = None,
    ) -> None:
        self.total = total
        self.slots_per_page = slots_per_page
        self._max_idle = total if max_idle is None else max_idle
        self.on_allocate: Callable[[int], None] = lambda _page: None
        self.on_release = [on_release] if on_release else []
        # Given the number of idle pages, returns how many to evict because memory is short.
        self.shortage: Callable[[int], int] = lambda _idle: 0
        self._never_used = 0  # the lowest id that has never been allocated
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}  # reference counts
        self._kept: dict[int, Callable[[], object]] = {}  # each cached page's eviction callback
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

    def slots(self, pages: Sequence[int], positions: Iterable[int]) -> list[int]:
        """Maps positions in a sequence to slot numbers, through its page table."""
        size = self.slots_per_page
        return [pages[position // size] * size + position % size for position in positions]

    def grow(self, pages: list[int], slots: int) -> int:
        """Appends pages until they hold `slots` or none is free. Returns the slots they hold."""
        while len(pages) * self.slots_per_page < slots and self.free:
            if self.free == self.idle:
                self.forget(next(iter(self._idle)))
            # First, since it may fail for want of memory.
            self.on_allocate(self._returned[0] if self._returned else self._never_used)
            if self._returned:
                page = heapq.heappop(self._returned)
            else:
                page, self._never_used = self._never_used, self._never_used + 1
            pages.append(self.hold(page))
        return len(pages) * self.slots_per_page

    def shrink(self, pages: list[int], slots: int = 0) -> None:
        """Drops the pages that `slots` do not need, last first, so the last is evicted first."""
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
            self.trim(self._max_idle)
        else:
            self._release(page)

    def keep(self, page: int, on_forget: Callable[[], object]) -> None:
        """Caches a page, so that it outlives its holders. Its eviction calls `on_forget`."""
        self._kept[page] = on_forget

    def forget(self, page: int) -> None:
        """Evicts a cached page. A page that is still held is released with its last holder."""
        self._kept.pop(page)()
        if page in self._idle:
            del self._idle[page]
            self._release(page)

    def trim(self, max_idle: int = 0) -> None:
        while self.idle > max_idle:
            self.forget(next(iter(self._idle)))

    def _release(self, page: int) -> None:
        for listener in self.on_release:
            listener(page)
        heapq.heappush(self._returned, page)  # last, in case a listener is interrupted
