"""What the two ways to start workers have in common."""

import enum
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from forerun.system.processes import start_module

OUT_OF_MEMORY = 3  # an exit code
WARM_UP_SECONDS = 30  # of processor time

# A process that forks must have one thread, and a backtrace takes seconds to print.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",
}


class Cause(enum.Enum):
    """Why a worker has ended."""

    TIME = enum.auto()
    MEMORY = enum.auto()
    CRASH = enum.auto()
    STOPPED = enum.auto()


# A pickled outcome, or why there is none. An OSError says why no process could be started.
Reply: TypeAlias = bytes | Cause | OSError

# Rust aborts when an allocation fails.
if sys.platform == "win32":
    _ABORT, _ACCESS_VIOLATION, _STACK_OVERFLOW = 0xC0000409, 0xC0000005, 0xC00000FD
    _CAUSES = {_ABORT: Cause.MEMORY, _ACCESS_VIOLATION: Cause.CRASH, _STACK_OVERFLOW: Cause.CRASH}
else:
    _CAUSES = {-signal.SIGPROF: Cause.TIME, -signal.SIGABRT: Cause.MEMORY}
    _CAUSES |= dict.fromkeys([-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL], Cause.CRASH)


def cause_of(exit_code: int) -> Cause:
    return Cause.MEMORY if exit_code == OUT_OF_MEMORY else _CAUSES.get(exit_code, Cause.STOPPED)


class Preloaded(Protocol):
    """An object of which every worker has a copy."""

    def preload(self) -> None:
        """Builds, in that copy, what nearly every call needs."""


class Link(Protocol):
    """The way to one worker, which ends when this is closed or dropped."""

    @property
    def is_open(self) -> bool: ...

    def send(self, call: bytes, seconds: float) -> None: ...

    def poll(self, seconds: float) -> bool:
        """Waits up to so long until `receive` would not."""

    def receive(self) -> Reply: ...

    def close(self) -> None: ...


class Source(Protocol):
    """Where workers come from. It ends when it and all its links have been dropped."""

    @property
    def usable(self) -> bool: ...

    def load(self, objects: Sequence[Preloaded]) -> None:
        """Passes on those that it does not have yet."""

    def link(self, number: int, warm: bool, lasting: bool) -> Link: ...


def start_program(module: str) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Starts a process that reads pickled objects from its standard input."""
    return start_module(module, _ENVIRONMENT, quiet=True)
