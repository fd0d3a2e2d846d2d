"""The commands, and the one place where an error becomes a line and an exit status."""

import logging
import os
import warnings
from typing import Annotated

import typer

from forerun.cli.bench import bench
from forerun.cli.cache import cache
from forerun.cli.chat import chat
from forerun.cli.check import check
from forerun.cli.generate import generate
from forerun.cli.help_pages import GroupedHelp
from forerun.cli.pull import pull
from forerun.cli.serve import serve
from forerun.cli.store import list_models, rm
from forerun.cli.train import train
from forerun.errors import ForerunError, InputError
from forerun.kv.disk.write_behind import finish_writing
from forerun.system.standard_streams import drop_output_if_unread, set_up_output
from forerun.utils.progress import NoticeHandler, say

app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for command in (generate, chat, serve, pull, list_models, rm, check, bench, train):
    settings = {"auto_envvar_prefix": "FORERUN"} if command is serve else {}
    name = "list" if command is list_models else None
    app.command(name, cls=GroupedHelp, context_settings=settings)(command)
app.add_typer(cache, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"forerun {version('forerun')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Run a language model with exact speculative decoding."""


def run(arguments: list[str]) -> int:
    # The hub's client would log each retry before our own one-line error.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logger = logging.getLogger("forerun")
    logger.handlers = [NoticeHandler()]
    logger.setLevel(logging.INFO)
    set_up_output()
    group = typer.main.get_command(app)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(str(message))
            return int(group.main(arguments or ["--help"], "forerun", standalone_mode=False) or 0)
    except typer.TyperException as error:
        say(f"error: {error.format_message()} (see --help)")
        return error.exit_code
    except ForerunError as error:
        say(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        say("error: out of memory; free some, or try --precision q4 or a shorter --context")
    except OSError as error:
        if not drop_output_if_unread(error):
            say(f"error: {error}")
    finally:
        finish_writing()
    return 1
