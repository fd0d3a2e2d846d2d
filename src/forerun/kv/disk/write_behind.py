"""A thread that writes behind the engine, and takes next to nothing from it."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator

from forerun.system.signals import after_fork

# While the engine works, the writer rests so many times as long as it has worked.
_REST = 150
_POLL_SECONDS = 0.05
# With more jobs waiting it does not rest, or a long batch would end with minutes of writing.
_MOST_WAITING = 16


class Writer:
    """Runs jobs in order. A job is a generator that yields after each file, and raises nothing."""

    def __init__(self, engine_works: Callable[[], bool]) -> None:
        self._engine_works = engine_works
        self._submitted = 0
        self.after_fork()
        _writers.add(self)

    def after_fork(self) -> None:
        """A child has no thread, and leaves the jobs to its parent."""
        self._changed = threading.Condition(threading.RLock())
        self._jobs: deque[Iterator[None]] = deque()
        self._thread: threading.Thread | None = None
        self._done = self._awaited = self._submitted

    def submit(self, job: Iterator[None]) -> int:
        """Returns its number."""
        with self._changed:
            self._jobs.append(job)
            self._submitted += 1
            if not self._thread or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            return self._submitted

    def finish(self, number: int | None = None) -> None:
        """Waits for that job or for all, which meanwhile go at full speed."""
        with self._changed:
            last = self._submitted if number is None else number
            self._awaited = max(self._awaited, last)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._done >= last)

    def _run(self) -> None:
        started = time.thread_time()
        while True:
            for _ in self._jobs[0]:
                self._rest(_REST * (time.thread_time() - started))
                started = time.thread_time()
            with self._changed:
                self._jobs.popleft()
                self._done += 1
                self._changed.notify_all()
                if not self._jobs:
                    self._thread = None
                    return

    def _rest(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        with self._changed:
            while self._awaited <= self._done and self._engine_works():
                if (left := end - time.monotonic()) <= 0 or len(self._jobs) > _MOST_WAITING:
                    return
                self._changed.wait(min(left, _POLL_SECONDS))


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@atexit.register
def finish_writing() -> None:
    """Ctrl-C leaves the rest unwritten."""
    try:
        for writer in list(_writers):
            writer.finish()
    except KeyboardInterrupt:
        _writers.clear()


def _after_fork() -> None:
    for writer in _writers:
        writer.after_fork()


after_fork(_after_fork)
