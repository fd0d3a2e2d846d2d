"""Mistral: a window on every layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama


class Mistral(Llama):
    name = "mistral"
    defaults: ClassVar[Mapping[str, Any]] = {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }

    def sliding(self, config: ConfigReader) -> list[bool]:
        return [True for _ in config.layers]
