"""The keys of a config that only some families have, from a GGUF file's metadata."""

import itertools
from collections.abc import Mapping
from typing import Any, TypeAlias

from forerun.errors import InputError
from forerun.models.config_reader import FULL, MAX_LAYERS, SLIDING
from forerun.models.families.qwen3_5 import TILED
from forerun.models.families.qwen4 import MULTIPLIERS, SIZES
from forerun.utils.checks import check_integer, refuse
from forerun.weights.gguf.gguf_reader import read_floats
from forerun.weights.gguf.header import Stored

Keys: TypeAlias = dict[str, Any]

_GEMMA_27B_LAYERS = 62
_STILL = 1e20  # a divisor of RoPE's frequency above this means that the pair does not turn


def family_keys(architecture: str, own: Keys, tensors: Mapping[str, Stored], config: Keys) -> Keys:
    """`own` is the metadata without the architecture's prefix. `config` has the common keys."""
    match architecture:
        case "llama" if own.get("expert_count"):
            return {"model_type": "mixtral"}
        case "mistral3" if not own.get("expert_count"):
            return _mistral3(own, config)
        case "granite" | "granitemoe":
            return _granite(own, config)
        case "qwen3moe":
            return _qwen_experts(tensors, config["num_hidden_layers"])
        case "qwen3next" | "qwen35" | "qwen35moe":
            return _hybrid(own, tensors, config) | {TILED: architecture != "qwen3next"}
        case "qwen4exp":
            return _hybrid(own, tensors, config) | {TILED: True} | _qwen4(own, tensors)
        case "gemma3":
            return _gemma3(own, config)
        case "gemma4" | "gemma4-assistant":
            return _gemma4(own, tensors, config)
        case "gpt-oss":  # the file cannot record this
            return {"rope_scaling": config["rope_scaling"] | {"truncate": False}}
        case "lfm2" | "lfm2moe":
            return _lfm2(own, tensors, config)
    if own.get("expert_count"):
        raise InputError(f"the architecture {architecture!r} is not supported with experts")
    return {}


def _layers(count: Any) -> range:
    return range(check_integer("block_count", count, 1, MAX_LAYERS))


def _each_layer(own: Keys, key: str) -> list[Any]:
    given, count = own.get(key), len(_layers(own.get("block_count")))
    if isinstance(given, list) and len(given) != count:
        raise refuse(key, f"a list for {count} layers", given)
    return given if isinstance(given, list) else [given] * count


