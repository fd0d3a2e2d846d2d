"""A GGUF file's metadata as transformers' config would have it."""

from typing import Any

from forerun.errors import InputError
from forerun.utils.checks import check_integer, refuse
from forerun.weights.gguf.gguf_reader import read_bytes, to_floats
from forerun.weights.gguf.header import Header

_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "phi3", "smollm3")}
_FAMILIES["gemma3"] = "gemma3_text"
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
}
_ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_GEMMA_27B_LAYERS = 62


def model_config(header: Header) -> dict[str, Any]:
    architecture = str(header.metadata.get("general.architecture"))
    own = {key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}
    if architecture not in _FAMILIES or own.get("expert_count"):
        experts = " with experts" if own.get("expert_count") else ""
        raise InputError(
            f"the architecture {architecture!r:.60}{experts} is not supported in GGUF, where "
            f"{', '.join(_FAMILIES)} are; try its safetensors checkpoint, with forerun[torch]"
        )
    embedding = header.tensors.get("token_embd.weight")
    config: dict[str, Any] = {ours: own.get(theirs) for ours, theirs in _KEYS.items()}
    config |= {ours: own[key] for ours, key in _OPTIONAL_KEYS.items() if own.get(key) is not None}
    if not config["head_dim"] and (norm := header.tensors.get("blk.0.attn_q_norm.weight")):
        config["head_dim"] = norm.shape[0]
    config |= {
        "model_type": _FAMILIES[architecture],
        "vocab_size": embedding and embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "sliding_window": own.get("attention.sliding_window"),
        "use_bidirectional_attention": own.get("attention.causal") is False,
        "rope_scaling": _rope(header, own),
    }
    hidden = check_integer("embedding_length", config["hidden_size"], 1)
    heads = check_integer("attention.head_count", config["num_attention_heads"], 1)
    head_dim = check_integer("the size of a head", config["head_dim"] or hidden // heads, 1)
    turning = check_integer("rope.dimension_count", own.get("rope.dimension_count", head_dim), 1)
    if turning != head_dim and architecture in ("llama", "smollm3"):
        raise refuse("rope.dimension_count", f"{head_dim}, the size of a head", turning)
    config["partial_rotary_factor"] = (turning + 0.5) / head_dim  # it is rounded down
    if architecture == "gemma3":
        # The file does not record this. Only the largest model's is not the size of a head.
        largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
        config["query_pre_attn_scalar"] = hidden / heads if largest else head_dim
        config["rope_local_base_freq"] = own.get(
            "rope.freq_base_swa", own.get("rope.local.freq_base", 1e4)
        )
        config |= _window_pattern(own.get("attention.sliding_window_pattern"))
    return config


def _window_pattern(given: object) -> dict[str, Any]:
    """Either every how many layers one has no window, or for each layer whether it has one."""
    if isinstance(given, list):
        return {"layer_types": ["sliding_attention" if has else "full_attention" for has in given]}
    return {} if given is None else {"sliding_window_pattern": given}


def _rope(header: Header, own: dict[str, Any]) -> dict[str, Any]:
    def divisors(name: str) -> list[float] | None:
        stored = header.tensors.get(f"{name}.weight")
        if stored is None or len(stored.shape) > 1 or stored.shape[0] > 4096:
            return None
        values: list[float] = to_floats(stored, read_bytes(stored, 0, 1))[0].tolist()
        return values

    rope = {ours: own[theirs] for ours, theirs in _ROPE_KEYS.items() if theirs in own}
    # A factor without a type is linear, and the oldest files have another name for it.
    if factor := rope.get("factor", own.get("rope.scale_linear")):
        rope = {"rope_type": "linear", "factor": factor} | rope
    if rope.get("rope_type") == "none" or (rope.get("rope_type") == "linear" and not factor):
        rope = {}
    # Llama 3's scaling is recorded only as its divisors, which are the same for any context.
    if long := divisors("rope_factors_long") or divisors("rope_freqs"):
        rope |= {
            "long_factor": long,
            "short_factor": divisors("rope_factors_short") or long,
            "attention_factor": own.get("rope.scaling.attn_factor", 1),
        }
    return rope


def sampling_config(header: Header) -> dict[str, Any]:
    found = {
        ours: header.metadata.get(f"general.sampling.{k}") for ours, k in _SAMPLING_KEYS.items()
    }
    return found | {"do_sample": any(value is not None for value in found.values())}
