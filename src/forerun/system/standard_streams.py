"""Standard input and output, as terminals and pipes."""

import errno
import io
import os
import select
import stat
import sys
import time
from typing import IO, Any

if sys.platform == "win32":
    from forerun.system.windows import console

_POLL_SECONDS = 0.005


def set_up_output() -> None:
    """Lets any text be written. On Windows a pipe gets UTF-8 and plain newlines, as elsewhere."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
            if sys.platform == "win32":
                console.allow_colours(stream)
                if not is_terminal(stream):
                    stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def drop_output_if_unread(error: OSError) -> bool:
    """Whether the reader of the output has left. Windows calls that an invalid argument."""
    is_invalid = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    if has_left := is_invalid and stat.S_ISFIFO(os.fstat(1).st_mode):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the last flush would fail aloud
    return has_left


def is_terminal(stream: IO[Any] | None) -> bool:
    if sys.platform == "win32":  # there `isatty` holds for NUL too
        return bool(stream and console.console_mode(stream) is not None)
    return bool(stream and stream.isatty())


def has_input(stream: IO[Any], seconds: float) -> bool:
    """Waits up to so long for a pipe or a terminal to have something to read, or to end."""
    if sys.platform == "win32":
        deadline = time.perf_counter() + seconds
        while (is_silent := console.would_block(stream)) and time.perf_counter() < deadline:
            time.sleep(_POLL_SECONDS)
        return not is_silent
    return bool(select.select([stream], [], [], seconds)[0])
