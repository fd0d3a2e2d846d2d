"""Anonymous memory on Linux and macOS."""

import contextlib
import mmap
import sys

assert sys.platform != "win32"

_HUGE_PAGE = 2 << 20
# MAP_NORESERVE, which Python 3.11 lacks. Without it, Linux counts untouched KV against a fork.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
# On macOS, MADV_DONTNEED frees nothing. Pages are marked as reusable, and later as in use again.
_FREE_REUSABLE, _FREE_REUSE = 7, 8


class Mapping:
    """Zeroed bytes, of which parts can be given back."""

    def __init__(self, size: int) -> None:
        self.buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        if sys.platform == "linux" and size >= _HUGE_PAGE:
            self._advise(mmap.MADV_HUGEPAGE, 0, size)

    def claim(self, start: int, size: int) -> None:
        if sys.platform == "darwin":
            self._advise(_FREE_REUSE, start, size)

    def discard(self, start: int, size: int) -> None:
        self._advise(
            _FREE_REUSABLE if sys.platform == "darwin" else mmap.MADV_DONTNEED, start, size
        )

    def _advise(self, advice: int, start: int, size: int) -> None:
        with contextlib.suppress(OSError):
            self.buffer.madvise(advice, start, size)
