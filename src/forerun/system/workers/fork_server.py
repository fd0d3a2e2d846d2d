"""A process that has the objects loaded, and forks workers that each have a copy."""

import os
import signal
import socket
import struct
import sys
from multiprocessing.connection import Connection
from typing import Any

from forerun.system.processes import parent_socket
from forerun.system.workers.worker_program import load_resident, warm_up, work

# Commands: FORK gets a pid and a socket, a pid ends that worker, and minus a pid also gets its
# exit code. A worker is reaped only on command, so its pid cannot pass to another process before.
# WARM_UP has the resident build all that a worker might need.
NUMBER, FORK, WARM_UP = struct.Struct("i"), 0, -1

assert sys.platform != "win32"


def main() -> None:
    commands, resident = parent_socket(), load_resident()
    while data := commands.recv(NUMBER.size, socket.MSG_WAITALL):
        [command] = NUMBER.unpack(data)
        if command == FORK:
            _fork(commands, resident)
            continue
        if command == WARM_UP:
            warm_up(resident.warm_up)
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
        work(Connection(ours.detach()), resident)


if __name__ == "__main__":
    main()
