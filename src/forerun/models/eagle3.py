"""EAGLE-3 heads, as the configs of SpecForge and speculators describe them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from forerun.errors import Unsupported
from forerun.models.config_reader import MAX_DIMENSION
from forerun.models.spec import ModelSpec, read_spec
from forerun.utils.checks import check_integer, refuse

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_MOST_TAPS = 16


@dataclass(frozen=True)
class HeadSpec(ModelSpec):
    """The description of a head: one layer that guesses from the target's hidden states."""

    outputs: int  # the tokens that it can guess
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    target_hidden: int
    tap_norms: tuple[str, ...]  # roles: none, one over all the taps, or one for each
    norm_output: bool  # whether a step hands on its state after the final norm


def is_head(config: Mapping[str, Any]) -> bool:
    named = "eagle" in str(config.get("architectures")).lower()
    return named or "draft_vocab_size" in config or "speculators_model_type" in config


def usual_taps(layers: int) -> tuple[int, ...]:
    return tuple(min(max(tap, 0), layers - 1) for tap in (2, layers // 2, layers - 3))


def read_head_spec(config: Mapping[str, Any], target_layers: int) -> HeadSpec:
    """Raises Unsupported for what cannot be run, and InputError for what makes no sense."""
    if (kind := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise Unsupported(f"the speculator {kind!r:.40}")
    inner = config.get("transformer_layer_config", config)
    if not isinstance(inner, dict):
        raise refuse("transformer_layer_config", "an object", inner)
    inner = {"model_type": "llama" if inner is config else "qwen3", **inner}
    if inner["model_type"] not in _FAMILIES:
        raise Unsupported(f"the layer type {inner['model_type']!r:.40}")
    plain = read_spec(inner)
    if len(plain.layers) > 1:
        raise Unsupported("more than one layer")
    for part in (config, config.get("eagle_config")):
        if isinstance(part, dict) and part.get("use_aux_hidden_state") is False:
            raise Unsupported("reading only the target's last state")

    def size(key: str, default: int) -> int:
        value = default if config.get(key) is None else config[key]
        return check_integer(key, value, 1, MAX_DIMENSION)

    def flag(key: str) -> bool:
        if not isinstance(value := config.get(key) or False, bool):
            raise refuse(key, "true or false", value)
        return value

    taps = _taps(config) or usual_taps(target_layers)
    each = tuple(f"fc_norm.{tap}" for tap in range(len(taps)) if flag("fc_norm"))
    if each and flag("norm_before_fc"):
        raise Unsupported("fc_norm together with norm_before_fc")
    [layer] = plain.layers
    mixer = replace(
        plain.attention, reads_state=True, norm_before_residual=flag("norm_before_residual")
    )
    if inner.get("layer_types") == ["sliding_attention"]:  # whatever the family
        window = check_integer("sliding_window", inner.get("sliding_window", 0), 1, MAX_DIMENSION)
        mixer = replace(mixer, window=window)
    values = {field.name: getattr(plain, field.name) for field in fields(plain)}
    values |= {"layers": (replace(layer, mixer=mixer),), "tied_embedding": False}
    return HeadSpec(
        **values,
        outputs=size("draft_vocab_size", plain.vocabulary),
        taps=taps,
        target_hidden=size("target_hidden_size", plain.hidden),
        tap_norms=("input_norm",) if flag("norm_before_fc") else each,
        norm_output=flag("norm_output"),
    )


def _taps(config: Mapping[str, Any]) -> tuple[int, ...]:
    """SpecForge names a tap by the layer that it comes out of, and speculators by the next."""
    taps, shift = config.get(TAPS_KEY), 0
    if taps is None and isinstance(config.get("eagle_config"), dict):
        taps, shift = config["eagle_config"].get(TAPS_KEY), 1
    if taps is not None and not (isinstance(taps, list) and len(taps) <= _MOST_TAPS):
        raise refuse(TAPS_KEY, f"a list of up to {_MOST_TAPS} layers", taps)
    return tuple(check_integer(f"a layer in {TAPS_KEY}", tap, 0) + shift for tap in taps or ())
