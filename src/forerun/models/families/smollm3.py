"""SmolLM3: every fourth layer has no RoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama


class SmolLm3(Llama):
    name = "smollm3"
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
    }

    def sliding(self, config: ConfigReader) -> list[bool]:
        return config.listed_sliding() or [
            config.flag("use_sliding_window") and not has_rope for has_rope in config.uses_rope()
        ]
