"""File operations that differ between operating systems."""

import contextlib
import os
import sys
from pathlib import Path

import psutil

if sys.platform == "win32":
    from forerun.system.windows import ownership
else:
    import resource

# Windows neither replaces nor deletes a file that is open or mapped.
OPEN_FILES_ARE_FIXED = sys.platform == "win32"
_MAX_SELECTED = 512  # sockets in one `select` on Windows
_MAX_ON_MACOS = 10_240  # it may refuse more files, whatever its hard limit says


def open_private(path: Path) -> int:
    """Returns a descriptor. A file that does not exist is created for its owner alone."""
    if sys.platform == "win32":
        return ownership.open_private(path)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def restrict(folder: Path) -> None:
    """Closes a folder to other users."""
    if sys.platform == "win32":
        ownership.restrict(folder)
    else:
        folder.chmod(0o700)


def is_own(descriptor: int) -> bool:
    """Whether an open file belongs to this process's user."""
    if sys.platform == "win32":
        return ownership.is_own(descriptor)
    return os.fstat(descriptor).st_uid == os.geteuid()


def try_to_lock(descriptor: int) -> bool:
    """Locks an open file until it is closed, unless another has. Anyone may still read it."""
    if sys.platform == "win32":
        return ownership.try_to_lock(descriptor)
    from filelock import lock_descriptor  # slow to import

    return lock_descriptor(descriptor, blocking=False)


def raise_file_limit(wanted: int) -> int:
    """Raises the limit on open files toward `wanted`, and returns the limit that then holds."""
    if sys.platform == "win32":
        limit = _MAX_SELECTED
    else:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit, most = (wanted if one == resource.RLIM_INFINITY else one for one in (soft, hard))
        for raised in (min(wanted, most), min(wanted, most, _MAX_ON_MACOS)):
            with contextlib.suppress(ValueError, OSError):
                if limit < raised:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
                    limit = raised
    return limit


def open_file_count() -> int:
    """The files that count towards that limit."""
    if sys.platform == "win32":
        return 0
    return psutil.Process().num_fds()
