"""File operations that differ between operating systems."""

import contextlib
import os
import resource
import select
from pathlib import Path
from typing import IO, Any

import psutil


def open_private(path: Path, flags: int = os.O_RDWR) -> int:
    """Returns a descriptor. A file that does not exist is created for its owner alone."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def is_own(status: os.stat_result) -> bool:
    """Whether a file belongs to this process's user."""
    return status.st_uid == os.geteuid()


def read_at(descriptor: int, into: memoryview, offset: int) -> None:
    """Fills a buffer from a file. Several threads may do so at once."""
    os.preadv(descriptor, [into], offset)


def has_input(stream: IO[Any], seconds: float) -> bool:
    """Waits up to so long for a pipe or a terminal to have something to read, or to end."""
    return bool(select.select([stream], [], [], seconds)[0])


def raise_file_limit(wanted: int) -> int:
    """Raises the limit on open files toward `wanted`, and returns the limit that then holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit, most = (wanted if one == resource.RLIM_INFINITY else one for one in (soft, hard))
    if limit < (raised := min(wanted, most)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            limit = raised
    return limit


def open_file_count() -> int:
    return psutil.Process().num_fds()
