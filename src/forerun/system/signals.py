"""Signals that stop a command, and the hook for a forked child."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

if sys.platform == "win32":
    TERMINATE = signal.SIGBREAK  # Ctrl-Break: nothing sends SIGTERM there
else:
    TERMINATE = signal.SIGTERM
# On Windows a signal interrupts no wait for a lock, and is handled only between waits.
_WAIT_SECONDS = 0.2 if sys.platform == "win32" else None


def on_stop(handle: Callable[[int], None]) -> Callable[[], None]:
    """Calls `handle` with the number of TERMINATE or Ctrl-C, unless that signal is being ignored.

    Returns a function that puts the earlier handlers back.
    """
    earlier = {number: signal.getsignal(number) for number in (TERMINATE, signal.SIGINT)}
    for number, handler in earlier.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, lambda number, _frame: handle(number))

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    return restore


def wait_interruptibly(wait: Callable[[float | None], object]) -> None:
    """Calls `wait` with a timeout, until it returns something true."""
    while not wait(_WAIT_SECONDS):
        pass


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C ends only the `with` block."""

    class Interrupted(BaseException):
        pass

    def interrupt(_number: int, _frame: object) -> None:
        raise Interrupted

    earlier = signal.signal(signal.SIGINT, interrupt)
    try:
        with contextlib.suppress(Interrupted):
            yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def after_fork(hook: Callable[[], None]) -> None:
    """Has every forked child call `hook` first."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=hook)
