"""What macOS tells of its processor and memory."""

import ctypes
import mmap


def sysctl(name: str) -> int:
    """A number of up to 64 bits, or 0 if this version of macOS lacks it."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return value.value


def reclaimable_memory() -> int:
    """What can be had without compressing or swapping: Activity Monitor's free and cached bytes."""
    kinds = "free", "pageable_external", "purgeable"
    return mmap.PAGESIZE * sum(sysctl(f"vm.page_{kind}_count") for kind in kinds)
