"""Qwen3 with experts, in all of its layers or in some."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import expert_modules
from forerun.models.families.qwen3 import Qwen3
from forerun.models.layers import (
    FeedForward,
)


class Qwen3Moe(Qwen3):
    name = "qwen3_moe"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        "router": "mlp.gate",
        **expert_modules("mlp.experts", "gate_proj", "up_proj", "down_proj"),
    }

    def sliding(self, config: ConfigReader) -> list[bool]:
        return [config.flag("use_sliding_window") for _ in config.layers]

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        listed = layer in (config.indexes("mlp_only_layers") or ())
        if listed or (layer + 1) % config.size("decoder_sparse_step", 1):
            return super().feed_forward(config, layer)
        experts = self.experts(config, "moe_intermediate_size")
        return replace(experts, normalised=config.flag("norm_topk_prob"))
