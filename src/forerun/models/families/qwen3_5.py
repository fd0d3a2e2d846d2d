"""Qwen3-Next, 3.5 and 3.6: a Gated DeltaNet in three layers of four, and gated attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from forerun.errors import Unsupported
from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import MAX_CONV_TAPS, MAX_HEAD_DIM, Llama
from forerun.models.families.qwen3_moe import Qwen3Moe
from forerun.models.layers import (
    Attention,
    DeltaNet,
    Experts,
    FeedForward,
    Layer,
    Mixer,
)
from forerun.utils.checks import refuse

# Our own config key, set for GGUF files: llama.cpp's converter reorders the value heads.
TILED = "linear_value_heads_tiled"
_DELTA_QKV = "delta_query", "delta_key", "delta_value"


class Qwen3Next(Qwen3Moe):
    name = "qwen3_next"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        **Qwen3Moe.modules,
        **{r: (f"mlp.{r}_proj", f"mlp.shared_expert.{r}_proj") for r in ("gate", "up", "down")},
        **dict.fromkeys((*_DELTA_QKV, "delta_gate"), "linear_attn.in_proj_qkvz"),
        **dict.fromkeys(("delta_rate", "delta_decay"), "linear_attn.in_proj_ba"),
        "delta_output": "linear_attn.out_proj",
        "delta_gain": "linear_attn.norm",
        "delta_taps": "linear_attn.conv1d",
        "decay_bias": "linear_attn.dt_bias",
        "decay_scale": "linear_attn.A_log",
        "shared_gate": "mlp.shared_expert_gate",
    }
    norm_offset = 1.0
    output_gates: tuple[str, ...] = ("silu", "swish")

    def mixers(self, config: ConfigReader) -> Sequence[Mixer]:
        linear = config.layers_of_type("linear_attention") or [
            (layer + 1) % config.size("full_attention_interval") > 0 for layer in config.layers
        ]
        delta_net, attention = self.delta_net(config), self.attention(config, False)
        return [
            delta_net if is_linear else attention
            for is_linear in config.require_full_attention(linear)
        ]

    def attention(self, config: ConfigReader, slides: bool) -> Attention:
        if config.get("attn_output_gate", True) is not True:
            raise Unsupported("attention without attn_output_gate")
        return replace(super().attention(config, slides), gated=True)

    def delta_net(self, config: ConfigReader) -> DeltaNet:
        if (gate := config.get("output_gate_type", "silu")) not in self.output_gates:
            raise Unsupported(f"the output_gate_type {gate!r:.40}")
        key_heads, key_dim, value_heads, value_dim = (
            config.size(f"linear_{key}", highest=MAX_HEAD_DIM)
            for key in ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
        )
        if value_heads % key_heads:
            raise refuse("linear_num_key_heads", f"a divisor of {value_heads}", key_heads)
        if key_dim % 2:
            raise Unsupported("an odd linear_key_head_dim")
        return DeltaNet(
            hidden=config.size("hidden_size"),
            key_heads=key_heads,
            key_dim=key_dim,
            value_heads=value_heads,
            value_dim=value_dim,
            taps=config.size("linear_conv_kernel_dim", highest=MAX_CONV_TAPS),
            tiled=config.flag(TILED),
            sigmoid_gate=gate == "sigmoid",
        )

    def experts(
        self, config: ConfigReader, width_key: str, chosen_key: str = "num_experts_per_tok"
    ) -> Experts:
        shared = config.size("shared_expert_intermediate_size")
        experts = super().experts(config, width_key, chosen_key)
        return replace(experts, shared=shared, shared_gate=True)

    def own_drafter(self, config: ConfigReader) -> Layer | None:
        feed_forward = self.feed_forward(config, config.layers[-1])
        return Layer(self.attention(config, False), feed_forward, self.biased(config))


class Qwen35Moe(Qwen3Next):
    name, wrapper = "qwen3_5_moe_text", "qwen3_5_moe"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen3Next.defaults,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        **Qwen3Next.modules,
        **dict.fromkeys(_DELTA_QKV, "linear_attn.in_proj_qkv"),
        "delta_gate": "linear_attn.in_proj_z",
        "delta_rate": "linear_attn.in_proj_b",
        "delta_decay": "linear_attn.in_proj_a",
    }

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        return self.experts(config, "moe_intermediate_size")


class Qwen35(Qwen35Moe):
    name, wrapper = "qwen3_5_text", "qwen3_5"
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen3Next.defaults, "num_key_value_heads": 4}

    feed_forward = Llama.feed_forward
