"""The process behind `Workers`: it loads one object, and forks workers that each have a copy."""

import contextlib
import gc
import logging
import logging.handlers
import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn, cast

from forerun.errors import ForerunError
from forerun.system.confinement import confine, kill_after
from forerun.system.processes import parent_socket
from forerun.utils.bugs import WorkerBug, describe_bug

# Commands: FORK gets a pid and a socket, a pid ends that worker, and minus a pid also gets its
# exit code. A worker is reaped only on command, so its pid cannot pass to another process before.
# WARM_UP has the resident build all that a worker might need.
NUMBER, FORK, WARM_UP = struct.Struct("i"), 0, -1
OUT_OF_MEMORY = 3  # an exit code
_WARM_UP_SECONDS = 30  # of processor time


def main() -> None:
    commands = parent_socket()
    resident, objects = None, pickle.Unpickler(sys.stdin.buffer)  # written by our own parent
    with contextlib.suppress(EOFError):
        while True:
            _warm_up((resident := objects.load()).preload)
    while data := commands.recv(NUMBER.size, socket.MSG_WAITALL):
        [command] = NUMBER.unpack(data)
        if command == FORK:
            _fork(commands, resident)
            continue
        if command == WARM_UP:
            _warm_up(cast(Any, resident).warm_up)
            continue
        os.kill(abs(command), signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(abs(command), 0)[1])
        if command < 0:
            commands.sendall(NUMBER.pack(code))
    os.killpg(0, signal.SIGKILL)


def _warm_up(build: Callable[[], object]) -> None:
    confine()  # this may run the model's chat template
    kill_after(_WARM_UP_SECONDS)
    build()
    kill_after(0)
    gc.freeze()  # or a collection would copy every page in every worker


def _fork(commands: socket.socket, resident: Any) -> None:
    theirs, ours = socket.socketpair()
    with theirs, ours:
        if pid := os.fork():
            socket.send_fds(commands, [NUMBER.pack(pid)], [theirs.fileno()])
            return
        commands.close()
        theirs.close()
        _work(Connection(ours.detach()), resident)


def _work(connection: Connection, resident: Any) -> NoReturn:
    code = 1
    try:
        confine()
        notices = logging.handlers.BufferingHandler(sys.maxsize)
        logging.getLogger("forerun").addHandler(notices)
        while True:
            function, arguments, seconds = connection.recv()
            kill_after(seconds)
            gc.disable()  # collecting would take ten times as long as the parsing of a nested body
            outcome = _outcome(function, resident, arguments)
            connection.send((outcome, [record.getMessage() for record in notices.buffer]))
            notices.flush()
            gc.enable()
    except MemoryError:
        code = OUT_OF_MEMORY
    finally:
        os._exit(code)


def _outcome(function: Any, resident: Any, arguments: tuple[Any, ...]) -> Any:
    try:
        return function(resident, *arguments)
    except MemoryError:
        raise
    except ForerunError as error:
        return error
    except Exception as error:
        return WorkerBug(describe_bug(error))


if __name__ == "__main__":
    main()
