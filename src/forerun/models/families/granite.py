"""Granite 3: Llama with four multipliers, and optionally experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama, Scales
from forerun.models.layers import (
    Attention,
    FeedForward,
)


class Granite(Llama):
    name = "granite"

    def scales(self, config: ConfigReader) -> Scales:
        keys = "embedding_multiplier", "residual_multiplier", "logits_scaling"
        embedding, branch, divisor = (config.number(key, 1, 1e-6, 1e6) for key in keys)
        return Scales(embedding, branch, 1 / divisor)

    def attention(self, config: ConfigReader, slides: bool) -> Attention:
        scale = config.number("attention_multiplier", 1, 1e-6, 1e6)
        return replace(super().attention(config, slides), score_scale=scale)


class GraniteMoe(Granite):
    name = "granitemoe"
    defaults: ClassVar[Mapping[str, Any]] = {"num_experts": 8, "num_experts_per_tok": 2}
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        "router": ("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        **dict.fromkeys(
            ("expert_gate", "expert_up"),
            ("block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"),
        ),
        "expert_down": ("block_sparse_moe.output_linear", "block_sparse_moe.experts.down_proj"),
    }

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        return self.experts(config, "intermediate_size")
