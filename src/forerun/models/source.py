"""A model's files, in a folder or on the Hugging Face hub."""

import errno
import os
import re
from pathlib import Path
from typing import Any

from forerun.checks import check_text
from forerun.errors import InputError, ModelError, ResourceError
from forerun.files import parse_json, read_text

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_HUB_PATIENCE_SECONDS = 30


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


class Source:
    """Hub files are fetched when first asked for, so a config can be refused before the weights."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = check_text(
            "the model", os.fspath(model) if isinstance(model, os.PathLike) else model
        )
        path = os.path.expanduser(self.name)
        self.is_local = os.path.isdir(path)
        if self.is_local:
            self.folder = Path(path).resolve()
        elif os.path.exists(path):
            raise ModelError(
                f"{self.name} is a file; name a folder with {CONFIG} and safetensors weights"
            )
        elif re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", self.name):
            self.folder = self._snapshot()
        else:
            raise ModelError(f"{self.name!r} is neither a folder nor a hub id such as owner/name")
        # The weights come last, so once they are here every optional file has had its turn.
        # Another program may have fetched the weights alone, hence the second test.
        self._complete = (
            any(self.folder.glob("*.safetensors")) and (self.folder / TOKENIZER_CONFIG).exists()
        )

    @property
    def identity(self) -> str:
        return str(self.folder) if self.is_local else self.name

    def find(self, filename: str, required: bool = False) -> Path | None:
        path = self.folder / filename
        if path.is_file():
            return path
        if self.is_local or (self._complete and not required):
            return None
        return self._download(filename, revision=self.folder.name)

    def fetch_small_files(self) -> None:
        """Call this before fetching weights, even for a drafter, which may be a target one day."""
        for name in (GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE):
            self.find(name)

    def require(self, filename: str) -> Path:
        path = self.find(filename, required=True)
        if path is None:
            raise ModelError(
                f"{self.name} has no {filename}; use a complete checkpoint in transformers' format"
            )
        return path

    def text(self, filename: str, required: bool = False) -> str | None:
        path = self.require(filename) if required else self.find(filename)
        try:
            return read_text(path) if path else None
        except InputError as error:
            raise ModelError(str(error)) from None

    def json(self, filename: str, required: bool = False) -> dict[str, Any]:
        """The object in a file; empty if an optional file is missing."""
        text = self.text(filename, required)
        try:
            content = {} if text is None else parse_json(text, str(self.folder / filename))
        except InputError as error:
            raise ModelError(f"{error}; mend the file or download it again") from None
        if not isinstance(content, dict):
            raise self.damaged(filename, "it holds no JSON object")
        return content

    def damaged(self, filename: str, reason: object) -> ModelError:
        return ModelError(
            f"{self.folder / filename} is truncated or damaged ({reason}); "
            "delete it and download it again"
        )

    def _snapshot(self) -> Path:
        from huggingface_hub import try_to_load_from_cache

        try:
            cached = try_to_load_from_cache(self.name, CONFIG)
        except ValueError:
            raise ModelError(f"{self.name!r} is neither a folder nor a valid hub id") from None
        config = Path(cached) if isinstance(cached, str) else self._download(CONFIG)
        if config is None:
            raise ModelError(
                f"the hub has no {CONFIG} for {self.name}, and no folder has that name; "
                "check the spelling, and that it is a safetensors checkpoint"
            )
        return config.parent

    def _download(self, filename: str, revision: str | None = None) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        try:
            # Asking first fails at once without a network, where a download retries for 25 s.
            url = hf_hub_url(self.name, filename, revision=revision)
            get_hf_file_metadata(url, timeout=_HUB_PATIENCE_SECONDS)
            return Path(hf_hub_download(self.name, filename, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise ModelError(
                f"{self.name} is gated; accept its terms on huggingface.co and run `hf auth login`"
            ) from None
        except Exception as error:  # the hub's client passes on those of its HTTP library
            if revision and _status(error) == 404:  # a mirror does not say what it lacks
                return None
            raise self._download_error(filename, error) from error

    def _download_error(self, filename: str, error: Exception) -> Exception:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return ResourceError(
                f"the disk filled up while downloading {self.name}; free space or set HF_HOME"
            )
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            return ResourceError(
                f"cannot store {self.name}: {error}; set HF_HOME to another folder"
            )
        if _status(error) in (401, 403, 404):
            return ModelError(
                f"{self.name} is not a folder, and the hub has no such model that you may read; "
                "check the spelling, or run `hf auth login` if it is private"
            )
        return ModelError(
            f"cannot reach the hub for {filename} of {self.name} ({type(error).__name__}); "
            "check the network and HF_HUB_OFFLINE, or name a local folder"
        )
