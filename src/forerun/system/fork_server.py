"""The process behind `Workers`: it loads one object, and forks workers that each have a copy."""

import gc
import importlib
import logging
import logging.handlers
import os
import pickle
import signal
import socket
import struct
import sys
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from forerun.errors import ForerunError
from forerun.system.confinement import confine, kill_after
from forerun.utils.bugs import WorkerBug, describe_bug

# Commands: FORK gets a pid and a socket, a pid ends that worker, and minus a pid also gets its
# exit code. A worker is reaped only on command, so its pid cannot pass to another process before.
NUMBER, FORK = struct.Struct("i"), 0
OUT_OF_MEMORY = 3  # an exit code
_WARM_UP_SECONDS = 30  # of processor time


def main() -> None:
    # A service manager signals every process, and the server still has requests to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    commands = socket.socket(fileno=int(sys.argv[1]))
    resident, modules = pickle.loads(sys.stdin.buffer.read())  # written by our own parent
    for name in modules:
        importlib.import_module(name)
    confine()  # warming up runs the model's chat template
    kill_after(_WARM_UP_SECONDS)
    if resident:
        resident.warm_up()
    kill_after(0)
    gc.collect()
    gc.freeze()  # or a collection would copy every page in every worker
    while data := commands.recv(NUMBER.size, socket.MSG_WAITALL):
        [command] = NUMBER.unpack(data)
        if command == FORK:
            _fork(commands, resident)
            continue
        os.kill(abs(command), signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(abs(command), 0)[1])
        if command < 0:
            commands.sendall(NUMBER.pack(code))
    os.killpg(0, signal.SIGKILL)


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
