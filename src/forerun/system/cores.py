"""Counts the processor cores that this process should use."""

import os
import struct
import sys
from collections.abc import Collection
from pathlib import Path

import psutil

from forerun.system import macos
from forerun.system.cgroups import cpu_quotas, read_lines, read_numbers

if sys.platform == "win32":
    from forerun.system.windows import scheduling

_DEVICES = Path("/sys/devices")
# An efficiency core is about as slow as the slowest core, and well behind the fastest.
_NEAR_SLOWEST = 1.25
_BEHIND_FASTEST = 0.75
# Of a Windows CPU set: its size, processor group, number and core in that, and efficiency class.
_CPU_SET = struct.Struct("<I8xHBB2xB")


def physical_cores() -> int:
    """Counts fast cores, not hyperthreads, within the affinity mask and the container's quota.

    Every step of a pass waits for its last task, so an efficiency core holds up the others.
    """
    if sys.platform == "darwin":
        return macos.sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1
    if sys.platform == "win32":
        allowed = psutil.Process().cpu_affinity()
        return windows_fast_cores(scheduling.cpu_sets(), allowed) or len(allowed) or 1
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cpus = os.sched_getaffinity(0)
    siblings = "system/cpu/cpu{}/topology/thread_siblings_list"
    fast = cpus - _efficiency_cpus(cpus) or cpus
    cores = {tuple(read_lines(_DEVICES / siblings.format(cpu))) or cpu for cpu in fast}
    return min([len(cores), *cpu_quotas()])


def ask_for_fast_cores() -> None:
    """Or Windows would move this process to efficiency cores whenever its window is hidden."""
    if sys.platform == "win32":
        scheduling.refuse_throttling()


def windows_fast_cores(cpu_sets: bytes, allowed: Collection[int]) -> int:
    """Counts the cores of the fastest class. AMD's compact cores are fast enough to count too."""
    has_slow_cores = "AMD" not in os.environ.get("PROCESSOR_IDENTIFIER", "").rpartition(",")[2]
    ranks, start = {}, 0
    while start + _CPU_SET.size <= len(cpu_sets):
        size, group, number, core, rank = _CPU_SET.unpack_from(cpu_sets, start)
        if number in allowed:
            ranks[group, core] = rank * has_slow_cores
        start += max(size, _CPU_SET.size)
    return list(ranks.values()).count(max(ranks.values(), default=0))


def _efficiency_cpus(cpus: set[int]) -> set[int]:
    """Finds efficiency cores. Linux lists Intel's others, and gives each Arm core a capacity."""
    if listed := "".join(read_lines(_DEVICES / "cpu_core/cpus")):
        spans = [span.split("-") for span in listed.split(",")]
        return cpus.difference(*(range(int(span[0]), int(span[-1]) + 1) for span in spans))
    speeds = {
        cpu: sum(read_numbers(_DEVICES / f"system/cpu/cpu{cpu}/cpu_capacity")) for cpu in cpus
    }
    slow = min(_NEAR_SLOWEST * min(speeds.values()), _BEHIND_FASTEST * max(speeds.values()))
    return {cpu for cpu, speed in speeds.items() if speed < slow}
