"""Chooses among the GGUF files of a repository on the hub."""

import logging
import re
from collections.abc import Iterable

from forerun.errors import HubUnreachable, ModelError
from forerun.weights.hub import hub_client
from forerun.weights.hub.hub_names import HubName

# The first is Ollama's and llama.cpp's default. All have kernels of their own.
_PREFERRED = (
    "Q4_K_M",
    "Q4_0",
    "Q4_K_S",
    "Q4_K_XL",
    "MXFP4",
    "Q5_K_M",
    "Q8_0",
    "Q6_K",
    "BF16",
    "F16",
)
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
# Projectors, importance matrices, drafters, and a split file's later parts.
_NO_MODEL = re.compile(
    r"mmproj|imatrix|(^|/)(mtp|draft)[-_]|(^|[-._/])(dflash2?|dspark|eagle-?3)[-._/]"
    r"|-(?!00001)\d{5}-of-\d{5}\.gguf$",
    re.IGNORECASE,
)
_MAX_LISTED = 40

_log = logging.getLogger("forerun")


def models_among(files: Iterable[str]) -> list[str]:
    """The GGUF models among a repository's files. A split model is named by its first part."""
    return sorted(file for file in files if _ENDING.search(file) and not _NO_MODEL.search(file))


def file_named(name: HubName) -> str:
    """The file with the name's quantisation. The hub is asked only if none is downloaded."""
    assert name.file
    if _ENDING.search(name.file):
        return name.file
    downloaded = models_among(hub_client.cached_files(name.repo, name.revision))
    if len(found := _tagged(downloaded, name.file)) == 1:
        return found[0]
    files = models_among(hub_client.listed_files(name.repo, name.revision))
    if not files:
        raise ModelError(
            f"{name.repo} has no GGUF files; leave out :{name.file}, "
            "and choose a format with --precision"
        )
    if len(found := _tagged(files, name.file)) != 1:
        raise _choice(name, f"has {'several' if found else 'no'} {name.file}", found or files)
    return found[0]


def default_file(name: HubName) -> str | None:
    """The file for a name without a quantisation. None if there are safetensors, or no GGUF."""
    files = hub_client.cached_files(name.repo, name.revision)
    if not _has_safetensors(files) and not _tagged(models_among(files), _PREFERRED[0]):
        try:
            files = hub_client.listed_files(name.repo, name.revision)
        except HubUnreachable:
            if not models_among(files):
                raise
    if _has_safetensors(files) or not (models := models_among(files)):
        return None
    found = next(filter(None, (_tagged(models, tag) for tag in _PREFERRED)), models)
    if len(found) > 1:
        raise _choice(name, "has several GGUF files", models)
    if len(models) > 1:
        _log.info("taking %s; %s:NAME takes another of %s", found[0], name.repo, _listed(models))
    return found[0]


def _has_safetensors(files: Iterable[str]) -> bool:
    return any(file.endswith(".safetensors") and "/" not in file for file in files)


def without_part(file: str) -> str:
    """A GGUF file's name without its ending and its number among a split model's parts."""
    return _ENDING.sub("", file)


def quantisation_of(file: str) -> str:
    """The last word of a GGUF file's name, such as Q4_K_M."""
    return re.split(r"[-./]", without_part(file))[-1]


def _tagged(files: Iterable[str], tag: str) -> list[str]:
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}$", re.IGNORECASE)
    return [file for file in files if ending.search(without_part(file))]


def _listed(files: list[str]) -> str:
    """Lists files for a message, by their quantisations where those tell them apart."""
    tags = list(map(quantisation_of, files))
    names = tags if len(set(tags)) == len(tags) else files
    return ", ".join(names[:_MAX_LISTED]) + ", and more" * (len(names) > _MAX_LISTED)


def _choice(name: HubName, problem: str, files: list[str]) -> ModelError:
    return ModelError(
        f"{name.repo} {problem}; write {name.repo}:NAME, with one of {_listed(files)}"
    )
