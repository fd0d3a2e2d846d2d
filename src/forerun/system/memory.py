"""How much memory this process may still use, and large allocations that start out empty."""

import contextlib
import ctypes
import gc
import mmap
import resource
import sys

import numpy as np
import psutil

from forerun.errors import ResourceError
from forerun.system.cgroups import memory_left
from forerun.utils.sizes import format_size

SYSTEM_PAGE = mmap.PAGESIZE
MappedFile = mmap.mmap
_HUGE_PAGE = 2 << 20
# MAP_NORESERVE, which Python 3.11 lacks. Without it, Linux counts untouched KV against a fork.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def available_memory() -> int:
    limits = list(memory_left())
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(address_space - psutil.Process().memory_info().vms, 0))
    return min([psutil.virtual_memory().available, *limits])


class Memory:
    """Zeroed bytes that become resident only when touched, on huge pages where there are any."""

    def __init__(self, size: int) -> None:
        try:
            self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError as error:
            raise ResourceError(
                f"the system refused {format_size(size)} of memory; free some, or lower --memory"
            ) from error
        if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(self._mapping, np.uint8)

    def discard(self, start: int, end: int) -> None:
        """Returns the whole system pages within a range to the system."""
        start += -start % SYSTEM_PAGE
        end -= end % SYSTEM_PAGE
        if start < end:
            self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


def map_file(descriptor: int) -> MappedFile:
    """Maps a whole file for reading. The mapping outlives the descriptor."""
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def release_freed_memory() -> None:
    """Collects garbage, and returns the heap's free pages to the system, which glibc would keep."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
