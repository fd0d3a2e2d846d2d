"""Checked access to the keys of a transformers config."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import Unsupported
from forerun.models.rope import Rope, read_rope
from forerun.utils.checks import check_integer, check_number, refuse

MAX_DIMENSION = 1 << 24
MAX_LAYERS = 1024
FULL, SLIDING = "full_attention", "sliding_attention"
# The keys that per_layer_config may override.
_LAYER_KEYS = ("head_dim", "num_key_value_heads", "intermediate_size")


class ConfigReader:
    """A config with checked getters. Null counts as absent, and a bad value raises InputError."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers", highest=MAX_LAYERS))

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._config.get(key) is None else self._config[key]

    def size(self, key: str, default: int | None = None, highest: int = MAX_DIMENSION) -> int:
        """A positive integer."""
        return check_integer(key, self.get(key, default), 1, highest)

    def number(self, key: str, default: float, lowest: float, highest: float) -> float:
        return check_number(key, self.get(key, default), lowest, highest)

    def count(self, key: str, highest: int = MAX_DIMENSION) -> int:
        """A non-negative integer, which defaults to 0."""
        return check_integer(key, self.get(key, 0), 0, highest)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.get(key, False), bool):
            raise refuse(key, "true or false", value)
        return value

    def indexes(self, key: str) -> list[int] | None:
        if not isinstance(values := self.get(key), list | None):
            raise refuse(key, "a list of layers", values)
        return values and [check_integer(f"a layer in {key}", index, 0) for index in values]

    def with_overrides(self, overrides: Mapping[str, Any]) -> "ConfigReader":
        return ConfigReader({**self._config, **overrides})

    def per_layer_configs(self) -> list["ConfigReader"]:
        """A config for each layer, with the overrides from `per_layer_config` applied."""
        given = self.get("per_layer_config", {})
        if not isinstance(given, dict) or not all(
            key.isdecimal() and len(key) < 9 and isinstance(sizes, dict)
            for key, sizes in given.items()
        ):
            raise refuse("per_layer_config", "an object of objects, by layer", given)
        if unknown := [key for sizes in given.values() for key in sizes if key not in _LAYER_KEYS]:
            raise Unsupported(f"{unknown[0]!r:.40} in per_layer_config")
        by_layer = {int(key): sizes for key, sizes in given.items()}
        return [self.with_overrides(by_layer.get(layer, {})) for layer in self.layers]

    def layers_of_type(self, kind: str) -> list[bool] | None:
        """For each layer, True for `kind` and False for full attention. None if not listed."""
        listed = self._per_layer_list("layer_types")
        if unknown := [layer_type for layer_type in listed or () if layer_type not in (FULL, kind)]:
            raise Unsupported(f"the layer type {unknown[0]!r:.40}")
        return listed and [layer_type == kind for layer_type in listed]

    def listed_sliding(self) -> list[bool] | None:
        return self.layers_of_type(SLIDING)

    def require_full_attention(self, not_full: list[bool]) -> list[bool]:
        """Returns `not_full`, but raises Unsupported if no layer has full attention.

        The prefix cache and the memory budget count in KV pages, so some layer must use them.
        """
        if all(not_full):
            raise Unsupported("a model with no layer of full attention")
        return not_full

    def uses_rope(self) -> list[bool]:
        """Whether each layer has RoPE. Despite its name, no_rope_layers is 1 where it does."""
        interval = self.size("no_rope_layer_interval", len(self.layers) + 1)
        default = [(layer + 1) % interval for layer in self.layers]
        return list(map(bool, self._per_layer_list("no_rope_layers") or default))

    def rope(self, slides: bool, head_dim: int) -> Rope:
        config = self._config
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        by_kind = isinstance(given, dict) and (FULL in given or SLIDING in given)
        if slides and "rope_local_base_freq" in config:
            config = config | {"rope_theta": config["rope_local_base_freq"]}
            given = given if by_kind else {}
        if by_kind:
            given = given.get(SLIDING if slides else FULL) or {}
        return read_rope(config, given, head_dim)

    def _per_layer_list(self, key: str) -> list[Any] | None:
        values, layers = self.get(key), len(self.layers)
        if values is not None and (not isinstance(values, list) or len(values) < layers):
            raise refuse(key, f"a list for {layers} layers", values)
        return values[:layers] if values else None
