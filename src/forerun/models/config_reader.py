"""Checked access to the keys of a transformers config."""

from typing import Any

from forerun.errors import Unsupported
from forerun.models.rope import Rope, read_rope
from forerun.utils.checks import check_integer, check_number, refuse

MAX_DIMENSION = 1 << 24
_MAX_LAYERS = 1024
_FULL, _SLIDING = "full_attention", "sliding_attention"


class ConfigReader:
    """A config in which null is the same as absent. A senseless value is an InputError."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    @property
    def layers(self) -> range:
        return range(self.size("num_hidden_layers", highest=_MAX_LAYERS))

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._config.get(key) is None else self._config[key]

    def size(self, key: str, default: int | None = None, highest: int = MAX_DIMENSION) -> int:
        return check_integer(key, self.get(key, default), 1, highest)

    def number(self, key: str, default: float, lowest: float, highest: float) -> float:
        return check_number(key, self.get(key, default), lowest, highest)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.get(key, False), bool):
            raise refuse(key, "true or false", value)
        return value

    def listed_sliding(self) -> list[bool] | None:
        """Whether each layer has a window, if the config lists its layers' types."""
        listed = self._each_layer("layer_types")
        if others := [kind for kind in listed or () if kind not in (_FULL, _SLIDING)]:
            raise Unsupported(f"the layer type {others[0]!r:.40}")
        return listed and [kind == _SLIDING for kind in listed]

    def turning(self) -> list[bool]:
        """Whether each layer has RoPE. Despite its name, no_rope_layers is 1 where it does."""
        interval = self.size("no_rope_layer_interval", len(self.layers) + 1)
        usual = [(layer + 1) % interval for layer in self.layers]
        return list(map(bool, self._each_layer("no_rope_layers") or usual))

    def rope(self, slides: bool, head_dim: int) -> Rope:
        config = self._config
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        by_kind = isinstance(given, dict) and (_FULL in given or _SLIDING in given)
        if slides and "rope_local_base_freq" in config:
            config = config | {"rope_theta": config["rope_local_base_freq"]}
            given = given if by_kind else {}
        if by_kind:
            given = given.get(_SLIDING if slides else _FULL) or {}
        return read_rope(config, given, head_dim)

    def _each_layer(self, key: str) -> list[Any] | None:
        values, layers = self.get(key), len(self.layers)
        if values is not None and (not isinstance(values, list) or len(values) < layers):
            raise refuse(key, f"a list for {layers} layers", values)
        return values[:layers] if values else None
