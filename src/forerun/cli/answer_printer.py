"""Prints an answer as it arrives."""

import sys

from forerun.cli.terminal import escape_controls, show, supports_colour
from forerun.engine.results import Chunk

_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


class AnswerPrinter:
    """Prints chunks. With `separate_reasoning`, reasoning goes to stderr, under a heading."""

    def __init__(self, separate_reasoning: bool) -> None:
        self._separate_reasoning, self._in_reasoning = separate_reasoning, False
        self._dims = supports_colour(sys.stderr)

    def show(self, chunk: Chunk) -> None:
        if not self._separate_reasoning:
            show(chunk.text)
            return
        if chunk.reasoning:
            self._to_stderr(
                "Thinking:\n" * (not self._in_reasoning) + escape_controls(chunk.reasoning)
            )
            self._in_reasoning = True
        if chunk.content:
            self._end_reasoning()
            show(chunk.content)

    def finish(self) -> None:
        self._end_reasoning()
        show("\n")

    def _end_reasoning(self) -> None:
        if self._in_reasoning:
            self._to_stderr("\n\n")
            self._in_reasoning = False

    def _to_stderr(self, text: str) -> None:
        print(f"{_DIM}{text}{_NORMAL}" if self._dims else text, end="", file=sys.stderr, flush=True)
