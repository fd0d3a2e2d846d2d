"""`forerun cache`."""

import os
import shutil
import time
from typing import Annotated

import typer

from forerun.cli.help_pages import GroupedHelp
from forerun.cli.measuring import print_table
from forerun.errors import InputError
from forerun.kv.disk.disk_store import prefix_folder
from forerun.kv.disk.file_index import sizes_by_model
from forerun.learning.learnt_folder import learnt_folders
from forerun.utils.files import cache_folder
from forerun.utils.progress import printable
from forerun.utils.sizes import format_size
from forerun.weights.packed.packed_models import packed_models

cache = typer.Typer(help="List and remove packed models, prompts and what was learnt.")


@cache.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        show()


@cache.command("list")
def show() -> None:
    """List the packed models, kept prompts and what was learnt."""
    models, prompts = packed_models(), sizes_by_model(prefix_folder())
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
    if prompts:
        print("\n" * bool(rows), end="")
        sizes = [[model, format_size(size)] for model, size in prompts.items()]
        print_table(["Model", "Kept prompts"], sizes)
    if learnt := {folder.path.name: folder.size() for folder in learnt_folders()}:
        print("\n" * bool(rows or prompts), end="")
        print_table(["Model", "Learnt"], [[name, format_size(n)] for name, n in learnt.items()])
    total = sum(model.size for model in models) + sum(prompts.values()) + sum(learnt.values())
    print(printable(f"{format_size(total) if total else 'Nothing'} in {cache_folder()}"))


@cache.command()
def clear() -> None:
    """Remove the kept prompts, and all that serve --learn has stored. Packed models stay."""
    for learnt in learnt_folders():
        size = learnt.size()
        learnt.remove()
        print(printable(f"Removed what was learnt for {learnt.path.name}: {format_size(size)}"))
    folders = list(cache_folder().glob("prefixes-[0-9]*"))
    size = sum(sizes_by_model(prefix_folder()).values())
    for folder in folders:  # renamed first, so that a running server adds nothing to it
        shutil.rmtree(folder.rename(f"{folder}.{os.getpid()}"))
    print(f"Removed the kept prompts: {format_size(size)}" if folders else "No prompts are kept")


@cache.command(cls=GroupedHelp)
def remove(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL|ID...", help="As they are listed.")
    ] = None,
    precision: Annotated[str | None, typer.Option(metavar="P", help="Only at this one.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Every model, and the prompts.")
    ] = False,
) -> None:
    """Remove packed models. Downloads and trained drafters stay."""
    if bool(names) == everything:
        raise InputError("name the models to remove, as forerun cache lists them, or give --all")
    models = [model for model in packed_models() if precision in (None, model.precision)]
    for name in names or ():
        if not any(model.matches(name) for model in models):
            raise InputError(f"no such packed model as {name!r}; forerun cache lists them")
    for model in models:
        if everything or any(map(model.matches, names or ())):
            model.remove()
            print(
                printable(f"Removed {model.name} at {model.precision}: {format_size(model.size)}")
            )
    if everything and not precision and (prefix_folder().exists() or learnt_folders()):
        clear()