def _head_dim(config: Keys) -> int:
    return int(config["head_dim"] or config["hidden_size"] // config["num_attention_heads"])


def _mistral3(own: Keys, config: Keys) -> Keys:
    """The file does not record `mscale`, which is 1 in Mistral's configs."""
    rope = {"mscale": 1, "mscale_all_dim": own.get("rope.scaling.yarn_log_multiplier")}
    rope["llama_4_scaling_beta"] = growth = own.get("attention.temperature_scale")
    kind = "ministral3" if growth else "mistral"
    return {"model_type": kind, "rope_scaling": config["rope_scaling"] | rope}


def _granite(own: Keys, config: Keys) -> Keys:
    if own.get("rope.scaling.finetuned") is False:
        raise InputError("a Granite model without RoPE is not supported; use its safetensors")
    return {
        "embedding_multiplier": own.get("embedding_scale"),
        "residual_multiplier": own.get("residual_scale"),
        "logits_scaling": own.get("logit_scale"),
        "attention_multiplier": own.get("attention.scale") or _head_dim(config) ** -0.5,
    }


def _qwen_experts(tensors: Mapping[str, Stored], count: Any) -> Keys:
    dense = [layer for layer in _layers(count) if f"blk.{layer}.ffn_gate.weight" in tensors]
    return {"norm_topk_prob": True, "mlp_only_layers": dense}


def _hybrid(own: Keys, tensors: Mapping[str, Stored], config: Keys) -> Keys:
    extra = check_integer("nextn_predict_layers", own.get("nextn_predict_layers", 0), 0)
    count = len(_layers(config["num_hidden_layers"])) - extra
    heads = check_integer("ssm.time_step_rank", own.get("ssm.time_step_rank", 0), 1)
    recurrent = own.get("attention.recurrent_layers")
    return _qwen_experts(tensors, count) | {
        "num_hidden_layers": count,
        "full_attention_interval": own.get("full_attention_interval", 4),
        "layer_types": _types(recurrent, "linear_attention")
        if isinstance(recurrent, list)
        else None,
        "linear_num_key_heads": own.get("ssm.group_count"),
        "linear_key_head_dim": own.get("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": check_integer("ssm.inner_size", own.get("ssm.inner_size", 0), 1)
        // heads,
        "linear_conv_kernel_dim": own.get("ssm.conv_kernel"),
    }


def _qwen4(own: Keys, tensors: Mapping[str, Stored]) -> Keys:
    ratios = set(_integers(own, "attention.compress_ratios")) - {0}
    if not ratios:
        raise InputError(
            "attention.compress_ratios holds only zeros, so its converter left the indexer out; "
            "use the safetensors, or convert them with a newer llama.cpp"
        )
    if len(ratios) > 1:
        raise refuse("attention.compress_ratios", "the same for all attention", sorted(ratios))
    keys = {
        "output_gate_type": "sigmoid",  # the file cannot record this
        "hc_count": own.get("hyper_connection.count"),
        "hc_lowrank": own.get("hyper_connection.low_rank"),
        "indexer_n_heads": own.get("attention.indexer.head_count"),
        "indexer_head_dim": own.get("attention.indexer.key_length"),
        "indexer_budget": own.get("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
    }
    if not (table := tensors.get("per_layer_token_embd.weight")):
        return keys
    layers, sizes = _integers(own, "ple.layers"), _integers(own, "ple.head_vocab_sizes")
    if len(layers) > 1:
        raise refuse("ple.layers", "one layer", layers)
    if _integers(own, "ple.head_offsets") != [0, *itertools.accumulate(sizes[:-1])]:
        raise refuse("ple.head_offsets", "the sums of the heads' sizes", own["ple.head_offsets"])
    return keys | {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": table.shape[-1] * len(sizes),
        "ple_conv_kernel_size": own.get("ple.conv_kernel"),
        "ngram_size": own.get("ple.ngram_size"),
        "heads_per_ngram": own.get("ple.heads_per_ngram"),
        "make_ngram_vocab_size_divisible_by": table.shape[0],
        "eos_token_id": own.get("ple.eos_token_id"),
        MULTIPLIERS: _integers(own, "ple.layer_multipliers"),
        SIZES: sizes,
    }


def _integers(own: Keys, key: str) -> list[int]:
    if not isinstance(values := own.get(key), list) or not values:
        raise refuse(key, "a list of integers", values)
    return [check_integer(key, one, 0, (1 << 63) - 1) for one in values]


def _types(flags: list[Any], kind: str) -> list[str]:
    return [kind if flag else FULL for flag in flags]


def _gemma3(own: Keys, config: Keys) -> Keys:
    # The file does not record the scale. Only the largest model's is not the size of a head.
    largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    scalar = config["hidden_size"] / config["num_attention_heads"] if largest else _head_dim(config)
    keys = {
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": own.get("rope.freq_base_swa", own.get("rope.local.freq_base", 1e4)),
    }
    # Either every how many layers one has no window, or for each layer whether it has one.
    if isinstance(pattern := own.get("attention.sliding_window_pattern"), list):
        return keys | {"layer_types": _types(pattern, SLIDING)}
    return keys if pattern is None else keys | {"sliding_window_pattern": pattern}


def _gemma4(own: Keys, tensors: Mapping[str, Stored], config: Keys) -> Keys:
    sliding = _each_layer(own, "attention.sliding_window_pattern")
    kv_heads, widths = (
        _each_layer(own, k) for k in ("attention.head_count_kv", "feed_forward_length")
    )
    narrow = own.get("attention.key_length_swa")
    if own.get("rope.dimension_count_swa", narrow) != narrow:
        raise refuse(
            "rope.dimension_count_swa", "the size of a head", own["rope.dimension_count_swa"]
        )
    divisors = tensors.get("rope_freqs.weight")
    if not divisors or divisors.shape != (_head_dim(config) // 2,):
        raise InputError("the tensor rope_freqs.weight is missing, or has the wrong shape")
    turning = int((read_floats(divisors) < _STILL).sum())
    return {
        "layer_types": _types(sliding, SLIDING),
        "per_layer_config": {
            str(layer): {
                "head_dim": narrow if slides else config["head_dim"],
                "num_key_value_heads": kv_heads[layer],
                "intermediate_size": widths[layer],
            }
            for layer, slides in enumerate(sliding)
        },
        "rope_scaling": {
            SLIDING: {"rope_theta": own.get("rope.freq_base_swa", 1e4), "partial_rotary_factor": 1},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": own.get("rope.freq_base", 1e6),
                "partial_rotary_factor": (turning + 0.25) / divisors.shape[0],
            },
        },
        "num_kv_shared_layers": own.get("attention.shared_kv_layers"),
        "attention_k_eq_v": any(
            f"blk.{layer}.attn_k.weight" in tensors and f"blk.{layer}.attn_v.weight" not in tensors
            for layer in range(len(sliding))
        ),
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(own.get("expert_count")),
        "top_k_experts": own.get("expert_used_count"),
    }


def _lfm2(own: Keys, tensors: Mapping[str, Stored], config: Keys) -> Keys:
    kv_heads = _each_layer(own, "attention.head_count_kv")  # none in a layer that convolves
    return {
        "layer_types": _types([not count for count in kv_heads], "conv"),
        "num_key_value_heads": next(filter(None, kv_heads), None),
        "norm_eps": config.get("rms_norm_eps", 1e-5),
        "conv_L_cache": own.get("shortconv.l_cache"),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in tensors),
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": own.get("leading_dense_block_count", 0),
        "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in tensors),
        "routed_scaling_factor": own.get("expert_weights_scale"),
    }
