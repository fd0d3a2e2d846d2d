"""Workers as their users see them, however they were started."""

import contextlib
import importlib
import itertools
import logging
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar, cast

from forerun.errors import LimitExceeded, ResourceError, WorkerLost
from forerun.system.confinement import MEMORY_BYTES
from forerun.system.workers.base import Cause, Link, Preloaded, Source
from forerun.utils.sizes import format_size

# Windows has no fork, and macOS's own libraries are not safe in a forked process.
if sys.platform == "linux":
    from forerun.system.workers.forked import ForkServer as DefaultSource
else:
    from forerun.system.workers.spawned import Spawner as DefaultSource

_Result = TypeVar("_Result")

_UNSTARTED = "no process could be started for {} ({}); try again, or free some memory"

_numbers = itertools.count()
_log = logging.getLogger("forerun")


class MemoryExceeded(LimitExceeded):
    """A worker was ended at its limit of memory."""


class Imports(NamedTuple):
    """Modules to import in advance."""

    names: Collection[str]

    def preload(self) -> None:
        for name in self.names:
            importlib.import_module(name)


class Workers:
    """Makes workers that have some objects loaded. The last is the resident, which each call gets.

    Their first process starts with `start` or on first use, and again if it has died.
    """

    def __init__(self, *objects: Preloaded) -> None:
        self._objects = list(objects)
        self._source: Source | None = None
        self._lock = threading.Lock()

    def preload(self, one: Preloaded) -> None:
        """Adds an object, before any worker. A later one that refers to it gets the same copy."""
        self._objects.append(one)
        with contextlib.suppress(OSError):  # `new` reports it
            self.start()

    def start(self) -> Source:
        """Starts the first process if it is not running, without waiting for it to load."""
        with self._lock:
            if self._source is None or not self._source.usable:
                self._source = DefaultSource()
            self._source.load(self._objects)
            return self._source

    def stop(self) -> None:
        """Lets the processes end, as soon as all workers have been dropped."""
        self._source = None

    def new(self, task: str, warm: bool = False, lasting: bool = False) -> "Worker":
        """Makes a worker. `task` names its work in errors, such as "the grammar".

        With `warm`, the resident's `warm_up` has been called. Only a `lasting` worker may keep
        state between calls, in context variables, and its calls must bear repeating.
        """
        try:
            return Worker(number := next(_numbers), self.start().link(number, warm, lasting), task)
        except OSError as error:
            raise ResourceError(_UNSTARTED.format(task, error)) from None


class Worker:
    """Runs calls in order in another process, and passes each the resident object first.

    One thread at a time may use it, but any may `close` it. Dropping it closes it too.
    """

    def __init__(self, number: int, link: Link, task: str) -> None:
        self._number, self._link, self._task = number, link, task
        self._limits: deque[float] = deque()  # of the calls that have not been answered

    @property
    def usable(self) -> bool:
        """Whether an idle worker is still alive: it has something to read only if it has died."""
        return self._link.is_open and not self._link.poll(0)

    def call(self, function: Callable[..., _Result], *arguments: Any, seconds: float) -> _Result:
        self.send(function, *arguments, seconds=seconds)
        return cast(_Result, self.receive())

    def send(self, function: Callable[..., Any], *arguments: Any, seconds: float) -> None:
        """Starts a call. `seconds` is processor time, so a busy machine does not use it up."""
        self._link.send(pickle.dumps((self._number, function, arguments, seconds)), seconds)
        self._limits.append(seconds)

    def answers_within(self, seconds: float) -> bool:
        return self._link.poll(seconds)

    def receive(self) -> Any:
        """Returns or raises what the oldest call did, or says why the process has ended."""
        seconds, reply = self._limits.popleft(), self._link.receive()
        if isinstance(reply, OSError):
            raise WorkerLost(_UNSTARTED.format(self._task, reply))
        if isinstance(reply, Cause):
            raise self._error(reply, seconds)
        outcome, notices = pickle.loads(reply)  # written by our own worker
        for notice in notices:
            _log.warning("%s", notice)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Ends its work, whatever that is doing."""
        self._link.close()

    def _error(self, cause: Cause, seconds: float) -> LimitExceeded | WorkerLost:
        if cause is Cause.STOPPED:
            return WorkerLost(f"the process that worked on {self._task} was stopped; try again")
        what = {
            Cause.TIME: f"passed its limit of {seconds:.1f} s of processor time",
            Cause.MEMORY: f"ran out of memory, of which its limit is {format_size(MEMORY_BYTES)}",
            Cause.CRASH: "crashed, as it does when nesting passes the limit of the stack",
        }
        kind = MemoryExceeded if cause is Cause.MEMORY else LimitExceeded
        return kind(f"the work on {self._task} {what[cause]}; simplify it")
