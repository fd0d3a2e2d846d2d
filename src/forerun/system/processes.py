"""Starts Python processes of our own, each joined to this one by a socket."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from forerun.system.signals import TERMINATE

if sys.platform == "win32":
    from forerun.system.windows.scheduling import end_with_this_process


def start_module(
    module: str, environment: Mapping[str, str], pausable: bool = False, quiet: bool = False
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Runs a module, which must call `parent_socket`. Ctrl-C does not reach it.

    Its standard input is a pipe. If it is `quiet`, its output is dropped.
    """
    arguments = ["-P", "-m", module]
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.DEVNULL if quiet else None
    ours, theirs = socket.socketpair()
    with theirs:
        if sys.platform == "win32":
            for end in (ours, theirs):  # there a pair is a TCP connection
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            process = subprocess.Popen(
                # A virtual environment's python.exe would only be the parent of the real one.
                [sys._base_executable, *arguments],  # type: ignore[attr-defined]
                env=variables | {"__PYVENV_LAUNCHER__": sys.executable},
                stdin=subprocess.PIPE,
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
                stdout=output,
                stderr=output,
            )
            end_with_this_process(process.pid)
            assert process.stdin
            process.stdin.write(theirs.share(process.pid).hex().encode() + b"\n")
            process.stdin.flush()
        else:
            process = subprocess.Popen(
                [sys.executable, *arguments, str(theirs.fileno())],
                env=variables,
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                # A paused one stays in our session, since it is then woken if we are killed.
                start_new_session=not pausable,
                process_group=0 if pausable else None,
                stdout=output,
                stderr=output,
            )
    return process, ours


def parent_socket() -> socket.socket:
    """The child's end. From now on only the parent ends this process, by closing its own end."""
    # A service manager signals every process, and the parent still has requests to finish.
    signal.signal(TERMINATE, signal.SIG_IGN)
    if sys.platform == "win32":
        connection = socket.fromshare(bytes.fromhex(sys.stdin.buffer.readline().decode()))
    else:
        connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    return connection


def set_paused(process: "subprocess.Popen[bytes]", paused: bool) -> None:
    """Stops all threads of a `pausable` child at once, or lets them go on."""
    with contextlib.suppress(psutil.Error):
        if process.poll() is None:
            child = psutil.Process(process.pid)
            child.suspend() if paused else child.resume()


def become_background() -> None:
    """Gives this process the last claim on processors and memory, and makes its files private."""
    if sys.platform == "win32":  # there its files inherit their folder's privacy
        psutil.Process().nice(psutil.IDLE_PRIORITY_CLASS)
        return
    os.nice(19)
    os.umask(0o077)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
