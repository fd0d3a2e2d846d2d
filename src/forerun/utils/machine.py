"""The cores and memory that this process may use."""

import contextlib
import math
import mmap
import os
import platform
import re
import resource
import sys
from pathlib import Path

import numpy as np
import psutil

from forerun.errors import ResourceError
from forerun.utils.checks import check_integer, refuse

_CGROUP = Path("/sys/fs/cgroup")
_HUGE_PAGE = 2 << 20


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_numbers(*names: str) -> list[int]:
    words = [word for name in names for word in _words(_CGROUP / name)]
    return [int(word) for word in words if word.isdigit()]


def physical_cores() -> int:
    """Counts cores, not hyperthreads, within the affinity mask and the container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len(
        {tuple(_words(Path(siblings.format(cpu)))) or cpu for cpu in os.sched_getaffinity(0)}
    )
    match _cgroup_numbers("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    limits = _cgroup_numbers("memory.max", "memory/memory.limit_in_bytes")
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(address_space - psutil.Process().memory_info().vms, 0))
    return min([psutil.virtual_memory().available, *limits])


def may_have_gpu() -> bool:
    """By the drivers of NVIDIA, AMD and Windows' Linux, or by being a Mac with an Arm processor."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    return any(map(os.path.exists, drivers)) or (sys.platform, platform.machine()) == (
        "darwin",
        "arm64",
    )


def parse_size(name: str, size: int | str) -> int:
    """Reads a number of bytes, or text such as 512M, 4GB or 1.5GiB. Units are powers of 1024."""
    if not isinstance(size, str):
        return check_integer(name, size, 1)
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", size.strip().upper())
    if not found:
        raise refuse(name, "a size such as 512MB or 4GB", size)
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def format_size(size: float) -> str:
    if size < 2**20:
        return f"{size / 2**10:.0f} KB"
    return f"{size / 2**30:.2f} GB" if size >= 2**30 else f"{size / 2**20:.1f} MB"


class Memory:
    """Zeroed bytes that become resident only when touched, on huge pages where there are any."""

    def __init__(self, size: int) -> None:
        try:
            self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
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
        start += -start % mmap.PAGESIZE
        end -= end % mmap.PAGESIZE
        if start < end:
            self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
