"""Workers without fork. A process takes seconds to start, so it serves one worker after another.

Lasting workers share a few processes. When one of them ends its process, the calls of the others
are repeated in the next, so they lose nothing.
"""

import contextlib
import io
import os
import pickle
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from forerun.system.workers.base import Cause, Link, Preloaded, Reply
from forerun.system.workers.watched_process import Ended, WatchedProcess

MAX_SHARED = 4  # processes for lasting workers
_KEPT = 2  # processes that stay however long they idle
_IDLE_SECONDS = 60  # after which any other ends
_END_SECONDS = 2  # that a finalizer waits for a thread
_MAX_HISTORY = 100_000  # calls


@dataclass(eq=False)
class _Caller:
    """What a process's thread knows of one worker."""

    number: int
    lasting: bool
    is_open: bool = True
    failure: Cause | OSError | None = None
    history: list[tuple[bytes, float]] = field(default_factory=list)
    replies: queue.SimpleQueue[Reply] = field(default_factory=queue.SimpleQueue)


class _Runner:
    """A thread that does jobs in order, with a process that it replaces when that has ended."""

    def __init__(self, pickled: Sequence[bytes], is_kept: bool) -> None:
        self.callers: list[_Caller] = []
        self.jobs = queue.SimpleQueue[Callable[[], object] | None]()
        self._pickled, self._is_kept = pickled, is_kept
        self._process: WatchedProcess | None = None
        self._known = set[int]()  # the callers whose state the process has
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def start(self) -> WatchedProcess:
        if not (self._process and self._process.is_alive):
            self._stop()
            self._process = WatchedProcess()
        self._process.load(self._pickled)
        return self._process

    def answer(self, caller: _Caller, call: bytes, seconds: float) -> None:
        reply: Reply = caller.failure or Cause.STOPPED
        try:
            if caller.is_open and not caller.failure:
                reply = self._ask(caller, call, seconds)
        except (Ended, OSError) as error:
            reply = caller.failure = error.cause if isinstance(error, Ended) else error
            self._stop()
        finally:
            caller.replies.put(reply)

    def forget(self, caller: _Caller) -> None:
        caller.history.clear()
        if self._process and caller.number in self._known:
            self._known.remove(caller.number)
            self._process.forget(caller.number)
            if not self._known and self._process.is_bloated:
                self._stop()
                self.start()

    def end(self) -> None:
        """Any thread may call this."""
        self.jobs.put(None)
        if process := self._process:
            process.kill()

    def _ask(self, caller: _Caller, call: bytes, seconds: float) -> Reply:
        ask = partial(self.start().ask, is_wanted=lambda: caller.is_open)
        has_whole_history = len(caller.history) < _MAX_HISTORY
        if caller.number not in self._known:
            if not has_whole_history:
                return Cause.STOPPED
            self._known.add(caller.number)
            for earlier in caller.history:
                ask(*earlier)
        if caller.lasting and has_whole_history:
            caller.history.append((call, seconds))
        return ask(call, seconds)

    def _run(self) -> None:
        while True:
            try:
                if (job := self.jobs.get(timeout=_IDLE_SECONDS)) is None:
                    return self._stop()
                job()
            except queue.Empty:
                if not self._is_kept and not any(caller.history for caller in self.callers):
                    self._stop()
            except Exception:  # the next call starts another, and reports its own failure
                self._stop()

    def _stop(self) -> None:
        if self._process:
            self._process.stop()
        self._process = None
        self._known.clear()


class Spawner:
    """A `Source`."""

    def __init__(self) -> None:
        self._owner, self._lock = os.getpid(), threading.Lock()
        self._stream = io.BytesIO()
        self._pickler, self._pickled = pickle.Pickler(self._stream), list[bytes]()
        self._runners = [_Runner(self._pickled, is_kept=True)]
        weakref.finalize(self, _stop, self._runners).atexit = False

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid()  # a child that the user forks has none of the threads

    def load(self, objects: Sequence[Preloaded]) -> None:
        for one in objects[len(self._pickled) :]:
            self._pickler.dump(one)
            self._pickled.append(self._stream.getvalue())
            self._stream.seek(0)
            self._stream.truncate()
            self._runners[0].jobs.put(self._runners[0].start)

    def link(self, number: int, warm: bool, lasting: bool) -> Link:
        with self._lock:
            self._pickler.clear_memo()
            runner = self._runner_for(lasting)
            runner.callers.append(caller := _Caller(number, lasting))
        return _SpawnedLink(self, runner, caller)

    def _runner_for(self, lasting: bool) -> _Runner:
        for runner in self._runners:
            runner.callers = [caller for caller in runner.callers if caller.is_open]
            if not runner.callers:
                return runner
        shared = [runner for runner in self._runners if runner.callers[0].lasting]
        if lasting and len(shared) >= MAX_SHARED:
            return min(shared, key=lambda runner: len(runner.callers))
        self._runners.append(_Runner(self._pickled, is_kept=len(self._runners) < _KEPT))
        return self._runners[-1]


def _stop(runners: Sequence[_Runner]) -> None:
    for runner in runners:
        runner.end()
    for runner in runners:
        if runner.thread is not threading.current_thread():
            runner.thread.join(_END_SECONDS)


def _close(runner: _Runner, caller: _Caller) -> None:
    """This takes no lock, since the garbage collector may call it."""
    caller.is_open = False
    runner.jobs.put(partial(runner.forget, caller))


class _SpawnedLink:
    """A `Link`."""

    def __init__(self, source: Spawner, runner: _Runner, caller: _Caller) -> None:
        self._source, self._runner, self._caller = source, runner, caller
        self._reply: Reply | None = None  # one that `poll` has taken
        self._end = weakref.finalize(self, _close, runner, caller)
        self._end.atexit = False

    @property
    def is_open(self) -> bool:
        return self._caller.is_open and not self._caller.failure

    def send(self, call: bytes, seconds: float) -> None:
        self._runner.jobs.put(partial(self._runner.answer, self._caller, call, seconds))

    def poll(self, seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            self._reply = self._reply or self._caller.replies.get(timeout=seconds)
        return self._reply is not None

    def receive(self) -> Reply:
        reply, self._reply = self._reply or self._caller.replies.get(), None
        return reply

    def close(self) -> None:
        self._end()
