"""A GGUF model: one file or several parts, here or on the hub."""

import json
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
from forerun.weights.gguf.gguf_reader import GgufReader
from forerun.weights.gguf.header import Header, read_header
from forerun.weights.gguf.metadata import model_config, sampling_config
from forerun.weights.gguf.vocabulary import Vocabulary
from forerun.weights.location import Location
from forerun.weights.packed.layout import Precision, layout_of


class GgufCheckpoint:
    """A `Checkpoint` whose config, tokenizer and template are made from a GGUF header."""

    def __init__(self, location: Location) -> None:
        self.location, self.name, self.identity = location, location.name, location.identity
        self.revision, self._files = location.revision, list(location.gguf_files)
        self._header = self._joined([read_header(path) for path in self._files])

    @property
    def metadata(self) -> dict[str, Any]:
        return self._header.metadata

    @property
    def is_only_mtp(self) -> bool:
        """Whether the file holds a model's layer for multi-token prediction without the model."""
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

    def _joined(self, parts: list[Header]) -> Header:
        for number, (path, part) in enumerate(zip(self._files, parts, strict=True)):
            position = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
            if position != (number, len(parts)):
                raise ModelError(
                    f"{path} is one part of a split model, but not the one that its name says; "
                    "give the parts their names of the form NAME-00001-of-00002.gguf"
                )
        tensors = {name: stored for part in parts for name, stored in part.tensors.items()}
        return Header(ollama.completed(parts[0].metadata), tensors)
