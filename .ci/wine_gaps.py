"""Runs at the start of each Python under Wine 8, and steers libraries round what that lacks."""

import _winapi
import socket

from psutil import _psutil_windows


def refuse(_pid: int) -> None:
    raise PermissionError


del _winapi.CopyFile2, socket.TCP_KEEPCNT, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL
# Wine gives the caller's own times for any process. If refused, psutil asks in another way.
_psutil_windows.proc_times = refuse
