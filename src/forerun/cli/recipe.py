"""The settings that decide a batch's answers. Drafters and threads are not among them."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from forerun.cli.model_fingerprint import model_fingerprint
from forerun.config import EngineConfig
from forerun.prompt_files.prompt_entries import PromptEntry
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.loaders.native_loaders import NativeLoader
from forerun.sampling.params import SamplingParams

_SPEED_ONLY_PARAMS = ("prediction", "cache_salt", "cache_prompt")
_MAX_OPTION_CHARACTERS = 60  # a longer value is recorded as a digest


class Recipe:
    """The model and options of one run, which are recorded on each line and checked on resuming."""

    def __init__(
        self, target: TargetLoader, config: EngineConfig, params: SamplingParams, raw: bool
    ) -> None:
        defaults = SamplingParams()
        given = {
            k: v
            for k, v in vars(params).items()
            if v != getattr(defaults, k) and k not in _SPEED_ONLY_PARAMS
        }
        if schema := given.get("json_schema"):  # its key order decides the answer's, so keep it
            given["json_schema"] = json.dumps(schema)
        self._target, self._raw, self._given = target, raw, given
        self._has_q8_kv = isinstance(target, NativeLoader) and target.quantises_kv
        self.model_name = Path(target.identity).name
        self.backend = "native" if isinstance(target, NativeLoader) else "torch"
        self.max_tokens, self.context = params.max_tokens, config.context or target.usual_context
        options = given | {
            "precision": target.precision_name,
            "raw": raw or None,
            "kv_precision": "q8" if self._has_q8_kv else None,
            "context": "long" if self.context > target.usual_context else None,  # another RoPE
            "verify": config.verify if config.verify != "coupled" else None,
        }
        self.options = {
            name: _value_or_digest(value) for name, value in options.items() if value is not None
        }

    @cached_property
    def model_fingerprint(self) -> str:
        return model_fingerprint(self._target.model)

    def fingerprint(self, entry: PromptEntry, model_name: str, max_tokens: int | None) -> str:
        """Hashes a prompt with the options.

        The model's name and `max_tokens` are those that the line was made with: both may change
        between runs.
        """
        given = {
            k: v for k, v in (self._given | {"max_tokens": max_tokens}).items() if v is not None
        }
        options = [self._target.precision_name, self._raw, given, *["q8 KV"] * self._has_q8_kv]
        value = [[model_name, *options], entry.prompt]
        return xxhash.xxh64_hexdigest(json.dumps(value, sort_keys=True).encode())

    def differences(self, recorded: dict[str, Any]) -> list[str]:
        """Describes how the options differ from a line's recorded ones, apart from --max-tokens."""
        return [
            f"--{name.replace('_', '-')} was {recorded.get(name, 'not given')}, and is "
            f"{self.options.get(name, 'not given')} now"
            for name in sorted((recorded.keys() | self.options.keys()) - {"max_tokens"})
            if recorded.get(name) != self.options.get(name)
        ]


def _value_or_digest(value: Any) -> Any:
    text = json.dumps(value, sort_keys=True)
    is_short = len(text) <= _MAX_OPTION_CHARACTERS
    return json.loads(text) if is_short else f"#{xxhash.xxh32_hexdigest(text.encode())}"
