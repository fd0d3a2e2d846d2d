"""A tiny config for each native family, with every feature that sets it apart turned on."""

# Rounding in attention costs up to about 2^-11 a value, through up to six layers.
ATTENTION_ERROR = 2.5e-3

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 8},
    "qwen2": {
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
        "rope_parameters": YARN,
    },
    "qwen3": {"head_dim": 24, "tie_word_embeddings": True},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "head_dim": 32,
        "query_pre_attn_scalar": 50,
        "sliding_window": 3,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "phi3": {
        "original_max_position_embeddings": 128,
        "sliding_window": 70,
        "rope_parameters": LONGROPE,
    },
    "smollm3": {"num_hidden_layers": 4},
}

_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 64}
_QWEN4 = _HYBRID | {
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 48,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_NGRAMS = {"heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 3}
_GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": [
        f"{kind}_attention" for kind in ["sliding", "sliding", "full", "sliding", "full"]
    ],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 2.0,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# Those that the tests' own writer of GGUF does not know. "+" marks a variant.
LATER_FAMILIES = {
    "granite": _GRANITE | {"attention_bias": True},
    "granitemoe": _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_moe+sparser": _EXPERTS
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3_next": _HYBRID | _SHARED,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED,
    "qwen4_text": _QWEN4
    | {
        "indexer_budget": 15,
        "indexer_compress_ratio": 3,
        "indexer_head_dim": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.25,
        },
    },
    "qwen4_moe_text": _QWEN4
    | _SHARED
    | _NGRAMS
    | {"ple_layer_ids": [1, 4], "ngram_size": 5, "norm_topk_prob": False},
    "qwen4_exp_text": _QWEN4
    | _SHARED
    | _NGRAMS
    | {"ple_layer_ids": [3], "output_gate_type": "sigmoid"},
    "gemma4_text": _GEMMA4
    | {
        "vocab_size_per_layer_input": 258,
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_text+experts": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": {
        "head_dim": 32,
        "sliding_window": 20,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
        "rope_parameters": YARN | {"truncate": False},
    },
    "ministral3": {"head_dim": 32, "rope_parameters": MINISTRAL_ROPE},
    "lfm2": _LFM2 | {"block_multiple_of": 32, "intermediate_size": 130, "conv_bias": True},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
ALL_FAMILIES = FAMILIES | LATER_FAMILIES
# One of each kind of state outside the pages.
STATEFUL = ["qwen3_5_text", "qwen4_exp_text", "gemma4_text", "lfm2"]
