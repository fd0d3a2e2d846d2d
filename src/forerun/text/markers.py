"""Finds markers in a text that is still arriving."""

from collections.abc import Sequence


def partial_marker_start(text: str, markers: Sequence[str]) -> int:
    """The start of the longest suffix of `text` that could begin a marker, or else `len(text)`."""
    start = max(len(text) - max(map(len, markers), default=0), 0)
    while start < len(text) and not any(marker.startswith(text[start:]) for marker in markers):
        start += 1
    return start
