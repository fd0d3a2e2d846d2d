"""Finds the drafters whose GGUF files lie beside a GGUF model, in its folder or its repository."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from forerun.errors import ModelError
from forerun.weights.hub import hub_client
from forerun.weights.hub.gguf_choice import quantisation_of, without_part
from forerun.weights.location import Location

# "MTP" counts only at the start, since whole models that hold such a layer have it further on.
_KIND = re.compile(r"^mtp(?=[-_.])|(?:^|(?<=[-_.]))(?:dflash2?|dspark)(?=[-_.])", re.IGNORECASE)
_FILLER = re.compile(r"ud|i?q\d\w*|b?f16|f32|mxfp4\w*|draft|model|", re.IGNORECASE)
_PREFERRED = ("Q8_0", "Q4_K_M", "Q4_0")  # the first loses nothing, at half of BF16's download


def companions(model: Location) -> Iterator[tuple[str, int]]:
    """Yields one drafter of each kind: its name for `--draft`, and the size of any download."""
    path, hub = model.gguf_files[0], model.hub
    if not hub:
        with contextlib.suppress(OSError):
            for file in _best_of_each_kind(os.listdir(path.parent), path.name):
                yield os.path.abspath(path.parent / file), 0
        return
    cached = _best_of_each_kind(hub_client.cached_files(hub.repo, hub.revision), path.name)
    yield from ((str(hub._replace(file=file)), 0) for file in cached)
    if model.is_online and not cached:
        with contextlib.suppress(ModelError):
            listed = hub_client.listed_files(hub.repo, hub.revision)
            for file in _best_of_each_kind(listed, path.name):
                yield str(hub._replace(file=file)), hub_client.size_of(hub.repo, file, hub.revision)


def _best_of_each_kind(files: Iterable[str], model: str) -> list[str]:
    """A drafter's name, without its kind and quantisation, has to be the start of the model's."""
    if _KIND.search(model):  # it is a drafter itself
        return []
    order = (*_PREFERRED, "")
    best: dict[str, str] = {}
    for file in sorted(files, key=lambda f: (order.index(_preferred_tag(f)), f)):
        name = PurePosixPath(file).name
        if name.endswith(".gguf") and (kind := _KIND.search(name)):
            words = _words(_KIND.sub("", name))
            if words == _words(model)[: len(words)]:
                best.setdefault(kind[0].lower(), file)
    return [best[kind] for kind in sorted(best, reverse=True)]  # MTP, DSpark, DFlash


def _preferred_tag(file: str) -> str:
    return tag if (tag := quantisation_of(file).upper()) in _PREFERRED else ""


def _words(name: str) -> list[str]:
    words = re.split("[-. ]", without_part(name).lower())
    return [word.strip("_") for word in words if not _FILLER.fullmatch(word)]
