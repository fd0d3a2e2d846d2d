"""Worker processes, so that work which crashes or stalls fails only the request that caused it."""

import contextlib
import importlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple, Protocol, TypeVar, cast

from forerun.errors import LimitExceeded, ResourceError, WorkerLost
from forerun.system import fork_server
from forerun.system.confinement import MEMORY_BYTES
from forerun.system.fork_server import FORK, NUMBER, OUT_OF_MEMORY, WARM_UP
from forerun.system.processes import start_module
from forerun.utils.sizes import format_size

_Result = TypeVar("_Result")
# A process that forks must have one thread, and a backtrace takes seconds to print.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",
}

_log = logging.getLogger("forerun")


class Preloaded(Protocol):
    """An object that is sent to the fork server, so that every worker has a copy."""

    def preload(self) -> None:
        """Builds, in the fork server, what nearly every worker needs."""


class Imports(NamedTuple):
    """Modules to import before forking, rather than in each worker."""

    names: Collection[str]

    def preload(self) -> None:
        for name in self.names:
            importlib.import_module(name)


class Workers:
    """Makes workers in a few milliseconds each, by forking a process that has objects loaded.

    The last of those is the resident, which every call gets. The process starts with `start` or on
    first use, and again if it has died.
    """

    def __init__(self, *objects: Preloaded) -> None:
        self._objects = list(objects)
        self._server: _ForkServer | None = None
        self._lock = threading.Lock()

    def preload(self, one: Preloaded) -> None:
        """Adds an object, before any fork. A later one that refers to it gets the same copy."""
        self._objects.append(one)
        with contextlib.suppress(OSError):  # a fork reports it
            self.start()

    def start(self) -> "_ForkServer":
        """Starts the fork server if it is not running, without waiting for it to load."""
        with self._lock:
            if self._server is None or not self._server.usable:
                self._server = _ForkServer()
            self._server.send(self._objects)
            return self._server

    def stop(self) -> None:
        """Lets the fork server end, as soon as all its workers have been dropped."""
        self._server = None

    def fork(self, task: str, warm: bool = False) -> "Worker":
        """Makes a worker. `task` names its work in errors, such as "the grammar".

        With `warm`, the fork server first calls the resident's `warm_up`, if it has not yet.
        """
        try:
            server = self.start()
            return Worker(server, *server.fork(warm), task)
        except OSError as error:
            raise ResourceError(
                f"no process could be started for {task} ({error}); try again, or free some memory"
            ) from None


class _ForkServer:
    """Our end of `forerun.system.fork_server`."""

    def __init__(self) -> None:
        quiet = subprocess.DEVNULL
        self.process, self._socket = start_module(
            fork_server.__name__, _ENVIRONMENT, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
        )
        self._owner = os.getpid()  # a child that the user forks must leave it alone
        weakref.finalize(self, _stop, self._socket, self.process, self._owner).atexit = False
        self._asking = threading.Lock()
        assert self.process.stdin
        self._input, self._sent, self._is_warm = self.process.stdin, 0, False
        self._pickler = pickle.Pickler(self._input)

    def send(self, objects: Sequence[Preloaded]) -> None:
        """Sends those that it does not have yet."""
        for one in objects[self._sent :]:
            self._pickler.dump(one)
            self._input.flush()
            self._sent += 1

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid() and self.process.poll() is None

    def fork(self, warm: bool) -> tuple[int, Connection]:
        with self._asking:
            self._input.close()
            self._pickler.clear_memo()
            if warm and not self._is_warm:
                self._socket.sendall(NUMBER.pack(WARM_UP))
                self._is_warm = True
        pid, [descriptor] = self._ask(FORK, descriptors=1)
        return pid, Connection(descriptor)

    def end(self, pid: int) -> None:
        """Kills a worker. This takes no lock, since the garbage collector may call it."""
        if self._owner == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.sendall(NUMBER.pack(pid))

    def exit_code(self, pid: int) -> int | None:
        with contextlib.suppress(OSError):
            return self._ask(-pid, descriptors=0)[0]
        return None

    def _ask(self, command: int, descriptors: int) -> tuple[int, list[int]]:
        with self._asking:
            self._socket.sendall(NUMBER.pack(command))
            data, received, _, _ = socket.recv_fds(self._socket, NUMBER.size, descriptors)
        if not data or len(received) < descriptors:
            raise ConnectionError("the fork server gave none")
        return NUMBER.unpack(data)[0], received


def _stop(commands: socket.socket, process: "subprocess.Popen[bytes]", owner: int) -> None:
    with commands:
        if owner == os.getpid():
            with contextlib.suppress(OSError):
                cast(IO[bytes], process.stdin).close()
            with contextlib.suppress(OSError):
                commands.shutdown(socket.SHUT_RDWR)  # a forked child may hold it open
            process.wait()


class Worker:
    """A worker process, which runs calls in order and passes each the resident object first.

    One thread at a time may use it, but any may `close` it. Dropping it closes it too.
    """

    def __init__(self, server: _ForkServer, pid: int, connection: Connection, task: str) -> None:
        self._server, self._pid, self._connection, self._task = server, pid, connection, task
        self._limits: deque[float] = deque()  # of the calls that have not been answered
        self._end = weakref.finalize(self, server.end, pid)
        self._end.atexit = False

    @property
    def usable(self) -> bool:
        """Whether an idle worker is still alive: it has something to read only if it has died."""
        return self._end.alive and not self._connection.poll()

    def call(self, function: Callable[..., _Result], *arguments: Any, seconds: float) -> _Result:
        self.send(function, *arguments, seconds=seconds)
        return cast(_Result, self.receive())

    def send(self, function: Callable[..., Any], *arguments: Any, seconds: float) -> None:
        """Starts a call. `seconds` is processor time, so a busy machine does not use it up."""
        self._limits.append(seconds)
        with contextlib.suppress(OSError):  # `receive` says why
            self._connection.send((function, arguments, seconds))

    def answers_within(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def receive(self) -> Any:
        """Returns or raises what the oldest call did, or says why the process has ended."""
        seconds = self._limits.popleft()
        try:
            outcome, notices = self._connection.recv()
        except (EOFError, OSError):
            outcome, notices = self._cause_of_death(seconds), []
        for notice in notices:
            _log.warning("%s", notice)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Ends the process at once, whatever it is doing."""
        self._end()

    def _cause_of_death(self, seconds: float) -> LimitExceeded | WorkerLost:
        code = self._server.exit_code(self._pid) if self._end.detach() else None
        if code == -signal.SIGPROF:
            cause = f"passed its limit of {seconds:.1f} s of processor time"
        elif code in (OUT_OF_MEMORY, -signal.SIGABRT):
            cause = f"ran out of memory, of which its limit is {format_size(MEMORY_BYTES)}"
        elif code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL):
            cause = "crashed, as it does when nesting passes the limit of the stack"
        else:
            return WorkerLost(f"the process that worked on {self._task} was stopped; try again")
        return LimitExceeded(f"the work on {self._task} {cause}; simplify it")
