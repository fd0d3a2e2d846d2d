"""The ways in which people write the name of a model on the hub."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from forerun.errors import ModelError

_SITE = re.compile(r"(https?://)?(www\.)?(hf\.co|huggingface\.co)/|hf://", re.IGNORECASE)
_REPO = r"(?P<repo>\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)"
_REVISION = r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,4}"
_FILE = r"(\w[\w .+=-]*/)*\w[\w .+=-]*"
_SHORT = re.compile(rf"{_REPO}(@(?P<revision>{_REVISION}))?(:(?P<file>{_FILE}))?")
_REVISION_LAST = re.compile(rf"{_REPO}:(?P<file>{_FILE})@(?P<revision>{_REVISION})")
_PAGE = re.compile(
    rf"{_REPO}/(?P<view>tree|blob|resolve|raw|commit)/(?P<revision>refs/pr/\d+|\w[\w.+-]{{0,99}})(/(?P<file>{_FILE}))?"
)
_MAX_LENGTH = 1024


class HubName(NamedTuple):
    repo: str
    revision: str | None = None
    file: str | None = None  # a GGUF file, or the quantisation that ends its name

    def __str__(self) -> str:
        return (
            self.repo
            + (f":{self.file}" if self.file else "")
            + (f"@{self.revision}" if self.revision else "")
        )


def hub_name(name: str) -> HubName | None:
    """Parses a name on the hub. None for a path, and for anything that exists on the disk."""
    if len(name) > _MAX_LENGTH or os.path.exists(os.path.expanduser(name)):
        return None
    name = name.strip()
    if site := _SITE.match(name):
        return _linked(name[site.end() :], name)
    if re.match(r"https?://", name):
        raise ModelError(
            f"{name!r} is not a link to huggingface.co; "
            "download the model, and name its file or folder"
        )
    found = _short(name)
    return None if found and found.repo.lower().endswith(".gguf") and not found.file else found


def _short(name: str) -> HubName | None:
    if not (found := _SHORT.fullmatch(name) or _REVISION_LAST.fullmatch(name)):
        return None
    file = None if found["file"] == "latest" else found["file"]  # Ollama's name for the default
    return _on_branch(found["repo"], found["revision"], file)


def _linked(rest: str, link: str) -> HubName:
    path, _, query = rest.partition("#")[0].partition("?")
    path = unquote(path).rstrip("/")
    if page := _PAGE.fullmatch(path):
        # A link to a folder names the quantisation in it, and one to any other file its model.
        file = page["file"] or ""
        names_one = file.lower().endswith(".gguf") or page["view"] == "tree"
        return _on_branch(page["repo"], page["revision"], file if names_one else None)
    shown = parse_qs(query).get("show_file_info", [""])[0]
    if found := _short(f"{path}:{shown}" if shown.lower().endswith(".gguf") else path):
        return found
    raise ModelError(
        f"{link!r} is not a link to a model; copy that of its page, or write owner/name"
    )


def _on_branch(repo: str, revision: str | None, file: str | None) -> HubName:
    return HubName(repo, None if revision == "main" else revision, file or None)
