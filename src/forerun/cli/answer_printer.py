"""Prints an answer as it arrives."""

import sys

from forerun.cli.terminal import harmless, show, takes_colour
from forerun.engine.results import Chunk

_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


class AnswerPrinter:
    """With `apart`, reasoning goes to stderr, under a heading, and stdout has only the answer."""

    def __init__(self, apart: bool) -> None:
        self._apart, self._thinking = apart, False
        self._dims = takes_colour(sys.stderr)

    def show(self, chunk: Chunk) -> None:
        if not self._apart:
            show(chunk.text)
            return
        if chunk.reasoning:
            self._aside("Thinking:\n" * (not self._thinking) + harmless(chunk.reasoning))
            self._thinking = True
        if chunk.content:
            self._end_thought()
            show(chunk.content)

    def finish(self) -> None:
        self._end_thought()
        show("\n")

    def _end_thought(self) -> None:
        if self._thinking:
            self._aside("\n\n")
            self._thinking = False

    def _aside(self, text: str) -> None:
        print(f"{_DIM}{text}{_NORMAL}" if self._dims else text, end="", file=sys.stderr, flush=True)
