"""Accounts for KV pages. A sequence's pages are a plain list of ids."""

import heapq
from collections.abc import Callable


class PagePool:
    def __init__(self, total: int, slots_per_page: int, on_release: Callable[[int], None]) -> None:
        self.total = total
        self.slots_per_page = slots_per_page
        self._on_release = on_release
        self._never_used = 0  # ids from here on
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.total - self._never_used + len(self._returned)

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.slots_per_page)

    def grow(self, pages: list[int], slots: int) -> int:
        """Adds pages until they hold `slots` or none is left. Returns the slots that they hold."""
        while len(pages) * self.slots_per_page < slots and self.free:
            if self._returned:
                pages.append(heapq.heappop(self._returned))
            else:
                self._never_used += 1
                pages.append(self._never_used - 1)
        return len(pages) * self.slots_per_page

    def shrink(self, pages: list[int], slots: int = 0) -> None:
        """Takes back the pages that `slots` do not need."""
        while len(pages) > self.pages_for(slots):
            page = pages.pop()
            heapq.heappush(self._returned, page)
            self._on_release(page)
