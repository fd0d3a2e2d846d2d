"""Qwen2 and 2.5: biased queries, keys and values, and optionally a window on the later layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama
from forerun.utils.checks import check_integer


class Qwen2(Llama):
    name = "qwen2"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def sliding(self, config: ConfigReader) -> list[bool]:
        if listed := config.listed_sliding():
            return listed
        first = check_integer("max_window_layers", config.get("max_window_layers"), 0)
        return [config.flag("use_sliding_window") and layer >= first for layer in config.layers]

    def biased(self, config: ConfigReader) -> tuple[str, ...]:
        return "query", "key", "value"
