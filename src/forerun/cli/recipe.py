"""What decides the answers of a batch besides their prompts. Drafters and threads do not."""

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

_ONLY_SPEED = ("prediction", "cache_salt", "cache_prompt")
_LONGEST_OPTION = 60  # characters. Each line records a digest of a longer one


class Recipe:
    """The model and the options of one run."""

    def __init__(
        self, target: TargetLoader, config: EngineConfig, params: SamplingParams, raw: bool
    ) -> None:
        usual = SamplingParams()
        given = {
            k: v for k, v in vars(params).items() if v != getattr(usual, k) and k not in _ONLY_SPEED
        }
        if schema := given.get("json_schema"):  # the order of its keys is that of the answer's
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
        self.options = {name: _short(one) for name, one in options.items() if one is not None}

    @cached_property
    def model_fingerprint(self) -> str:
        return model_fingerprint(self._target.model)

    def fingerprint(self, entry: PromptEntry, model_name: str, max_tokens: int | None) -> str:
        """Takes the model's name and the limit that a line was made with, since both may change."""
        given = {
            k: v for k, v in (self._given | {"max_tokens": max_tokens}).items() if v is not None
        }
        options = [self._target.precision_name, self._raw, given, *["q8 KV"] * self._has_q8_kv]
        value = [[model_name, *options], entry.prompt]
        return xxhash.xxh64_hexdigest(json.dumps(value, sort_keys=True).encode())

    def differences(self, recorded: dict[str, Any]) -> list[str]:
        """From the options that a line has recorded, apart from the limit."""
        return [
            f"--{name.replace('_', '-')} was {recorded.get(name, 'not given')}, and is "
            f"{self.options.get(name, 'not given')} now"
            for name in sorted((recorded.keys() | self.options.keys()) - {"max_tokens"})
            if recorded.get(name) != self.options.get(name)
        ]


def _short(value: Any) -> Any:
    text = json.dumps(value, sort_keys=True)
    is_short = len(text) <= _LONGEST_OPTION
    return json.loads(text) if is_short else f"#{xxhash.xxh32_hexdigest(text.encode())}"
