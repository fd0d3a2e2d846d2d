"""Writing a model's text to the user."""

import os
import re
import sys
from typing import TextIO

from forerun.utils.progress import printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Spells out the control characters, other than tab and newline, in a model's text."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def supports_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(text: str) -> None:
    """Writes to stdout. Control characters are escaped on a terminal, and left alone in a pipe."""
    sys.stdout.write(escape_controls(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()
