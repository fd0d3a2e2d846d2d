"""Reports unexpected errors."""

import logging
import traceback
from pathlib import Path

_log = logging.getLogger("forerun")


class WorkerBug(Exception):
    """An unexpected error in a worker process. The message is the result of `describe_bug`."""


def describe_bug(error: Exception) -> str:
    """The error's type and last frames. Its message is left out, as it could quote a prompt."""
    if isinstance(error, WorkerBug):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    locations = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__} at {locations}"


def report_bug(error: Exception) -> str:
    """Logs an unexpected error, and returns the message for the failed request."""
    reason = f"{describe_bug(error)}, which is a bug in Forerun; report it"
    _log.error("a request failed with %s", reason)
    return reason


def one_line(error: Exception) -> str:
    """Shortens another library's error to one line, for use in our own messages."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
