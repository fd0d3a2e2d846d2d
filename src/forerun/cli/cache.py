"""`forerun cache`."""

import time
from typing import Annotated

import typer

from forerun.cli.measuring import print_table
from forerun.errors import InputError
from forerun.utils.machine import format_size
from forerun.utils.progress import printable
from forerun.weights.packed_cache import cache_folder
from forerun.weights.packed_models import packed_models

cache = typer.Typer(help="List and remove packed models. Each is packed again when it is needed.")


@cache.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@cache.command("list")
def show() -> None:
    """List the packed models."""
    models = packed_models()
    rows = [
        [
            m.name,
            m.id,
            m.precision,
            format_size(m.size),
            time.strftime("%F", time.localtime(m.time)),
        ]
        for m in models
    ]
    if rows:
        print_table(["Model", "Id", "Precision", "Size", "Packed"], rows)
    total = format_size(sum(model.size for model in models)) if models else "Nothing"
    print(printable(f"{total} in {cache_folder()}"))


@cache.command()
def remove(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL|ID...", help="As they are listed.")
    ] = None,
    precision: Annotated[str | None, typer.Option(metavar="P", help="Only at this one.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every model.")] = False,
) -> None:
    """Remove packed models. Downloads and trained drafters stay."""
    if bool(names) == everything:
        raise InputError("name the models to remove, as forerun cache lists them, or give --all")
    models = [model for model in packed_models() if precision in (None, model.precision)]
    for name in names or ():
        if not any(model.goes_by(name) for model in models):
            raise InputError(f"no such packed model as {name!r}; forerun cache lists them")
    for model in models:
        if everything or any(map(model.goes_by, names or ())):
            model.remove()
            print(
                printable(f"Removed {model.name} at {model.precision}: {format_size(model.size)}")
            )
