"""gpt-oss: experts with a clamped activation, sinks, biases, and a window on every other layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama
from forerun.models.layers import (
    Activation,
    Attention,
    FeedForward,
)
from forerun.utils.checks import refuse


class GptOss(Llama):
    name = "gpt_oss"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        "sinks": "self_attn.sinks",
        "router": "mlp.router",
        **dict.fromkeys(("expert_gate", "expert_up"), "mlp.experts.gate_up_proj"),
        "expert_down": "mlp.experts.down_proj",
    }

    def sliding(self, config: ConfigReader) -> list[bool]:
        sliding = config.listed_sliding() or [layer % 2 == 0 for layer in config.layers]
        return config.require_full_attention(sliding)

    def attention(self, config: ConfigReader, slides: bool) -> Attention:
        return replace(super().attention(config, slides), sinks=True, keeps_only_window=slides)

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        experts, quantisation = (
            self.experts(config, "intermediate_size"),
            config.get("quantization_config"),
        )
        four_bit = isinstance(quantisation, dict) and quantisation.get("quant_method") == "mxfp4"
        if four_bit and (experts.hidden % 32 or experts.intermediate % 32):
            raise refuse("each side of an MXFP4 expert", "a multiple of 32", experts.intermediate)
        return replace(
            experts,
            limit=config.number("swiglu_limit", 7, 0, 1e9),
            slope=config.number("swiglu_alpha", 1.702, 0, 1e3),
            four_bit=four_bit,
        )

    def activation(self, config: ConfigReader) -> Activation:
        return "clamped"

    def biased(self, config: ConfigReader) -> tuple[str, ...]:
        return *super().biased(config), "router", "expert_gate", "expert_up", "expert_down"
