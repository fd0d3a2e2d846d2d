"""Resolves a model's name, once, to where its files are and what they are."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from forerun.errors import HubUnreachable, ModelError, NotOnHub
from forerun.weights.checkpoint import CONFIG
from forerun.weights.hub import hub_client
from forerun.weights.hub.gguf_choice import default_file, file_named, models_among
from forerun.weights.hub.hub_cache import Download
from forerun.weights.hub.hub_names import HubName, hub_name

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_MAX_PARTS = 1000


class Location(NamedTuple):
    """Where a model's files are: in a folder of transformers' format, or in GGUF files."""

    name: str  # a path as the user gave it, or a hub name in its standard form
    identity: str  # the same however the model was named
    folder: Path
    gguf_files: tuple[Path, ...] = ()  # every part, in order
    hub: HubName | None = None  # from which missing files may be fetched
    revision: str | None = None  # the hub's commit
    is_online: bool = False  # the hub has just been asked for this model, so it may be asked more


def locate(name: str) -> Location:
    """From the hub, this fetches a GGUF model whole, but of any other only the config."""
    named = hub_name(name)
    return locate_on_hub(named) if named else _on_disk(name)


def locate_on_hub(named: HubName) -> Location:
    if named.file:
        return _hub_gguf(named._replace(file=file_named(named)))
    # Repositories of GGUF files often have a config too, but then their name gives them away.
    if "gguf" in named.repo.lower():
        return _default_gguf(named) or _hub_folder(named)
    try:
        return _hub_folder(named)
    except (NotOnHub, HubUnreachable) as error:
        has_gguf = models_among(hub_client.cached_files(named.repo, named.revision))
        if has_gguf or isinstance(error, NotOnHub):
            with contextlib.suppress(NotOnHub, HubUnreachable):
                if location := _default_gguf(named):
                    return location
        raise


def locate_download(download: Download) -> Location:
    """The location of what is in the hub's cache. Whatever it lacks is never fetched."""
    name, snapshot = download.name, download.snapshot
    files = tuple(snapshot / part for part in _all_parts(name.file)) if name.file else ()
    return Location(str(name), str(name), snapshot, files, None, snapshot.name)


def _on_disk(name: str) -> Location:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        folder = Path(path).resolve()
        return Location(name, str(folder), folder)
    # Any file counts as GGUF, since some programs keep it under a bare hash.
    if not os.path.exists(path) and not name.lower().endswith(".gguf"):
        raise ModelError(f"{name!r} is neither a folder nor a hub id such as owner/name")
    files = tuple(map(Path, _all_parts(path)))
    for file in files:
        if not os.path.isfile(file):
            raise ModelError(f"there is no file {file}; check the name, and get every part")
    return Location(name, os.path.abspath(files[0]), files[0].parent, files)


def _hub_folder(named: HubName) -> Location:
    if not (config := hub_client.fetch(named.repo, CONFIG, named.revision)):
        raise NotOnHub(
            f"{named} has neither a {CONFIG} nor a GGUF file, and no folder has that name; "
            "check the spelling"
        )
    return Location(str(named), str(named), config.parent, (), named, config.parent.name)


def _default_gguf(named: HubName) -> Location | None:
    file = default_file(named)
    return _hub_gguf(named._replace(file=file)) if file else None


def _hub_gguf(named: HubName) -> Location:
    repo, filename, files = named.repo, named.file or "", []
    is_new = filename not in hub_client.cached_files(repo, named.revision)
    for part in _all_parts(filename):
        if (path := hub_client.fetch(repo, part, named.revision)) is None:
            raise ModelError(
                f"the hub has no {part} in {repo}; `forerun pull {repo} --list` shows what it has"
            )
        files.append(path)
    snapshot = files[0].parents[filename.count("/")]
    return Location(str(named), str(named), snapshot, tuple(files), named, snapshot.name, is_new)


def _all_parts(name: str) -> list[str]:
    found = _PART.fullmatch(name)
    if not found or not 0 < int(found[2]) <= _MAX_PARTS:
        return [name]
    return [f"{found[1]}-{n:05}-of-{found[2]}{found[3]}" for n in range(1, int(found[2]) + 1)]
