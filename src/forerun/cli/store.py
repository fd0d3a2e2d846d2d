"""`forerun list` and `forerun rm`: all that each model takes of the disk."""

import os
import sys
from dataclasses import dataclass, field
from typing import Annotated

import typer

from forerun.cli.measuring import print_table
from forerun.errors import ForerunError, InputError
from forerun.kv.disk.disk_store import prefix_folder
from forerun.kv.disk.file_index import remove_model, sizes_by_model
from forerun.runtime.catalogue import aliases, describe, open_download, plain_name
from forerun.runtime.model import drafter_kind, open_checkpoint
from forerun.utils.progress import printable, say
from forerun.utils.sizes import format_size
from forerun.weights.checkpoint import CONFIG
from forerun.weights.hub.hub_cache import Download, downloads
from forerun.weights.location import locate, locate_download
from forerun.weights.packed.packed_cache import file_id, file_label
from forerun.weights.packed.packed_models import PackedModel, packed_models


@dataclass
class StoredModel:
    """A model's files. One that lies in a folder of the user's own has no `download`."""

    name: str
    download: Download | None = None
    packed: list[PackedModel] = field(default_factory=list)
    prompts: dict[str, int] = field(default_factory=dict)  # bytes, by the model's identity

    @property
    def sizes(self) -> tuple[int, int, int]:
        download = self.download.size if self.download else 0
        return download, sum(one.size for one in self.packed), sum(self.prompts.values())


def list_models() -> None:
    """List the models on this machine, with the disk that each takes."""
    rows, total = [], 0
    for model in _stored_models():
        if (kind := _kind(model.download)) or model.packed or model.prompts:
            sizes = (*model.sizes, sum(model.sizes))
            rows.append([model.name, kind, *(format_size(n) if n else "" for n in sizes)])
            total += sizes[-1]
    if not rows:
        print("No models yet; forerun pull gets one")
        return
    print_table(["Model", "Kind", "Download", "Packed", "Prompts", "Total"], rows)
    print(f"{format_size(total)} in all")


def rm(
    names: Annotated[list[str], typer.Argument(metavar="MODEL...", help="As they are listed.")],
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Delete a download without asking.")
    ] = False,
) -> None:
    """Free the disk that a model takes. Files in folders of your own stay."""
    stored = _stored_models()
    for model in {id(one): one for one in [_named(name, stored) for name in names]}.values():
        size, packed, prompts = model.sizes
        download = model.download if model.download and (yes or _confirmed(model)) else None
        for copy in model.packed:
            copy.remove()
        for identity in model.prompts:
            remove_model(prefix_folder(), identity)
        if download:
            download.delete()
        freed = format_size(packed + prompts + size * bool(download))
        kept = "; its download stays" if model.download and not download else ""
        print(printable(f"Freed {freed} of {model.name}{kept}"))


def _stored_models() -> list[StoredModel]:
    models, by_id = [], {}
    for download in downloads():
        models.append(model := StoredModel(str(download.name), download))
        commits = (revision.commit_hash for revision in download.repo.revisions)
        for revision in (None, *download.repo.refs, *commits):
            by_id[file_id(str(download.name._replace(revision=revision)))] = model

    def owner(id: str, name: str) -> StoredModel:
        if id not in by_id:
            models.append(by_id.setdefault(id, StoredModel(name)))
        return by_id[id]

    for identity, size in sizes_by_model(prefix_folder()).items():
        owner(file_id(identity), identity).prompts[identity] = size
    for packed in packed_models():
        owner(packed.id, packed.name).packed.append(packed)
    return models


def _kind(download: Download | None) -> str:
    """What a download is. Empty for another program's, such as a model of images."""
    if not download:
        return "local"
    model = None
    try:
        checkpoint = open_checkpoint(locate_download(download))
        if drafter_kind(checkpoint, checkpoint.json(CONFIG, required=True)):
            return "drafter"
        info = describe(model := open_download(download))
    except ForerunError:
        return "incomplete" if model or download.name.file else ""
    return "embedding" if info.embeds else "chat" if info.template else "base"


def _named(name: str, stored: list[StoredModel]) -> StoredModel:
    if os.path.exists(os.path.expanduser(name)):
        id = file_id(identity := locate(name).identity)
        found = [m for m in stored if identity in m.prompts or id in (p.id for p in m.packed)]
    else:
        found = [model for model in stored if model.name == name]
        found = found or [model for model in stored if plain_name(name) in aliases(model.name)]
        found = found or [m for m in stored if not m.download and m.name == file_label(name)]
    if not found:
        raise InputError(f"nothing is stored of {name!r}; forerun list shows what is")
    if len(found) > 1:
        choices = ", ".join(model.name for model in found)
        raise InputError(f"{name!r} could be any of {choices}; give its whole name, or its path")
    return found[0]


def _confirmed(model: StoredModel) -> bool:
    size = format_size(model.sizes[0])
    question = f"Delete the download of {model.name} ({size})? Other programs may use it. [y/N] "
    print(printable(question), end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline() if sys.stdin else ""):
        print(file=sys.stderr)
        say("nobody answered; --yes deletes a download without asking")
    return answer.strip().lower() in ("y", "yes")
