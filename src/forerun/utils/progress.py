"""What goes to stderr: notices, and on a terminal a progress bar."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator

_BAR_DELAY_SECONDS = 1  # before a delayed bar appears
_REDRAW_SECONDS = 0.5

# The latest progress bar's completed fraction, which the server's page shows during loading.
latest_fraction = 0.0


def printable(text: str) -> str:
    """Escapes unprintable characters, so the text is one line and cannot control a terminal."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def say(message: str) -> None:
    """Prints a one-line notice to stderr."""
    print(f"forerun: {printable(message)}", file=sys.stderr, flush=True)


class NoticeHandler(logging.Handler):
    """A logging handler that writes each record as one line on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextlib.contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with how much is done."""
    with _drawn_bar(label, total) as draw:

        def show(done: float) -> None:
            _record_progress(done, total)
            draw(done)

        yield show


def _record_progress(done: float, total: float) -> None:
    global latest_fraction
    latest_fraction = done / total if total else 0


@contextlib.contextmanager
def _drawn_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.percentage:3.0f}%"),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,  # a drawing thread would take a core from the work
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)


@contextlib.contextmanager
def delayed_progress_bar(
    label: str, total: float, enabled: bool = True
) -> Iterator[Callable[[float | Callable[[], float]], None]]:
    """A progress bar that appears only if the work is slow.

    Progress may be given as a function, which is called only when the bar is redrawn.
    """
    due = time.monotonic() + _BAR_DELAY_SECONDS
    with contextlib.ExitStack() as stack:
        bar = functools.cache(lambda: stack.enter_context(progress_bar(label, total)))

        def show(done: float | Callable[[], float]) -> None:
            nonlocal due
            if enabled and time.monotonic() >= due:
                due = time.monotonic() + _REDRAW_SECONDS
                bar()(done() if callable(done) else done)

        yield show
