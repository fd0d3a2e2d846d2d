"""Workers from a fork server: each takes a few milliseconds, and shares most of its memory."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, cast

from forerun.system.workers import fork_server
from forerun.system.workers.base import Cause, Link, Preloaded, cause_of, start_program
from forerun.system.workers.fork_server import FORK, NUMBER, WARM_UP

assert sys.platform != "win32"


class ForkServer:
    """A `Source`: our end of `fork_server`."""

    def __init__(self) -> None:
        self.process, self._socket = start_program(fork_server.__name__)
        self._owner = os.getpid()  # a child that the user forks must leave it alone
        weakref.finalize(self, _stop, self._socket, self.process, self._owner).atexit = False
        self._asking = threading.Lock()
        assert self.process.stdin
        self._input, self._sent, self._is_warm = self.process.stdin, 0, False
        self._pickler = pickle.Pickler(self._input)

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid() and self.process.poll() is None

    def load(self, objects: Sequence[Preloaded]) -> None:
        for one in objects[self._sent :]:
            self._pickler.dump(one)
            self._input.flush()
            self._sent += 1

    def link(self, number: int, warm: bool, lasting: bool) -> Link:
        with self._asking:
            self._input.close()
            self._pickler.clear_memo()
            if warm and not self._is_warm:
                self._socket.sendall(NUMBER.pack(WARM_UP))
                self._is_warm = True
        pid, [descriptor] = self._ask(FORK, descriptors=1)
        return _ForkedLink(self, pid, Connection(descriptor))

    def end(self, pid: int) -> None:
        """Kills a worker. This takes no lock, since the garbage collector may call it."""
        if self._owner == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.sendall(NUMBER.pack(pid))

    def cause_of_death(self, pid: int) -> Cause:
        with contextlib.suppress(OSError):
            return cause_of(self._ask(-pid, descriptors=0)[0])
        return Cause.STOPPED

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


class _ForkedLink:
    """A `Link` to a process of the worker's own, whose limits the kernel enforces."""

    def __init__(self, server: ForkServer, pid: int, connection: Connection) -> None:
        self._server, self._pid, self._connection = server, pid, connection
        self._end = weakref.finalize(self, server.end, pid)
        self._end.atexit = False

    @property
    def is_open(self) -> bool:
        return self._end.alive

    def send(self, call: bytes, seconds: float) -> None:
        with contextlib.suppress(OSError):  # `receive` says why
            self._connection.send_bytes(call)

    def poll(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def receive(self) -> bytes | Cause:
        try:
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            return self._server.cause_of_death(self._pid) if self._end.detach() else Cause.STOPPED

    def close(self) -> None:
        self._end()
