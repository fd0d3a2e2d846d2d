"""The disk cache's background writer, throttled so that it barely slows the engine."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from forerun.system.signals import after_fork, wait_interruptibly

# While the engine is busy, the writer sleeps this many times as long as it has worked.
_REST_RATIO = 150
_POLL_SECONDS = 0.05
# Beyond this the writer stops sleeping, or a long batch would end with minutes of writing.
_MAX_WAITING_JOBS = 16


class Writer:
    """Runs jobs in order. A job is a generator that yields after each file, and raises nothing."""

    def __init__(self, engine_is_busy: Callable[[], bool]) -> None:
        self._engine_is_busy = engine_is_busy
        self._submitted = 0
        self.after_fork()
        _writers.add(self)

    def after_fork(self) -> None:
        """Resets the writer. A forked child has no thread, and leaves the jobs to its parent."""
        self._changed = threading.Condition(threading.RLock())
        self._jobs: deque[Iterator[None]] = deque()
        self._thread: threading.Thread | None = None
        self._done = self._awaited = self._submitted

    def submit(self, job: Iterator[None]) -> int:
        """Queues a job, and returns its number."""
        with self._changed:
            self._jobs.append(job)
            self._submitted += 1
            if not self._thread or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            return self._submitted

    def finish(self, number: int | None = None) -> None:
        """Waits for job `number`, or for all jobs. The writer runs unthrottled meanwhile."""
        with self._changed:
            last = self._submitted if number is None else number
            self._awaited = max(self._awaited, last)
            self._changed.notify_all()
            wait_interruptibly(partial(self._changed.wait_for, lambda: self._done >= last))

    def _run(self) -> None:
        started = time.thread_time()
        while True:
            for _ in self._jobs[0]:
                self._rest(_REST_RATIO * (time.thread_time() - started))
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
            while self._awaited <= self._done and self._engine_is_busy():
                if (left := end - time.monotonic()) <= 0 or len(self._jobs) > _MAX_WAITING_JOBS:
                    return
                self._changed.wait(min(left, _POLL_SECONDS))


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@atexit.register
def finish_writing() -> None:
    """Waits for all writers, as at exit. Ctrl-C leaves the rest unwritten."""
    try:
        for writer in list(_writers):
            writer.finish()
    except KeyboardInterrupt:
        _writers.clear()


def _after_fork() -> None:
    for writer in _writers:
        writer.after_fork()


after_fork(_after_fork)
