"""`forerun pull`."""

from pathlib import Path
from typing import Annotated

import typer

from forerun.config import DEFAULT_MODEL, parse_config
from forerun.errors import InputError
from forerun.runtime.downloading import download_auto_drafter
from forerun.runtime.model import Model, drafter_kind, open_checkpoint
from forerun.runtime.placement import place_target
from forerun.utils.progress import printable, say
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import CONFIG, Checkpoint
from forerun.weights.hub import hub_client
from forerun.weights.hub.gguf_choice import models_among, without_part
from forerun.weights.hub.hub_names import hub_name
from forerun.weights.location import locate_on_hub
from forerun.weights.safetensors.folder import Folder


def pull(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="OWNER/NAME[:QUANT][@REVISION], or a link.")
    ] = DEFAULT_MODEL,
    drafter: Annotated[bool, typer.Option(help="Also get what --draft auto would take.")] = True,
    only_list: Annotated[bool, typer.Option("--list", help="Only list its GGUF files.")] = False,
) -> None:
    """Download a model and its drafter, for use without a network."""
    if only_list:
        _list(model)
        return
    config = parse_config(model)
    checkpoint = _mended(config.model)
    # A model that cannot be run is refused before its weights are fetched.
    only_drafts = drafter_kind(checkpoint, checkpoint.json(CONFIG, required=True))
    target = None if only_drafts else place_target(config, Model(checkpoint))
    files = _download(checkpoint)
    print(printable(str(checkpoint.folder if isinstance(checkpoint, Folder) else files[0])))
    if target and drafter:
        download_auto_drafter(target, lambda name: _download(_mended(name)))


def _mended(model: str) -> Checkpoint:
    """Opens a model, after fetching any of its downloaded files again that are damaged."""
    if named := hub_name(model):
        # Other quantisations may take minutes to check. A split file's parts share their stem.
        stem = without_part((named.file or "").lower())
        hub_client.mend(named.repo, named.revision, lambda file: stem in file.lower())
        return open_checkpoint(locate_on_hub(named)._replace(is_online=True))
    return open_checkpoint(model)


def _download(checkpoint: Checkpoint) -> list[Path]:
    files = checkpoint.weight_files()
    say(f"{checkpoint.name} is ready ({format_size(sum(file.stat().st_size for file in files))})")
    return files


def _list(model: str) -> None:
    if not (named := hub_name(model)):
        raise InputError("--list needs a repository on the hub, such as owner/name")
    files = models_among(hub_client.listed_files(named.repo, named.revision))
    for file in files:
        print(printable(str(named._replace(file=file))))
    if not files:
        say(f"{named.repo} has no GGUF files")
