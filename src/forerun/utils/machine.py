"""The cores and memory that this process may use."""

import contextlib
import mmap
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil

from forerun.errors import ResourceError
from forerun.system.cgroups import cpu_quotas, memory_left, read_lines, read_numbers
from forerun.utils.checks import check_integer, refuse

_DEVICES = Path("/sys/devices")
_HUGE_PAGE = 2 << 20
# An efficiency core is about as slow as the slowest core, and well behind the fastest.
_NEAR_SLOWEST, _BEHIND_FASTEST = 1.25, 0.75


def physical_cores() -> int:
    """Counts fast cores, not hyperthreads, within the affinity mask and the container's quota.

    Every step of a pass waits for its last task, so an efficiency core holds up the others.
    """
    if sys.platform == "darwin":
        return _apple_fast_cores() or psutil.cpu_count(logical=False) or 1
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cpus = os.sched_getaffinity(0)
    siblings = "system/cpu/cpu{}/topology/thread_siblings_list"
    fast = cpus - _efficiency_cpus(cpus) or cpus
    cores = {tuple(read_lines(_DEVICES / siblings.format(cpu))) or cpu for cpu in fast}
    return min([len(cores), *cpu_quotas()])


def _apple_fast_cores() -> int:
    """0 where the system does not tell its cores apart."""
    command = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu"]
    return int(subprocess.run(command, capture_output=True).stdout.strip() or 0)


def _efficiency_cpus(cpus: set[int]) -> set[int]:
    """Linux lists Intel's performance cores, and gives each of Arm's cores a capacity."""
    if listed := "".join(read_lines(_DEVICES / "cpu_core/cpus")):
        spans = [span.split("-") for span in listed.split(",")]
        return cpus.difference(*(range(int(span[0]), int(span[-1]) + 1) for span in spans))
    speeds = {
        cpu: sum(read_numbers(_DEVICES / f"system/cpu/cpu{cpu}/cpu_capacity")) for cpu in cpus
    }
    slow = min(_NEAR_SLOWEST * min(speeds.values()), _BEHIND_FASTEST * max(speeds.values()))
    return {cpu for cpu, speed in speeds.items() if speed < slow}


def available_memory() -> int:
    limits = list(memory_left())
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(address_space - psutil.Process().memory_info().vms, 0))
    return min([psutil.virtual_memory().available, *limits])


def may_have_gpu() -> bool:
    """By the drivers of NVIDIA, AMD and Windows' Linux."""
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
    return any(map(os.path.exists, drivers))


def parse_size(name: str, size: int | str, others: str = "") -> int:
    """Reads a number of bytes, or text such as 512M, 4GB or 1.5GiB. Units are powers of 1024."""
    if not isinstance(size, str):
        return check_integer(name, size, 1)
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])I?)?B?", size.strip().upper())
    if not found:
        raise refuse(name, f"{others}a size such as 512MB or 4GB", size)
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
