"""EAGLE-3 heads, as SpecForge and speculators store them: their sizes, taps and tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from forerun.errors import Unsupported
from forerun.models.spec import ModelSpec, read_spec
from forerun.utils.checks import check_integer, refuse
from forerun.weights.layout import Layout, Precision
from forerun.weights.safetensors_reader import layer_modules

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
# Beside a head that Forerun has trained: the tokens that are worth scoring in any text.
FREQUENT = "frequent_tokens.json"
SPECULATORS_PREFIX, SPECFORGE_PREFIX = "layers.0", "midlayer"

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_MOST_TAPS, _MAX_DIMENSION = 16, 1 << 24


@dataclass(frozen=True)
class HeadSpec(ModelSpec):
    outputs: int  # the tokens that it can guess
    taps: tuple[int, ...]  # the target's layers whose inputs it reads
    target_hidden: int
    tap_norms: tuple[str, ...]  # roles: none, one over all the taps, or one for each
    norm_before_residual: bool
    norm_output: bool

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Attention reads an embedding and a state side by side."""
        return {
            role: (outputs, 2 * inputs if role in ("query", "key", "value") else inputs)
            for role, (outputs, inputs) in super().matrices.items()
        }


class HeadLayout(Layout):
    spec: HeadSpec

    def __init__(self, spec: HeadSpec, precision: Precision) -> None:
        super().__init__(spec, precision)

    def _add_tables(self) -> None:
        spec = self.spec
        width = len(spec.taps) * spec.target_hidden
        for role in spec.tap_norms:
            self._add(role, (width // len(spec.tap_norms),))
        self._add("fuse", (spec.hidden, width), self.precision.tables)
        self._add("head", (spec.outputs, spec.hidden), self.precision.tables)
        self.bytes_per_pass = self.size
        self._add("embedding", (spec.vocabulary, spec.hidden), self.precision.tables)


def tensor_names(spec: HeadSpec, prefix: str) -> dict[str, str]:
    whole = {"embedding": "embed_tokens", "final_norm": "norm", "head": "lm_head", "fuse": "fc"}
    layer = {role: f"{prefix}.{module}" for role, module in layer_modules(spec).items()}
    return whole | {role: role for role in spec.tap_norms} | layer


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
    if plain.layers > 1:
        raise Unsupported("more than one layer")
    for part in (config, config.get("eagle_config")):
        if isinstance(part, dict) and part.get("use_aux_hidden_state") is False:
            raise Unsupported("reading only the target's last state")

    def size(key: str, default: int) -> int:
        value = default if config.get(key) is None else config[key]
        return check_integer(key, value, 1, _MAX_DIMENSION)

    def flag(key: str) -> bool:
        if not isinstance(value := config.get(key) or False, bool):
            raise refuse(key, "true or false", value)
        return value

    taps = _taps(config) or usual_taps(target_layers)
    each = tuple(f"fc_norm.{tap}" for tap in range(len(taps)) if flag("fc_norm"))
    if each and flag("norm_before_fc"):
        raise Unsupported("fc_norm together with norm_before_fc")
    values = {field.name: getattr(plain, field.name) for field in fields(plain)}
    norms = {**plain.family.norms, "state_norm": "hidden_norm"}
    values |= {"family": replace(plain.family, norms=norms), "tied_embedding": False}
    if inner.get("layer_types") == ["sliding_attention"]:  # whatever the family
        values["windows"] = (
            check_integer("sliding_window", inner.get("sliding_window", 0), 1, _MAX_DIMENSION),
        )
    return HeadSpec(
        **values,
        outputs=size("draft_vocab_size", plain.vocabulary),
        taps=taps,
        target_hidden=size("target_hidden_size", plain.hidden),
        tap_norms=("input_norm",) if flag("norm_before_fc") else each,
        norm_before_residual=flag("norm_before_residual"),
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
