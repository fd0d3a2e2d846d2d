"""`forerun chat`."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from forerun.chat.conversation import Conversation
from forerun.cli.options import ModelOptions, SamplingOptions, with_groups
from forerun.cli.statistics import statistics_line
from forerun.cli.terminal import show
from forerun.engine.blocking_driver import BlockingDriver
from forerun.engine.request import Request
from forerun.errors import GenerationError, InputError
from forerun.runtime.placement import place_target
from forerun.runtime.runtime import Runtime
from forerun.utils.files import read_lines
from forerun.utils.progress import say

_QUOTES = '"""'
_HELP = f"/new starts again, /exit or Ctrl-D leaves, {_QUOTES} encloses several lines"


@with_groups
def chat(
    model: ModelOptions,
    sampling: SamplingOptions,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
) -> None:
    """Hold a conversation in the terminal. Ctrl-C ends an answer."""
    params, config = sampling.params(), model.config()
    target = place_target(config)
    if target.model.encoder.template is None:
        raise InputError(f"{target.name} has no chat template; use forerun generate")
    runtime = Runtime(target, config)
    if _at_terminal():
        say(f"{target.name}, {runtime.target.description}")
    driver = BlockingDriver(runtime.engine())
    conversation = Conversation(runtime.chat, runtime.target.context, params, system)
    for message in _messages():
        if message in ("/exit", "/quit"):
            return
        if message == "/new":
            conversation.clear()
            continue
        try:
            request, dropped = conversation.ask(message)
            if dropped:
                turns = "turn" if dropped == 1 else f"{dropped} turns"
                say(f"the context is full, so the oldest {turns} had to be dropped")
            conversation.note_answer(message, _answer(driver, request))
        except (InputError, GenerationError) as error:
            say(f"error: {error}")


def _answer(driver: BlockingDriver, request: Request) -> str:
    pieces = []
    with _interruptible(), contextlib.closing(driver.run([request])) as chunks:
        for chunk in chunks:
            pieces.append(chunk.text)
            show(chunk.text)
    show("\n")
    print(statistics_line(request.stats), file=sys.stderr)
    return "".join(pieces)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """At a terminal, Ctrl-C ends only the block."""

    class Interrupted(BaseException):
        pass

    def interrupt(_number: int, _frame: object) -> None:
        raise Interrupted

    earlier = signal.getsignal(signal.SIGINT)
    if _at_terminal():
        signal.signal(signal.SIGINT, interrupt)
    try:
        with contextlib.suppress(Interrupted):
            yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def _at_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _messages() -> Iterator[str]:
    lines = _typed_lines() if _at_terminal() else _piped_lines()
    for line in lines:
        if line.lstrip().startswith(_QUOTES):
            line = line.lstrip().removeprefix(_QUOTES)
            while not line.rstrip().endswith(_QUOTES):
                line += "\n" + next(lines, _QUOTES)
            line = line.rstrip().removesuffix(_QUOTES)
        if line.strip():
            yield line.strip()


def _piped_lines() -> Iterator[str]:
    return read_lines(sys.stdin.buffer, "standard input") if sys.stdin else iter(())


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    say(_HELP)
    while True:
        try:
            yield input("\n> ")
        except EOFError:
            print()
            return
        except UnicodeDecodeError:
            say("error: that line is not UTF-8 text; check the terminal's encoding")
