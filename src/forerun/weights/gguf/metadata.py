"""Converts a GGUF file's metadata to a transformers config."""

from typing import Any

from forerun.errors import InputError
from forerun.models.unrunnable import ENCODER_ADVICE
from forerun.utils.checks import check_integer, refuse
from forerun.weights.gguf.family_keys import family_keys
from forerun.weights.gguf.gguf_reader import read_floats
from forerun.weights.gguf.header import Header

_FAMILIES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "phi3", "smollm3", "lfm2", "granite")},
    "granitemoe": "granitemoe",
    "mistral3": "mistral",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen4exp": "qwen4_exp_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4-assistant": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "lfm2moe": "lfm2_moe",
    "dflash": "qwen3",
}
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "final_logit_softcapping": "final_logit_softcapping",
}
# Where a file lacks one of these, its family's default applies.
_OPTIONAL_KEYS = {
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_NO_PARTIAL_ROPE = ("llama", "mistral3", "smollm3", "granite", "granitemoe")


def model_config(header: Header) -> dict[str, Any]:
    architecture = str(header.metadata.get("general.architecture"))
    meta = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    if architecture not in _FAMILIES:
        if meta.get("attention.causal") is False or meta.get("pooling_type"):
            raise InputError(
                f"the architecture {architecture!r:.60} only encodes text, {ENCODER_ADVICE}"
            )
        raise InputError(
            f"the architecture {architecture!r:.60} is not supported in GGUF, where "
            f"{', '.join(_FAMILIES)} are; try its safetensors checkpoint, with forerun[torch]"
        )
    embedding = header.tensors.get("token_embd.weight")
    config: dict[str, Any] = {ours: meta.get(theirs) for ours, theirs in _KEYS.items()}
    config |= {ours: meta[key] for ours, key in _OPTIONAL_KEYS.items() if meta.get(key) is not None}
    if not config["head_dim"] and (norm := header.tensors.get("blk.0.attn_q_norm.weight")):
        config["head_dim"] = norm.shape[0]
    config |= {
        "model_type": _FAMILIES[architecture],
        "vocab_size": embedding and embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": any(name.endswith("attn_output.bias") for name in header.tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "sliding_window": meta.get("attention.sliding_window"),
        "use_bidirectional_attention": meta.get("attention.causal") is False,
        "rope_scaling": _rope(header, meta),
    }
    hidden = check_integer("embedding_length", config["hidden_size"], 1)
    heads = check_integer("attention.head_count", config["num_attention_heads"], 1)
    head_dim = check_integer("the size of a head", config["head_dim"] or hidden // heads, 1)
    rotary_dim = check_integer(
        "rope.dimension_count", meta.get("rope.dimension_count", head_dim), 1
    )
    if rotary_dim != head_dim and architecture in _NO_PARTIAL_ROPE:
        raise refuse("rope.dimension_count", f"{head_dim}, the size of a head", rotary_dim)
    config["partial_rotary_factor"] = (rotary_dim + 0.5) / head_dim  # read_rope rounds down
    config |= family_keys(architecture, meta, header.tensors, config)
    if architecture == "gemma4-assistant":
        return {
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": meta.get("embedding_length_out"),
            "tie_word_embeddings": config["tie_word_embeddings"],
            "text_config": config,
        }
    return config


def _rope(header: Header, meta: dict[str, Any]) -> dict[str, Any]:
    def divisors(name: str) -> list[float] | None:
        stored = header.tensors.get(f"{name}.weight")
        if stored is None or len(stored.shape) > 1 or stored.shape[0] > 4096:
            return None
        values: list[float] = read_floats(stored).tolist()
        return values

    rope = {ours: meta[theirs] for ours, theirs in _ROPE_KEYS.items() if theirs in meta}
    # A factor without a type is linear, and the oldest files have another name for it.
    if factor := rope.get("factor", meta.get("rope.scale_linear")):
        rope = {"rope_type": "linear", "factor": factor} | rope
    if rope.get("rope_type") == "none" or (rope.get("rope_type") == "linear" and not factor):
        rope = {}
    # Llama 3's scaling is recorded only as its divisors, which are the same for any context.
    if long := divisors("rope_factors_long") or divisors("rope_freqs"):
        rope |= {
            "long_factor": long,
            "short_factor": divisors("rope_factors_short") or long,
            "attention_factor": meta.get("rope.scaling.attn_factor", 1),
        }
    return rope


def sampling_config(header: Header) -> dict[str, Any]:
    found = {
        ours: header.metadata.get(f"general.sampling.{k}") for ours, k in _SAMPLING_KEYS.items()
    }
    found["do_sample"] = any(value is not None for value in found.values())
    for key in ("penalty_repeat", "xtc_probability", "mirostat"):
        found[key] = header.metadata.get(f"general.sampling.{key}")
    return found | {"suppress_tokens": header.metadata.get("tokenizer.ggml.suppress_tokens")}
