"""`forerun generate --explain`: the answer, marked by where each token came from."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import typer

from forerun.cli.terminal import escape_controls, supports_colour
from forerun.engine.results import Chunk
from forerun.speculation.draft import TARGET
from forerun.utils.progress import printable

_COLOURS = ("green", "cyan", "magenta", "yellow", "blue")


class Explanation:
    """Prints tokens by origin: in colour on a terminal, or as [1|accepted] and {-rejected-}."""

    def __init__(self) -> None:
        self._coloured = supports_colour(sys.stdout)
        self._counts: Counter[str] = Counter()
        self._numbers: dict[str, int] = {}
        self._run = ""  # unprinted text, all of one origin
        self._origin = TARGET

    def show(self, chunk: Chunk) -> None:
        self._counts[chunk.origin] += 1
        if chunk.origin != self._origin or chunk.refused:
            self._flush()
        if chunk.refused:
            sys.stdout.write(self._rejected(chunk.refused))
        self._origin = chunk.origin
        self._run += chunk.text
        # A round's draft tokens arrive at once, so holding them for one bracket delays nothing.
        if chunk.origin == TARGET:
            self._flush()

    def finish(self) -> None:
        self._flush()
        print(flush=True)
        legend = [
            f"{self._marked(printable(origin), origin)} {count}"
            for origin, count in self._counts.most_common()
        ]
        typer.echo(f"tokens from: {', '.join(legend)}; {self._rejected('refused')}", err=True)

    def _flush(self) -> None:
        if self._run:
            sys.stdout.write(self._marked(escape_controls(self._run), self._origin))
        sys.stdout.flush()
        self._run = ""

    def _marked(self, text: str, origin: str) -> str:
        if origin == TARGET:
            return text
        number = self._numbers.setdefault(origin, len(self._numbers))
        if self._coloured:
            return typer.style(text, fg=_COLOURS[number % len(_COLOURS)])
        return f"[{number + 1}|{text}]"

    def _rejected(self, text: str) -> str:
        if self._coloured:
            return typer.style(printable(text), fg="red", dim=True, strikethrough=True)
        return f"{{-{printable(text)}-}}"


def as_records(chunks: Sequence[Chunk]) -> list[dict[str, Any]]:
    return [
        {"token_id": c.token_id, "text": c.text, "origin": c.origin, "refused": c.refused}
        for c in chunks
    ]
