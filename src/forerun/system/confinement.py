"""Limits on the memory and processor time of the current process, for workers."""

import contextlib
import resource
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import psutil

MEMORY_BYTES = 1 << 30  # that a worker may add to what it starts with

_confined = False


def confine() -> None:
    """Limits this process's memory, and offers it as the first to kill when Linux runs out."""
    global _confined
    _confined = True
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # there is a lower limit already
        limit = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def is_confined() -> bool:
    return _confined


def kill_after(seconds: float) -> None:
    """Has the kernel end this process after so much processor time, even in native code.

    Zero lifts the limit.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Work that is no request's own doing does not count towards `kill_after`."""
    left = signal.setitimer(signal.ITIMER_PROF, 0)[0] if _confined else 0
    try:
        yield
    finally:
        if left:
            kill_after(left)


@contextlib.contextmanager
def raising_after(seconds: float, error: Exception) -> Iterator[None]:
    """Raises `error` in the `with` block after so much processor time. For the main thread only."""

    def interrupt(_number: int, _frame: object) -> NoReturn:
        raise error

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.01)  # repeats, in case the error is caught
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
