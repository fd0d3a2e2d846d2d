"""Gemma 3's text model: norms around each sublayer, GELU, and a window on five layers in six."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.errors import Unsupported
from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama
from forerun.models.layers import Activation


class Gemma3(Llama):
    name, wrapper = "gemma3_text", "gemma3"
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    norms: ClassVar[Mapping[str, str]] = {
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "attention_norm": "input_layernorm",
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    }
    norm_offset = 1.0
    scales_embedding = True

    def activation(self, config: ConfigReader) -> Activation:
        if (name := config.get("hidden_activation")) not in (None, "gelu_pytorch_tanh"):
            raise Unsupported(f"the hidden_act {name!r:.40}")
        return "gelu"

    def sliding(self, config: ConfigReader) -> list[bool]:
        return config.listed_sliding() or [
            (layer + 1) % config.size("sliding_window_pattern") > 0 for layer in config.layers
        ]
