"""Worker processes, so that work which crashes or stalls fails only the request that caused it."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar, cast

from forerun.errors import LimitExceeded, ResourceError, WorkerLost
from forerun.system import fork_server
from forerun.system.confinement import MEMORY_BYTES
from forerun.system.fork_server import FORK, NUMBER, OUT_OF_MEMORY
from forerun.utils.sizes import format_size

_Result = TypeVar("_Result")
# A process that forks must have one thread, and a backtrace takes seconds to print.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",
}

_log = logging.getLogger("forerun")


class Resident(Protocol):
    """The object of which every worker has a copy."""

    def warm_up(self) -> None: ...


class Workers:
    """Makes workers in a few milliseconds each, by forking a process that has `resident` loaded.

    That process starts with `start` or on first use, and again if it has died.
    """

    def __init__(self, resident: Resident | None = None) -> None:
        self._resident = resident
        self.modules: list[str] = []  # to import before forking, rather than in each worker
        self._server: _ForkServer | None = None
        self._lock = threading.Lock()

    def start(self) -> "_ForkServer":
        """Starts the fork server if it is not running, without waiting for it to load."""
        with self._lock:
            if self._server is None or not self._server.usable:
                self._server = _ForkServer(pickle.dumps((self._resident, self.modules)))
            return self._server

    def stop(self) -> None:
        """Lets the fork server end, as soon as all its workers have been dropped."""
        self._server = None

    def fork(self, task: str) -> "Worker":
        """Makes a worker. `task` names its work in errors, such as "the grammar"."""
        try:
            server = self.start()
            return Worker(server, *server.fork(), task)
        except OSError as error:
            raise ResourceError(
                f"no process could be started for {task} ({error}); try again, or free some memory"
            ) from None


class _ForkServer:
    """Our end of `forerun.system.fork_server`."""

    def __init__(self, resident: bytes) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", fork_server.__name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is not meant for it
            )
        self._owner = os.getpid()  # a child that the user forks must leave it alone
        weakref.finalize(self, _stop, self._socket, self.process, self._owner).atexit = False
        self._asking = threading.Lock()
        assert self.process.stdin
        with self.process.stdin as stream:
            stream.write(resident)

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid() and self.process.poll() is None

    def fork(self) -> tuple[int, Connection]:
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
