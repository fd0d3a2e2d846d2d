"""Starts Python processes of our own, each joined to this one by a socket."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil


def start_module(
    module: str, environment: Mapping[str, str], pausable: bool = False, **streams: Any
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Runs a module, which must call `parent_socket`. `streams` are `Popen`'s stdin and so on."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            # Ctrl-C is not meant for it. A paused one stays in our session, since the system then
            # wakes it if this process is killed.
            start_new_session=not pausable,
            process_group=0 if pausable else None,
            **streams,
        )
    return process, ours


def parent_socket() -> socket.socket:
    """The child's end. From now on only the parent ends this process, by closing its own end."""
    # A service manager signals every process, and the parent still has requests to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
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
    os.nice(19)
    os.umask(0o077)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
