"""Consoles and pipes on Windows."""

import contextlib
import msvcrt
import sys
from ctypes import byref, c_uint32
from typing import IO, Any

from forerun.system.windows.win32 import function

assert sys.platform == "win32"

_ESCAPE_SEQUENCES = 4


def console_mode(stream: IO[Any]) -> int | None:
    """None for what is no console."""
    with contextlib.suppress(OSError):
        handle, mode = msvcrt.get_osfhandle(stream.fileno()), c_uint32()
        function("kernel32.GetConsoleMode", "npp")(handle, byref(mode))
        return mode.value
    return None


def allow_colours(stream: IO[Any]) -> None:
    if (mode := console_mode(stream)) is not None:
        handle = msvcrt.get_osfhandle(stream.fileno())
        function("kernel32.SetConsoleMode", "npn", None)(handle, mode | _ESCAPE_SEQUENCES)


def would_block(stream: IO[Any]) -> bool:
    """Whether a read would wait."""
    if console_mode(stream) is not None:
        return not msvcrt.kbhit()
    handle, waiting = msvcrt.get_osfhandle(stream.fileno()), c_uint32()
    peek = function("kernel32.PeekNamedPipe", "nppnppp", None)
    # The peek fails for a file, and for a pipe that has ended.
    return bool(peek(handle, None, 0, None, byref(waiting), None)) and not waiting
