"""Reports errors that nobody foresaw."""

import logging
import traceback
from pathlib import Path

_log = logging.getLogger("forerun")


class WorkerBug(Exception):
    """An unforeseen error in another process. The message is its description."""


def describe_bug(error: Exception) -> str:
    """Without the error's message, which could quote a prompt."""
    if isinstance(error, WorkerBug):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return f"{type(error).__name__} at {places}"


def report_bug(error: Exception) -> str:
    """Logs an unforeseen error, and returns what its request is told."""
    reason = f"{describe_bug(error)}, which is a bug in Forerun; report it"
    _log.error("a request failed with %s", reason)
    return reason


def one_line(error: Exception) -> str:
    """Another library's error, short enough for a message of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
