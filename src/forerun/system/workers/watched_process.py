"""A spawned worker's process. Its limits are watched from here, as not every system has any."""

import contextlib
import math
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import psutil

from forerun.system.confinement import MEMORY_BYTES
from forerun.system.workers import worker_program
from forerun.system.workers.base import WARM_UP_SECONDS, Cause, cause_of, start_program

_TICK_SECONDS = 0.02
_UNWANTED_TICKS = 10  # that a call may go on after its caller has left: ending it costs a restart
_LOADING_BYTES = 3 * MEMORY_BYTES
_BLOATED_BYTES = 128 << 20
_EXIT_SECONDS = 10


class Ended(Exception):
    """A process has ended, or must be ended."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class WatchedProcess:
    """Answers one call at a time. After `Ended`, or the OSError of a failed start, stop it."""

    def __init__(self) -> None:
        self._process, connection = start_program(worker_program.__name__)
        self._connection = Connection(connection.detach())
        assert self._process.stdin
        self._input, self._loaded = self._process.stdin, 0
        self._usage, self._max_bytes = psutil.Process(self._process.pid), _LOADING_BYTES

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def is_bloated(self) -> bool:
        """Whether earlier calls have left so much memory behind that later ones would lack it."""
        return self._bytes() > self._max_bytes - MEMORY_BYTES + _BLOATED_BYTES

    def load(self, pickled: Sequence[bytes]) -> None:
        for one in pickled[self._loaded :]:
            self._input.write(one)
            self._input.flush()
            self._loaded += 1

    def ask(self, call: bytes, seconds: float, is_wanted: Callable[[], bool]) -> bytes:
        if not self._input.closed:
            self._finish_loading()
        try:
            self._connection.send_bytes(call)
            self._watch(seconds, is_wanted)
            return self._connection.recv_bytes()
        except (EOFError, OSError, psutil.Error):
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise Ended(cause_of(self._process.wait(_EXIT_SECONDS))) from None
            raise Ended(Cause.STOPPED) from None

    def forget(self, caller: int) -> None:
        self.ask(pickle.dumps((caller, None, (), WARM_UP_SECONDS)), WARM_UP_SECONDS, lambda: True)

    def kill(self) -> None:
        """Any thread may call this."""
        self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()
        with contextlib.suppress(OSError):
            self._input.close()

    def _finish_loading(self) -> None:
        try:
            self._input.close()
            self.forget(-1)
            self._max_bytes = self._bytes() + MEMORY_BYTES
        except (Ended, psutil.Error):
            code = self._process.poll()
            reason = "it passed a limit" if code is None else f"it ended with the status {code}"
            raise ChildProcessError(f"{reason} while loading") from None

    def _bytes(self) -> int:
        """On Windows, those that have been paged out count too."""
        memory = self._usage.memory_info()
        return max(memory.rss, memory.vms) if sys.platform == "win32" else memory.rss

    def _watch(self, seconds: float, is_wanted: Callable[[], bool]) -> None:
        """Most calls end within the first tick, so the clock is not read before."""
        deadline, unwanted = math.inf, 0
        while not self._connection.poll(_TICK_SECONDS):
            used = sum(self._usage.cpu_times()[:2])
            deadline = min(deadline, used + seconds)
            unwanted += not is_wanted()
            if self._bytes() > self._max_bytes:
                raise Ended(Cause.MEMORY)
            if used > deadline:
                raise Ended(Cause.TIME)
            if unwanted > _UNWANTED_TICKS:
                raise Ended(Cause.STOPPED)
