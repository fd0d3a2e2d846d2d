"""Gemma 4's text model: a larger head_dim in global layers, shared KV, per-layer embeddings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from forerun.errors import Unsupported
from forerun.models.config_reader import FULL, SLIDING, ConfigReader
from forerun.models.families.gemma3 import Gemma3
from forerun.models.families.llama import MAX_HEAD_DIM, Scales, expert_modules
from forerun.models.layers import (
    Attention,
    FeedForward,
    Layer,
    LayerEmbedding,
)


class Gemma4(Gemma3):
    name, wrapper = "gemma4_text", "gemma4"
    defaults: ClassVar[Mapping[str, Any]] = {
        **{key: value for key, value in Gemma3.defaults.items() if "rope" not in key},
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        **expert_modules("experts", "gate_proj", "up_proj", "down_proj"),
        "router": "router.proj",
        "router_norm": "router.scale",
        "expert_scales": "router.per_expert_scale",
        "experts_norm": "pre_feedforward_layernorm_2",
        "experts_out_norm": "post_feedforward_layernorm_2",
        "shared_out_norm": "post_feedforward_layernorm_1",
        "layer_gate": "per_layer_input_gate",
        "layer_projection": "per_layer_projection",
        "layer_out_norm": "post_per_layer_input_norm",
        "layer_scale": "layer_scalar",
    }
    norm_offset = 0.0
    unsupported_keys = ("attn_logit_softcapping",)

    def layers(self, config: ConfigReader) -> tuple[Layer, ...]:
        if config.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise Unsupported("use_bidirectional_attention")
        sliding, embedding = self.sliding(config), self.layer_embedding(config)
        first_shared = len(sliding) - config.count("num_kv_shared_layers", len(sliding))
        layers: list[Layer] = []
        for number, layer_config in enumerate(self.layer_configs(config)):
            mixer = self.attention(layer_config, sliding[number])
            if number >= first_shared:
                if not (sharing := self.with_shared_kv(mixer, layers)):
                    raise Unsupported("a layer that shares KV with none of its type and size")
                mixer = sharing
                width = layer_config.size("intermediate_size") * (
                    1 + layer_config.flag("use_double_wide_mlp")
                )
                layer_config = layer_config.with_overrides({"intermediate_size": width})
            feed_forward = self.feed_forward(layer_config, number)
            layers.append(Layer(mixer, feed_forward, self.biased(config), embedding, scaled=True))
        return tuple(layers)

    def with_shared_kv(self, mixer: Attention, layers: Sequence[Layer]) -> Attention | None:
        """Points `mixer` at the KV of the last layer of its type that has KV, if the sizes fit."""
        for number, layer in reversed(list(enumerate(layers))):
            other = layer.mixer
            if not isinstance(other, Attention) or other.kv_layer is not None:
                continue
            if bool(other.window) == bool(mixer.window):
                if other.head_dim != mixer.head_dim or mixer.heads % other.kv_heads:
                    break
                return replace(mixer, kv_layer=number, window=min(mixer.window, other.window))
        return None

    def layer_configs(self, config: ConfigReader) -> list[ConfigReader]:
        if config.get("per_layer_config") is not None:
            return config.per_layer_configs()
        sizes = {"head_dim": config.size("global_head_dim", highest=MAX_HEAD_DIM)}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return [
            config if slides else config.with_overrides(sizes) for slides in self.sliding(config)
        ]

    def layer_embedding(self, config: ConfigReader) -> LayerEmbedding | None:
        if not (size := config.count("hidden_size_per_layer_input", MAX_HEAD_DIM)):
            return None
        if config.size("vocab_size_per_layer_input") != config.size("vocab_size"):
            raise Unsupported("a vocab_size_per_layer_input other than the vocab_size")
        return LayerEmbedding(hidden=config.size("hidden_size"), size=size)

    def sliding(self, config: ConfigReader) -> list[bool]:
        return [*super().sliding(config)[:-1], False]

    def scales(self, config: ConfigReader) -> Scales:
        cap = config.number("final_logit_softcapping", 0, 0, 1e6)
        return super().scales(config)._replace(logit_cap=cap)

    def attention(self, config: ConfigReader, slides: bool) -> Attention:
        return replace(
            super().attention(config, slides),
            score_scale=1,
            keeps_only_window=slides,
            norms_values=True,
            keys_as_values=config.flag("attention_k_eq_v") and not slides,
        )

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        if not config.flag("enable_moe_block"):
            return super().feed_forward(config, layer)
        experts = self.experts(config, "moe_intermediate_size", "top_k_experts")
        return replace(experts, shared=config.size("intermediate_size"), own_norms=True)


class Gemma4Unified(Gemma4):
    name, wrapper = "gemma4_unified_text", "gemma4_unified"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
