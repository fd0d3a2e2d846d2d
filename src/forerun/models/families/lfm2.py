"""LFM2: a short convolution in most layers, and optionally experts with a sigmoid router."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import MAX_CONV_TAPS, Llama, expert_modules
from forerun.models.layers import (
    FeedForward,
    Mixer,
    ShortConvolution,
)


class Lfm2(Llama):
    name = "lfm2"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    norms: ClassVar[Mapping[str, str]] = {
        "attention_norm": "operator_norm",
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "mlp_norm": "ffn_norm",
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        **expert_modules("feed_forward.experts", "w1", "w3", "w2"),
        "output": "self_attn.out_proj",
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
        "conv_input": "conv.in_proj",
        "conv_output": "conv.out_proj",
        "conv_taps": "conv.conv",
        "conv_bias": "conv.conv.bias",
        "router": "feed_forward.gate",
        "choice_bias": "feed_forward.expert_bias",
    }
    final_norm = "model.embedding_norm"
    epsilon_key = "norm_eps"

    def mixers(self, config: ConfigReader) -> Sequence[Mixer]:
        full = config.indexes("full_attn_idxs")
        convolves = config.layers_of_type("conv") or [
            full is not None and layer not in full for layer in config.layers
        ]
        attention = self.attention(config, False)
        convolution = ShortConvolution(
            hidden=attention.hidden,
            taps=config.size("conv_L_cache", highest=MAX_CONV_TAPS),
            biased=config.flag("conv_bias"),
        )
        kinds = config.require_full_attention(convolves)
        return [convolution if is_conv else attention for is_conv in kinds]

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        width = config.size("block_ff_dim", config.get("intermediate_size"))
        if config.flag("block_auto_adjust_ff_dim"):
            width = 2 * width // 3
            if config.get("block_ffn_dim_multiplier") is not None:
                width = int(width * config.number("block_ffn_dim_multiplier", 1, 1e-3, 1e3))
                width += -width % config.size("block_multiple_of")
        return super().feed_forward(config.with_overrides({"intermediate_size": width}), layer)

    def biased(self, config: ConfigReader) -> tuple[str, ...]:
        return ("conv_input", "conv_output") * config.flag("conv_bias")


class Lfm2Moe(Lfm2):
    name = "lfm2_moe"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Lfm2.defaults,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "norm_topk_prob": True,
    }

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        if layer < config.count("num_dense_layers"):
            return Llama.feed_forward(self, config, layer)
        return replace(
            self.experts(config, "moe_intermediate_size"),
            sigmoid=True,
            normalised=config.flag("norm_topk_prob"),
            scale=config.number("routed_scaling_factor", 1, 1e-6, 1e6),
            choice_bias=config.flag("use_expert_bias"),
        )
