"""How each family that the native backend runs differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_LLAMA_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # transformers' model_type
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that a config leaves out
    norms: Mapping[str, str] = field(default_factory=lambda: _LLAMA_NORMS)  # role: its module
    always_biased: tuple[str, ...] = ()
    fused: bool = False  # a checkpoint has query, key and value in one tensor, and gate and up
    norm_offset: float = 0  # added to a checkpoint's norm weights
    scales_embedding: bool = False
    gelu: bool = False


FAMILIES = {
    family.name: family
    for family in (
        Family("llama"),
        Family(
            "mistral",
            {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
        ),
        Family("qwen2", _QWEN, always_biased=("query", "key", "value")),
        Family("qwen3", _QWEN | {"head_dim": 128}, _LLAMA_NORMS | _HEAD_NORMS),
        Family(
            "gemma3_text",
            {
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
            },
            _HEAD_NORMS
            | {
                "attention_norm": "input_layernorm",
                "attention_out_norm": "post_attention_layernorm",
                "mlp_norm": "pre_feedforward_layernorm",
                "mlp_out_norm": "post_feedforward_layernorm",
            },
            norm_offset=1,
            scales_embedding=True,
            gelu=True,
        ),
        Family(
            "phi3",
            {
                "max_position_embeddings": 4096,
                "original_max_position_embeddings": 4096,
                "rms_norm_eps": 1e-5,
            },
            fused=True,
        ),
        Family(
            "smollm3",
            {
                "num_key_value_heads": 4,
                "max_position_embeddings": 32768,
                "tie_word_embeddings": True,
                "rope_theta": 2e6,
                "no_rope_layer_interval": 4,
            },
        ),
    )
}
