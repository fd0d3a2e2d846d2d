"""Writing a model's text to the user."""

import os
import re
import sys
from typing import TextIO

from forerun.utils.progress import printable

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Spells out the control characters, other than tab and newline, in a model's text."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(text: str) -> None:
    """A pipe gets the text as it is; a terminal gets none that could steer it."""
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()
