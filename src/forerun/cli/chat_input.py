"""The messages that a user types or pipes to `forerun chat`."""

import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from forerun.system.file_access import open_private
from forerun.system.standard_streams import has_input, is_terminal
from forerun.utils.checks import replace_lone_surrogates
from forerun.utils.files import read_lines
from forerun.utils.progress import say

if TYPE_CHECKING:  # prompt_toolkit is slow to import, and only a terminal needs it
    from prompt_toolkit.history import History
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

QUOTES = '"""'
_NO_HISTORY_NOTICE = "messages are not kept for later chats: {}"


def at_terminal() -> bool:
    return is_terminal(sys.stdin)


def messages(keeps_history: bool) -> Iterator[str]:
    """Yields a message for each line, or for each run of lines in triple quotes."""
    lines = _typed(keeps_history) if at_terminal() else _piped()
    for line in lines:
        # A pasted text that opens with a docstring is whole already.
        if line.lstrip().startswith(QUOTES) and "\n" not in line.strip():
            line = line.lstrip().removeprefix(QUOTES)
            while not line.rstrip().endswith(QUOTES):
                line += "\n" + next(lines, QUOTES)
            line = line.rstrip().removesuffix(QUOTES)
        if line.strip():
            yield line.strip()


def history_file() -> Path:
    return platformdirs.user_state_path("forerun", appauthor=False) / "chat-history-1"


def _piped() -> Iterator[str]:
    return read_lines(sys.stdin.buffer, "standard input") if sys.stdin else iter(())


def _typed(keeps_history: bool) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    # Do not ask for the cursor's position: a terminal that never replies would cause a wait.
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
    session = PromptSession[str](
        "> ",
        history=_history() if keeps_history else None,
        key_bindings=_keys(),
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            print(file=sys.stderr)
            yield replace_lone_surrogates(session.prompt())
        except EOFError:
            return


def _history() -> "History | None":
    from prompt_toolkit.application import run_in_terminal
    from prompt_toolkit.history import FileHistory

    class ForgivingHistory(FileHistory):
        has_failed = False

        def store_string(self, string: str) -> None:
            try:
                if not self.has_failed:
                    super().store_string(string)
            except OSError as error:
                self.has_failed = True
                run_in_terminal(partial(say, _NO_HISTORY_NOTICE.format(error)))

    path = history_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(open_private(path))
    except OSError as error:
        say(_NO_HISTORY_NOTICE.format(error))
        return None
    return ForgivingHistory(path)


def _keys() -> "KeyBindings":
    from prompt_toolkit.filters import is_searching
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    @keys.add("c-j", filter=~is_searching)
    def send(event: "KeyPressEvent") -> None:
        # Not every terminal marks a paste, but nobody types as fast as one arrives.
        if event.key_processor.input_queue or has_input(sys.stdin, 0.01):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: "KeyPressEvent") -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching)
    def discard(event: "KeyPressEvent") -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return keys
