"""Linux's limits on this process: those of its own control group, and of each one above it."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
# The limit and the usage, in version 2 and in version 1. Past memory.high, a process crawls.
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def read_lines(path: Path) -> list[str]:
    """The lines of a file in /proc or /sys, or none if this system lacks it."""
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []


def read_numbers(*paths: Path) -> list[int]:
    """The numbers in some files, without the words that mean no limit, such as max and -1."""
    words = (word for path in paths for line in read_lines(path) for word in line.split())
    return [int(word) for word in words if word.isdigit()]


def cpu_quotas() -> Iterator[int]:
    """Each group's quota of processor time, in cores, rounded up."""
    for group in _groups("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        match read_numbers(*(group / name for name in names)):
            case [quota, period]:
                yield math.ceil(quota / period)


def memory_left() -> Iterator[int]:
    """The bytes left under each limit. Cached files count as free, since they can be dropped."""
    for group in _groups("memory"):
        counts = dict(line.split() for line in read_lines(group / "memory.stat"))
        kinds = "active_file", "inactive_file"
        cached = sum(int(counts.get(f"total_{kind}", counts.get(kind, 0))) for kind in kinds)
        for limit, usage in _MEMORY_FILES:
            used = max(sum(read_numbers(group / usage)) - cached, 0)
            yield from (max(size - used, 0) for size in read_numbers(group / limit))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, as far up as they are mounted."""
    paths = {}
    for line in read_lines(_PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_lines(_PROCESS / "mountinfo"):
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container may see only its own part of the tree, but is told its path in the whole.
            inside = paths[kind].relative_to(top) if paths[kind].is_relative_to(top) else Path()
            yield from (Path(mount, group) for group in (inside, *inside.parents))
