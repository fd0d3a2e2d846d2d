"""Limits on the memory and processor time of the current process, for workers.

Windows has none that would serve, so there the parent watches a worker instead.
"""

import _thread
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

if sys.platform == "win32":
    from forerun.system.windows.scheduling import crash_without_a_dialog
else:
    import resource

MEMORY_BYTES = 1 << 30  # that a worker may add to what it starts with
_REPEAT_SECONDS = 0.01  # an interruption repeats, in case its error is caught

_confined = False


def confine() -> None:
    """Limits this process's memory, and offers it as the first to kill when Linux runs out."""
    global _confined
    _confined = True
    if sys.platform == "win32":
        crash_without_a_dialog()
    else:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError, OSError):  # there is a lower limit already
            limit = psutil.Process().memory_info().vms + MEMORY_BYTES
            resource.setrlimit(
                resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1])
            )
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def is_confined() -> bool:
    return _confined


def kill_after(seconds: float) -> float:
    """Has the kernel end this process after so much processor time, even in native code.

    Zero lifts the limit. Returns what was left of the limit before.
    """
    if sys.platform == "win32":
        return 0
    return signal.setitimer(signal.ITIMER_PROF, seconds)[0]


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Work that is no request's own doing does not count towards `kill_after`."""
    left = kill_after(0) if _confined else 0
    try:
        yield
    finally:
        if left:
            kill_after(left)


@contextlib.contextmanager
def raising_after(seconds: float, error: Exception) -> Iterator[None]:
    """Raises `error` in the `with` block after so much processor time. For the main thread only."""

    ended = threading.Event()

    def interrupt(_number: int, _frame: object) -> None:
        if not ended.is_set():
            raise error

    if sys.platform == "win32":
        signal.signal(signal.SIGINT, interrupt)
        deadline = time.process_time() + seconds
        threading.Thread(target=_interrupt_after, args=[deadline, ended], daemon=True).start()
    else:
        signal.signal(signal.SIGVTALRM, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        ended.set()
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _interrupt_after(deadline: float, ended: threading.Event) -> None:
    while not ended.wait(_REPEAT_SECONDS):
        if time.process_time() > deadline:
            _thread.interrupt_main()
