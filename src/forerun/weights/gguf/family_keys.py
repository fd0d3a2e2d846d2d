"""Derives the config keys that only some families have from a GGUF file's metadata."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

from forerun.errors import InputError
from forerun.models.config_reader import FULL, MAX_LAYERS, SLIDING
from forerun.models.families.qwen3_5 import TILED
from forerun.models.families.qwen4 import MULTIPLIERS, SIZES
from forerun.utils.checks import check_integer, refuse
from forerun.weights.gguf.gguf_reader import read_floats
from forerun.weights.gguf.header import StoredTensor

Keys: TypeAlias = dict[str, Any]

_GEMMA_27B_LAYERS = 62
_MAX_ROTATING_DIVISOR = (
    1e20  # a larger divisor of a RoPE frequency marks a pair that does not rotate
)


def family_keys(
    architecture: str, meta: Keys, tensors: Mapping[str, StoredTensor], config: Keys
) -> Keys:
    """The family's own config keys.

    `meta` is the metadata without the architecture's prefix. `config` has the common keys.
    """
    match architecture:
        case "llama" if meta.get("expert_count"):
            return {"model_type": "mixtral"}
        case "mistral3" if not meta.get("expert_count"):
            return _mistral3(meta, config)
        case "granite" | "granitemoe":
            return _granite(meta, config)
        case "qwen3moe":
            return _qwen_experts(tensors, config["num_hidden_layers"])
        case "qwen3next" | "qwen35" | "qwen35moe":
            return _hybrid(meta, tensors, config) | {TILED: architecture != "qwen3next"}
        case "qwen4exp":
            return _hybrid(meta, tensors, config) | {TILED: True} | _qwen4(meta, tensors)
        case "gemma3":
            return _gemma3(meta, config)
        case "gemma4" | "gemma4-assistant":
            return _gemma4(meta, tensors, config)
        case "gpt-oss":  # the file cannot record this
            return {"rope_scaling": config["rope_scaling"] | {"truncate": False}}
        case "lfm2" | "lfm2moe":
            return _lfm2(meta, tensors, config)
        case "dflash" if not meta.get("expert_count"):
            return _block_drafter(meta, tensors, config)
    if meta.get("expert_count"):
        raise InputError(f"the architecture {architecture!r} is not supported with experts")
    return {}


def _layers(count: Any) -> range:
    return range(check_integer("block_count", count, 1, MAX_LAYERS))


def _per_layer(meta: Keys, key: str) -> list[Any]:
    given, count = meta.get(key), len(_layers(meta.get("block_count")))
    if isinstance(given, list) and len(given) != count:
        raise refuse(key, f"a list for {count} layers", given)
    return given if isinstance(given, list) else [given] * count


def _head_dim(config: Keys) -> int:
    return int(config["head_dim"] or config["hidden_size"] // config["num_attention_heads"])


def _mistral3(meta: Keys, config: Keys) -> Keys:
    """Mistral's keys. The file does not record `mscale`, which is 1 in Mistral's configs."""
    rope = {"mscale": 1, "mscale_all_dim": meta.get("rope.scaling.yarn_log_multiplier")}
    rope["llama_4_scaling_beta"] = growth = meta.get("attention.temperature_scale")
    kind = "ministral3" if growth else "mistral"
    return {"model_type": kind, "rope_scaling": config["rope_scaling"] | rope}


def _granite(meta: Keys, config: Keys) -> Keys:
    if meta.get("rope.scaling.finetuned") is False:
        raise InputError("a Granite model without RoPE is not supported; use its safetensors")
    return {
        "embedding_multiplier": meta.get("embedding_scale"),
        "residual_multiplier": meta.get("residual_scale"),
        "logits_scaling": meta.get("logit_scale"),
        "attention_multiplier": meta.get("attention.scale") or _head_dim(config) ** -0.5,
    }


def _qwen_experts(tensors: Mapping[str, StoredTensor], count: Any) -> Keys:
    dense = [layer for layer in _layers(count) if f"blk.{layer}.ffn_gate.weight" in tensors]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def _hybrid(meta: Keys, tensors: Mapping[str, StoredTensor], config: Keys) -> Keys:
    mtp_layers = check_integer("nextn_predict_layers", meta.get("nextn_predict_layers", 0), 0)
    count = len(_layers(config["num_hidden_layers"])) - mtp_layers
    heads = check_integer("ssm.time_step_rank", meta.get("ssm.time_step_rank", 0), 1)
    recurrent = meta.get("attention.recurrent_layers")
    return _qwen_experts(tensors, count) | {
        "num_hidden_layers": count,
        "full_attention_interval": meta.get("full_attention_interval", 4),
        "layer_types": _layer_types(recurrent, "linear_attention")
        if isinstance(recurrent, list)
        else None,
        "linear_num_key_heads": meta.get("ssm.group_count"),
        "linear_key_head_dim": meta.get("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": check_integer("ssm.inner_size", meta.get("ssm.inner_size", 0), 1)
        // heads,
        "linear_conv_kernel_dim": meta.get("ssm.conv_kernel"),
    }


def _qwen4(meta: Keys, tensors: Mapping[str, StoredTensor]) -> Keys:
    ratios = set(_integers(meta, "attention.compress_ratios")) - {0}
    if not ratios:
        raise InputError(
            "attention.compress_ratios holds only zeros, so its converter left the indexer out; "
            "use the safetensors, or convert them with a newer llama.cpp"
        )
    if len(ratios) > 1:
        raise refuse("attention.compress_ratios", "the same for all attention", sorted(ratios))
    keys = {
        "output_gate_type": "sigmoid",  # the file cannot record this
        "hc_count": meta.get("hyper_connection.count"),
        "hc_lowrank": meta.get("hyper_connection.low_rank"),
        "indexer_n_heads": meta.get("attention.indexer.head_count"),
        "indexer_head_dim": meta.get("attention.indexer.key_length"),
        "indexer_budget": meta.get("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }
    if not (table := tensors.get("per_layer_token_embd.weight")):
        return keys
    layers, sizes = _integers(meta, "ple.layers"), _integers(meta, "ple.head_vocab_sizes")
    if len(layers) > 1:
        raise refuse("ple.layers", "one layer", layers)
    if _integers(meta, "ple.head_offsets") != [0, *itertools.accumulate(sizes[:-1])]:
        raise refuse("ple.head_offsets", "the sums of the heads' sizes", meta["ple.head_offsets"])
    return keys | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": table.shape[-1] * len(sizes),
        "ple_conv_kernel_size": meta.get("ple.conv_kernel"),
        "ngram_size": meta.get("ple.ngram_size"),
        "heads_per_ngram": meta.get("ple.heads_per_ngram"),
        "make_ngram_vocab_size_divisible_by": table.shape[0],
        "eos_token_id": meta.get("ple.eos_token_id"),
        MULTIPLIERS: _integers(meta, "ple.layer_multipliers"),
        SIZES: sizes,
    }


def _integers(meta: Keys, key: str) -> list[int]:
    if not isinstance(values := meta.get(key), list) or not values:
        raise refuse(key, "a list of integers", values)
    return [check_integer(key, value, 0, (1 << 63) - 1) for value in values]


def _layer_types(flags: list[Any], kind: str) -> list[str]:
    return [kind if flag else FULL for flag in flags]


def _gemma3(meta: Keys, config: Keys) -> Keys:
    # The file does not record the scale. It is head_dim in all but the largest model.
    largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    scalar = config["hidden_size"] / config["num_attention_heads"] if largest else _head_dim(config)
    keys = {
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": meta.get(
            "rope.freq_base_swa", meta.get("rope.local.freq_base", 1e4)
        ),
    }
    # The pattern is either the period of full attention, or a sliding flag for each layer.
    if isinstance(pattern := meta.get("attention.sliding_window_pattern"), list):
        return keys | {"layer_types": _layer_types(pattern, SLIDING)}
    return keys if pattern is None else keys | {"sliding_window_pattern": pattern}


def _gemma4(meta: Keys, tensors: Mapping[str, StoredTensor], config: Keys) -> Keys:
    sliding = _per_layer(meta, "attention.sliding_window_pattern")
    kv_heads, widths = (
        _per_layer(meta, k) for k in ("attention.head_count_kv", "feed_forward_length")
    )
    sliding_head_dim = meta.get("attention.key_length_swa")
    if meta.get("rope.dimension_count_swa", sliding_head_dim) != sliding_head_dim:
        raise refuse(
            "rope.dimension_count_swa", "the size of a head", meta["rope.dimension_count_swa"]
        )
    divisors = tensors.get("rope_freqs.weight")
    if not divisors or divisors.shape != (_head_dim(config) // 2,):
        raise InputError("the tensor rope_freqs.weight is missing, or has the wrong shape")
    rotating_pairs = int((read_floats(divisors) < _MAX_ROTATING_DIVISOR).sum())
    return {
        "layer_types": _layer_types(sliding, SLIDING),
        "per_layer_config": {
            str(layer): {
                "head_dim": sliding_head_dim if slides else config["head_dim"],
                "num_key_value_heads": kv_heads[layer],
                "intermediate_size": widths[layer],
            }
            for layer, slides in enumerate(sliding)
        },
        "rope_scaling": {
            SLIDING: {
                "rope_theta": meta.get("rope.freq_base_swa", 1e4),
                "partial_rotary_factor": 1,
            },
            FULL: {
                "rope_type": "proportional",
                "rope_theta": meta.get("rope.freq_base", 1e6),
                "partial_rotary_factor": (rotating_pairs + 0.25) / divisors.shape[0],
            },
        },
        "num_kv_shared_layers": meta.get("attention.shared_kv_layers"),
        "attention_k_eq_v": any(
            f"blk.{layer}.attn_k.weight" in tensors and f"blk.{layer}.attn_v.weight" not in tensors
            for layer in range(len(sliding))
        ),
        "hidden_size_per_layer_input": meta.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(meta.get("expert_count")),
        "top_k_experts": meta.get("expert_used_count"),
    }


def _lfm2(meta: Keys, tensors: Mapping[str, StoredTensor], config: Keys) -> Keys:
    kv_heads = _per_layer(meta, "attention.head_count_kv")  # 0 in a convolution layer
    return {
        "layer_types": _layer_types([not count for count in kv_heads], "conv"),
        "num_key_value_heads": next(filter(None, kv_heads), None),
        "norm_eps": config.get("rms_norm_eps", 1e-5),
        "conv_L_cache": meta.get("shortconv.l_cache"),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in tensors),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": meta.get("leading_dense_block_count", 0),
        "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in tensors),
        "routed_scaling_factor": meta.get("expert_weights_scale"),
    }


def _block_drafter(meta: Keys, tensors: Mapping[str, StoredTensor], config: Keys) -> Keys:
    """The keys of DFlash, DFlash 2 or DSpark, in z-lab's form."""
    if not isinstance(taps := meta.get("target_layers"), list):
        raise refuse("target_layers", "a list of layers", taps)
    for key in ("attention.scale", "attention.value_scale", "hidden_activation"):
        if key in meta:
            raise InputError(f"a block drafter with {key} is not supported in GGUF")
    markov, confidence = (tensors.get(f"{name}.weight") for name in ("markov_w1", "conf_proj"))
    tokens, rank = meta.get("tokenizer.ggml.tokens"), markov.shape[-1] if markov else 0
    second = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
    is_whole = meta.get("rope.dimension_count", _head_dim(config)) == _head_dim(config)
    keys = {key: meta[key] for key in ("block_size", *second) if key in meta} | {
        "architectures": ["DFlash2DraftModel" if "selector_rank" in meta else "DFlashDraftModel"],
        "vocab_size": config["vocab_size"] or (isinstance(tokens, list) and len(tokens)),
        "partial_rotary_factor": None if is_whole else config["partial_rotary_factor"],
        "target_layer_ids": [check_integer("a target layer", tap, 0) - 1 for tap in taps],
        "mask_token_id": meta.get("tokenizer.ggml.mask_token_id"),
        "sample_from_anchor": meta.get("sample_from_anchor", bool(markov)),
        "markov_rank": rank,
        "enable_confidence_head": bool(confidence),
        "confidence_head_with_markov": bool(
            confidence and confidence.shape[-1] > config["hidden_size"]
        ),
        "input_embedding_scale": meta.get("embedding_scale"),
        "output_multiplier": meta.get("logit_scale"),
        "is_causal": meta.get("attention.causal"),
    }
    if config["sliding_window"]:
        sliding = _per_layer(meta, "attention.sliding_window_pattern")
        keys |= {"use_sliding_window": True, "layer_types": _layer_types(sliding, SLIDING)}
    return keys
