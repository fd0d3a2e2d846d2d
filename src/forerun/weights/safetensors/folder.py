"""A checkpoint in transformers' format, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from forerun.errors import InputError, ModelError
from forerun.models.dflash import is_block_drafter
from forerun.models.eagle3 import is_draft_head
from forerun.models.own_drafters import is_assistant
from forerun.models.spec import ModelSpec
from forerun.utils.checks import replace_lone_surrogates
from forerun.utils.files import parse_json, read_text
from forerun.weights.checkpoint import (
    CHAT_TEMPLATE,
    CONFIG,
    FREQUENT,
    GENERATION_CONFIG,
    MODULES,
    RECORD,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    damaged,
    way_to_mend,
)
from forerun.weights.hub import hub_client
from forerun.weights.location import Location
from forerun.weights.safetensors.safetensors_reader import SafetensorsReader

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
# Fetched even for a drafter, which may be a target one day.
_MODEL_FILES = (
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    CHAT_TEMPLATE,
    MODULES,
)
_DRAFTER_FILES = (FREQUENT, RECORD)


class Folder:
    """A `Checkpoint` of safetensors.

    Hub files are fetched when first asked for, so a config can be refused before the weights.
    """

    def __init__(self, location: Location) -> None:
        self.name, self.identity = location.name, location.identity
        self.folder, self.revision, self._hub = location.folder, location.revision, location.hub
        # The weights come last, so once they are here every optional file has had its turn.
        # Another program may have fetched the weights alone, hence the second test.
        self._complete = self.revision is None or (
            any(self.folder.glob("*.safetensors"))
            and ((self.folder / TOKENIZER_CONFIG).exists() or self._lacks_tokenizer())
        )

    def text(self, filename: str, required: bool = False) -> str | None:
        path = self._require(filename) if required else self._find(filename)
        try:
            return read_text(path) if path else None
        except InputError as error:
            raise ModelError(str(error)) from None

    def json(self, filename: str, required: bool = False) -> dict[str, Any]:
        text = self.text(filename, required)
        try:
            content = {} if text is None else parse_json(text, str(self.folder / filename))
        except InputError as error:
            fix = way_to_mend(self.folder / filename)
            raise ModelError(f"{error}; mend the file, or {fix}") from None
        if not isinstance(content, dict):
            raise self.damaged(filename, "it holds no JSON object")
        # JSON can spell half a character, which no tokenizer takes.
        whole: dict[str, Any] = json.loads(
            replace_lone_surrogates(json.dumps(content, ensure_ascii=False))
        )
        return whole

    def damaged(self, filename: str, reason: object) -> ModelError:
        return damaged(self.folder / filename, reason)

    def weight_files(self) -> list[Path]:
        if not self._complete:
            for name in _DRAFTER_FILES if self._lacks_tokenizer() else _MODEL_FILES:
                self._find(name)
        if single := self._find(WEIGHTS):
            return [single]
        if not self._find(SHARD_INDEX):
            raise ModelError(
                f"{self.name} has no {WEIGHTS} or {SHARD_INDEX}; "
                "pickled weights are never loaded, "
                "so convert them to safetensors (docs/drafters.md)"
            )
        shards = self.json(SHARD_INDEX).get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_shard, shards.values())):
            raise self.damaged(SHARD_INDEX, "weight_map must name safetensors in the same folder")
        return [self._require(name) for name in sorted(set(shards.values()))]

    def weights(self, spec: ModelSpec) -> SafetensorsReader:
        return SafetensorsReader(self.name, self.weight_files(), spec)

    def own_precision(self, spec: ModelSpec) -> None:
        return None

    def _lacks_tokenizer(self) -> bool:
        """Whether this is a draft head, or another drafter that has no tokenizer of its own."""
        config = self.json(CONFIG, required=True)
        return is_draft_head(config) or is_block_drafter(config) or is_assistant(config)

    def _find(self, filename: str, required: bool = False) -> Path | None:
        path = self.folder / filename
        if path.is_file():
            return path
        if not (self._hub and self.revision) or (self._complete and not required):
            return None
        return hub_client.download(self._hub.repo, filename, self.revision)

    def _require(self, filename: str) -> Path:
        if path := self._find(filename, required=True):
            return path
        gguf = next(self.folder.glob("*.gguf"), None)
        fix = (
            f"name the file {gguf}" if gguf else "use a complete checkpoint in transformers' format"
        )
        raise ModelError(f"{self.name} has no {filename}; {fix}")


def _is_shard(name: object) -> bool:
    plain = isinstance(name, str) and name.isprintable() and len(name) < 200
    return plain and Path(str(name)).name == name and str(name).endswith(".safetensors")
