"""From a checkpoint's config to the numbers that the forward pass needs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerun.checks import check_integer, check_number, refuse
from forerun.errors import InputError, ModelError
from forerun.models.source import CONFIG, Source

_MAX_DIMENSION = 1 << 24
_MAX_LAYERS = 1024
_MAX_HEAD_DIM = 4096


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    tied_embedding: bool
    attention_bias: bool
    mlp_bias: bool


def read_spec(source: Source) -> ModelSpec:
    config = source.json(CONFIG, required=True)
    try:
        _check_supported(config)
        return _spec(config)
    except InputError as error:
        raise ModelError(f"{source.name}, {CONFIG}: {error}") from None


def _check_supported(config: dict[str, Any]) -> None:
    if config.get("model_type") != "llama":
        raise InputError(
            f"the architecture {config.get('model_type')!r} is not supported; "
            "use a Llama-architecture model"
        )
    if config.get("quantization_config"):
        raise InputError("quantised checkpoints are not supported; use the original weights")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise refuse("hidden_act", "silu", config["hidden_act"])


def _setting(config: dict[str, Any], key: str, default: Any = None) -> Any:
    return default if config.get(key) is None else config[key]


def _spec(config: dict[str, Any]) -> ModelSpec:
    def size(key: str, default: int | None = None, highest: int = _MAX_DIMENSION) -> int:
        return check_integer(key, _setting(config, key, default), 1, highest)

    def flag(key: str) -> bool:
        value = _setting(config, key, False)
        if not isinstance(value, bool):
            raise refuse(key, "true or false", value)
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads", highest=_MAX_HEAD_DIM)
    kv_heads = size("num_key_value_heads", heads)
    head_dim = size("head_dim", hidden // heads, _MAX_HEAD_DIM)
    if heads % kv_heads:
        raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
    if head_dim % 2:
        raise refuse("head_dim", "even", head_dim)
    return ModelSpec(
        vocabulary=size("vocab_size"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        layers=size("num_hidden_layers", highest=_MAX_LAYERS),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=size("max_position_embeddings", 2048),
        norm_epsilon=check_number("rms_norm_eps", _setting(config, "rms_norm_eps", 1e-6), 0, 1),
        rope_frequencies=_rope_frequencies(config, head_dim),
        tied_embedding=flag("tie_word_embeddings"),
        attention_bias=flag("attention_bias"),
        mlp_bias=flag("mlp_bias"),
    )


def _rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise refuse("the RoPE settings", "an object", given)
    rope = config | given

    def number(key: str, default: float | None = None) -> float:
        return check_number(key, _setting(rope, key, default), 1e-3, 1e15)

    if number("partial_rotary_factor", 1) != 1:
        raise refuse("partial_rotary_factor", "1", rope["partial_rotary_factor"])
    frequencies = number("rope_theta", 10000) ** -(np.arange(0, head_dim, 2) / head_dim)
    match given.get("rope_type", given.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= number("factor")
        case "llama3":
            low, high = number("low_freq_factor"), number("high_freq_factor")
            if high <= low:
                raise refuse("high_freq_factor", "above low_freq_factor", high)
            turns = number("original_max_position_embeddings") * frequencies / (2 * math.pi)
            scaled = np.clip((high - turns) / (high - low), 0, 1)
            frequencies *= 1 - scaled + scaled / number("factor")
        case other:
            raise refuse("the RoPE scaling", "default, linear or llama3", other)
    return tuple(frequencies.tolist())
