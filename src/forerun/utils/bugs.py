"""Reports errors that nobody foresaw."""

import logging
import traceback
from pathlib import Path

_log = logging.getLogger("forerun")


def report_bug(error: Exception) -> str:
    """Logs an unforeseen error without its message, which could quote a prompt."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    reason = f"{type(error).__name__} at {places}, which is a bug in Forerun; report it"
    _log.error("a request failed with %s", reason)
    return reason


def one_line(error: Exception) -> str:
    """Another library's error, short enough for a message of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
