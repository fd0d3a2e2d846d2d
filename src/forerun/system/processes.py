"""Starts Python processes of our own, each joined to this one by a socket."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


def start_module(
    module: str, environment: Mapping[str, str], **streams: Any
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Runs a module, which must call `parent_socket`. `streams` are `Popen`'s stdin and so on."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is not meant for it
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
