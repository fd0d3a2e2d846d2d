"""The interface to a model's files, under transformers' names, whatever their format."""

import re
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.models.spec import ModelSpec
from forerun.weights.packed.layout import Precision
from forerun.weights.tensor_reader import TensorReader

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
MODULES = "modules.json"  # sentence-transformers' list of what follows the model
# Beside a draft head that Forerun has trained: the tokens that are worth scoring in any text.
FREQUENT = "frequent_tokens.json"
# Beside any drafter that Forerun has trained: what it was trained for.
RECORD = "forerun.json"


class Packable(Protocol):
    """Files from which packed weights can be made."""

    name: str  # as the user gave it
    identity: str  # the same however it was named
    revision: str | None  # the hub's commit

    def weight_files(self) -> list[Path]:
        """The files that hold the weights, which are downloaded if need be."""

    def weights(self, spec: ModelSpec) -> TensorReader: ...


class Checkpoint(Packable, Protocol):
    """A model's files, in any format, under the names that transformers gives them."""

    def text(self, filename: str, required: bool = False) -> str | None: ...

    def json(self, filename: str, required: bool = False) -> dict[str, Any]:
        """The object in a file; empty if an optional file is missing."""

    def damaged(self, filename: str, reason: object) -> ModelError: ...

    def own_precision(self, spec: ModelSpec) -> Precision | None:
        """The precision of weights that are run as they were stored, such as GGUF's."""


def damaged(path: Path, reason: object) -> ModelError:
    return ModelError(f"{path} is truncated or damaged ({reason}); {way_to_mend(path)}")


def way_to_mend(path: Path) -> str:
    """Advice for a damaged file. Deleting a link in the hub's cache would not help."""
    if found := re.search(r"/models--([^/]+)/snapshots/([^/]+)/(.+)", path.as_posix()):
        file = f":{found[3]}" * found[3].endswith(".gguf")
        return f"`forerun pull {found[1].replace('--', '/')}{file}` fetches it again"
    return "delete it and download it again"


def read_bytes(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    try:
        data = np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if len(data) < size:
        raise damaged(path, "it has shrunk since it was opened")
    return data
