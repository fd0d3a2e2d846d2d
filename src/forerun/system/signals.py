"""Signals that stop a command, and the hook for a forked child."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator


def on_stop(handle: Callable[[int], None]) -> Callable[[], None]:
    """Calls `handle` with the number of SIGTERM or Ctrl-C, unless that signal is being ignored.

    Returns a function that puts the earlier handlers back.
    """
    earlier = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    for number, handler in earlier.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, lambda number, _frame: handle(number))

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    return restore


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
    os.register_at_fork(after_in_child=hook)
