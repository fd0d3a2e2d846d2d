"""Configs of real models, for benchmarks on random weights."""

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}

# As GGUF's metadata. The first two are transformers' default text configs.
GGUF_SHAPES: dict[str, tuple[str, int, dict[str, object]]] = {
    "qwen3.5": (
        "qwen35",
        248320,
        {
            "block_count": 32,
            "embedding_length": 4096,
            "feed_forward_length": 12288,
            "attention.head_count": 16,
            "attention.head_count_kv": 4,
            "attention.key_length": 256,
            "attention.value_length": 256,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 32,
            "ssm.inner_size": 4096,
        },
    ),
    "gemma4": (
        "gemma4",
        262144,
        {
            "block_count": 30,
            "embedding_length": 2304,
            "feed_forward_length": 9216,
            "embedding_length_per_layer_input": 256,
            "attention.head_count": 8,
            "attention.head_count_kv": 4,
            "attention.key_length": 512,
            "attention.value_length": 512,
            "attention.key_length_swa": 256,
            "attention.value_length_swa": 256,
            "attention.sliding_window": 512,
            "attention.sliding_window_pattern": [(layer + 1) % 6 > 0 for layer in range(30)],
            "rope.dimension_count": 512,
            "rope.dimension_count_swa": 256,
        },
    ),
    "qwen3-30b-a3b": (
        "qwen3moe",
        151936,
        {
            "block_count": 48,
            "embedding_length": 2048,
            "feed_forward_length": 6144,
            "attention.head_count": 32,
            "attention.head_count_kv": 4,
            "attention.key_length": 128,
            "attention.value_length": 128,
            "expert_count": 128,
            "expert_used_count": 8,
            "expert_feed_forward_length": 768,
        },
    ),
}
# The hybrid's size, with attention in every layer.
GGUF_SHAPES["dense"] = (
    "qwen3",
    248320,
    {
        **{k: v for k, v in GGUF_SHAPES["qwen3.5"][2].items() if not k.startswith(("ssm", "rope"))},
        "feed_forward_length": 14336,
    },
)
