"""EAGLE-3 draft heads, as the configs of SpecForge and speculators describe them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from forerun.errors import Unsupported
from forerun.models.config_reader import MAX_DIMENSION
from forerun.models.spec import ModelSpec, read_spec
from forerun.utils.checks import check_integer, refuse

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_MAX_TAPS = 16  # target layers whose hidden states are read


@dataclass(frozen=True)
class DraftHeadSpec(ModelSpec):
    """The description of a draft head: one layer that drafts from the target's hidden states."""

    outputs: int  # the size of the draft vocabulary
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    target_hidden: int
    tap_norms: tuple[str, ...]  # roles: none, one over all the taps, or one for each
    norm_output: bool  # whether the next step gets the hidden state after the final norm


def is_draft_head(config: Mapping[str, Any]) -> bool:
    named = "eagle" in str(config.get("architectures")).lower()
    return named or "draft_vocab_size" in config or "speculators_model_type" in config


def default_taps(layers: int) -> tuple[int, ...]:
    return tuple(min(max(tap, 0), layers - 1) for tap in (2, layers // 2, layers - 3))


def read_draft_head_spec(config: Mapping[str, Any], target_layers: int) -> DraftHeadSpec:
    """Raises Unsupported for a feature that cannot be run, and InputError for a bad value."""
    if (kind := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise Unsupported(f"the speculator {kind!r:.40}")
    inner = config.get("transformer_layer_config", config)
    if not isinstance(inner, dict):
        raise refuse("transformer_layer_config", "an object", inner)
    inner = {"model_type": "llama" if inner is config else "qwen3", **inner}
    if inner["model_type"] not in _FAMILIES:
        raise Unsupported(f"the layer type {inner['model_type']!r:.40}")
    base = read_spec(inner)
    if len(base.layers) > 1:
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

    # A head that names the layer after the last reads the last one's output before the final norm.
    taps = tuple(tap + (tap >= target_layers) for tap in _taps(config))
    taps = taps or default_taps(target_layers)
    per_tap_norms = tuple(f"fc_norm.{tap}" for tap in range(len(taps)) if flag("fc_norm"))
    if per_tap_norms and flag("norm_before_fc"):
        raise Unsupported("fc_norm together with norm_before_fc")
    [layer] = base.layers
    mixer = replace(
        base.attention, reads_state=True, norm_before_residual=flag("norm_before_residual")
    )
    if inner.get("layer_types") == ["sliding_attention"]:  # whatever the family
        window = check_integer("sliding_window", inner.get("sliding_window", 0), 1, MAX_DIMENSION)
        mixer = replace(mixer, window=window)
    values = {field.name: getattr(base, field.name) for field in fields(base)}
    values |= {"layers": (replace(layer, mixer=mixer),), "tied_embedding": False}
    return DraftHeadSpec(
        **values,
        outputs=size("draft_vocab_size", base.vocabulary),
        taps=taps,
        target_hidden=size("target_hidden_size", base.hidden),
        tap_norms=("input_norm",) if flag("norm_before_fc") else per_tap_norms,
        norm_output=flag("norm_output"),
    )


def _taps(config: Mapping[str, Any]) -> tuple[int, ...]:
    """The layers whose inputs are read. SpecForge numbers by output, so its taps get +1."""
    taps, shift = config.get(TAPS_KEY), 0
    if taps is None and isinstance(config.get("eagle_config"), dict):
        taps, shift = config["eagle_config"].get(TAPS_KEY), 1
    if taps is not None and not (isinstance(taps, list) and len(taps) <= _MAX_TAPS):
        raise refuse(TAPS_KEY, f"a list of up to {_MAX_TAPS} layers", taps)
    return tuple(check_integer(f"a layer in {TAPS_KEY}", tap, 0) + shift for tap in taps or ())
