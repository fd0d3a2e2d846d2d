"""A GGUF model: one file or several parts, here or on the hub."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.errors import InputError, ModelError
from forerun.models.spec import ModelSpec
from forerun.weights.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    damaged,
)
from forerun.weights.gguf import ollama
from forerun.weights.gguf.file_choice import file_named
from forerun.weights.gguf.gguf_reader import GgufReader
from forerun.weights.gguf.header import Header, read_header
from forerun.weights.gguf.metadata import model_config, sampling_config
from forerun.weights.gguf.vocabulary import Vocabulary
from forerun.weights.hub import hub_client
from forerun.weights.hub.hub_names import HubName, hub_name
from forerun.weights.packed.layout import Precision, layout_of

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_MOST_PARTS = 1000


def names_gguf(name: str) -> bool:
    """Any file counts, since some programs keep GGUF under a bare hash."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return not os.path.isdir(path)
    return bool(named.file) if (named := hub_name(name)) else name.lower().endswith(".gguf")


def _all_parts(name: str) -> list[str]:
    found = _PART.fullmatch(name)
    if not found or not 0 < int(found[2]) <= _MOST_PARTS:
        return [name]
    return [f"{found[1]}-{n:05}-of-{found[2]}{found[3]}" for n in range(1, int(found[2]) + 1)]


class GgufCheckpoint:
    def __init__(self, name: str) -> None:
        self.name = self.identity = name
        self.revision: str | None = None
        if named := hub_name(name):
            named = named._replace(file=file_named(named))
            self.name = self.identity = str(named)
            self._files = self._fetch(named)
        else:
            self._files = [Path(part) for part in _all_parts(os.path.expanduser(name))]
            self.identity = os.path.abspath(self._files[0])
        for path in self._files:
            if not os.path.isfile(path):
                raise ModelError(f"there is no file {path}; check the name, and get every part")
        self._header = self._joined([read_header(path) for path in self._files])

    @property
    def is_only_mtp(self) -> bool:
        """Whether it holds a model's layer for multi-token prediction without the model."""
        names = self._header.tensors
        return "blk.0.attn_norm.weight" not in names and any(".nextn." in name for name in names)

    def text(self, filename: str, required: bool = False) -> str | None:
        return json.dumps(self.json(filename)) if filename == TOKENIZER else None

    def json(self, filename: str, required: bool = False) -> dict[str, Any]:
        try:
            if filename == CONFIG:
                return model_config(self._header)
            if filename == GENERATION_CONFIG:
                return sampling_config(self._header) | {
                    "eos_token_id": self._vocabulary.end_tokens()
                }
            if filename == TOKENIZER:
                return self._tokenizer
            return self._vocabulary.settings() if filename == TOKENIZER_CONFIG else {}
        except InputError as error:
            raise ModelError(f"{self.name}: {error}") from None

    def damaged(self, filename: str, reason: object) -> ModelError:
        return damaged(self._files[0], f"its {Path(filename).stem}: {reason!s:.200}")

    def weight_files(self) -> list[Path]:
        return self._files

    def weights(self, spec: ModelSpec) -> GgufReader:
        return GgufReader(self.name, self._header.tensors, spec)

    def own_precision(self, spec: ModelSpec) -> Precision:
        reader = self.weights(spec)
        precision = reader.precision()
        reader.announce_conversions(layout_of(spec, precision))
        return precision

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._header.metadata)

    @cached_property
    def _tokenizer(self) -> dict[str, Any]:
        return self._vocabulary.definition()

    def _fetch(self, named: HubName) -> list[Path]:
        repo, filename, paths = named.repo, named.file or "", []
        for part in _all_parts(filename):
            if (path := hub_client.fetch(repo, part, named.revision)) is None:
                raise ModelError(
                    f"the hub has no {part} in {repo}; "
                    f"`forerun pull {repo} --list` shows what it has"
                )
            paths.append(path)
        self.revision = paths[0].parents[filename.count("/")].name
        return paths

    def _joined(self, parts: list[Header]) -> Header:
        for number, (path, part) in enumerate(zip(self._files, parts, strict=True)):
            place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
            if place != (number, len(parts)):
                raise ModelError(
                    f"{path} is one part of a split model, but not the one that its name says; "
                    "give the parts their names of the form NAME-00001-of-00002.gguf"
                )
        tensors = {name: stored for part in parts for name, stored in part.tensors.items()}
        return Header(ollama.completed(parts[0].metadata), tensors)
