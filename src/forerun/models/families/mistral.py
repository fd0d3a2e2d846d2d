"""Mistral: a window on every layer. Ministral 3 also scales queries by their position."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama
from forerun.models.layers import Attention


class Mistral(Llama):
    name, wrapper = "mistral", "mistral3"
    defaults: ClassVar[Mapping[str, Any]] = {
        "sliding_window": 4096,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    }

    def sliding(self, config: ConfigReader) -> list[bool]:
        return [True for _ in config.layers]


class Ministral3(Mistral):
    name, wrapper = "ministral3", "mistral3"
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    }

    def attention(self, config: ConfigReader, slides: bool) -> Attention:
        attention = super().attention(config, slides)
        settings = config.with_overrides(
            config.get("rope_scaling") or config.get("rope_parameters", {})
        )
        rope = replace(
            attention.rope,
            query_growth=settings.number("llama_4_scaling_beta", 0, 0, 100),
            query_period=settings.size("original_max_position_embeddings"),
        )
        return replace(attention, rope=rope)
