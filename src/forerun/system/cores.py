"""Counts the processor cores that this process should use."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from forerun.system.cgroups import cpu_quotas, read_lines, read_numbers

_DEVICES = Path("/sys/devices")
# An efficiency core is about as slow as the slowest core, and well behind the fastest.
_NEAR_SLOWEST = 1.25
_BEHIND_FASTEST = 0.75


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
    """Counts performance cores, or gives 0 where macOS does not tell its cores apart."""
    command = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu"]
    return int(subprocess.run(command, capture_output=True).stdout.strip() or 0)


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
