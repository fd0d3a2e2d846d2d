"""Finds the drafters in published.toml that were trained for a target."""

import re
import tomllib
from importlib import resources
from typing import Literal, NamedTuple

from forerun.runtime.model import Model
from forerun.weights.gguf.gguf_checkpoint import GgufCheckpoint

_GGUF_NAMES = ("general.name", "general.basename", "general.base_model.0.name")


class Published(NamedTuple):
    """An entry of published.toml, which explains the fields."""

    id: str
    source: str
    kind: Literal["assistant", "block", "head"]
    target: list[str | int]
    millions: float
    named: str = ""
    block: int = 1
    borrows_head: bool = False


def all_published() -> list[Published]:
    entries = tomllib.loads((resources.files(__package__) / "published.toml").read_text("utf-8"))
    return [Published(id, **fields) for id, fields in entries.items()]


def published_for(target: Model) -> list[Published]:
    if target.not_native or not target.encoder.template:  # all were trained on chats
        return []
    spec, files = target.spec, target.checkpoint
    # A GGUF file does not tell Gemma 4's two families apart.
    shape = [spec.family.name.replace("_unified", ""), len(spec.layers), spec.hidden]
    names = [files.identity, target.config.get("_name_or_path")]
    if isinstance(files, GgufCheckpoint):
        names += map(files.metadata.get, _GGUF_NAMES)
    name = re.sub("[-_ ]", "", str(names).lower())
    return [one for one in all_published() if one.target == shape and one.named in name]
