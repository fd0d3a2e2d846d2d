"""From a checkpoint's config to the numbers that the native forward pass needs."""

from dataclasses import dataclass
from typing import Any

from forerun.errors import Unsupported
from forerun.models.families import FAMILIES, Family
from forerun.models.rope import Rope, read_rope
from forerun.utils.checks import check_integer, check_number, refuse

_MAX_DIMENSION = 1 << 24
_MAX_LAYERS = 1024
_MAX_HEAD_DIM = 4096
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    embedding_scale: float
    score_scale: float
    tied_embedding: bool
    biased: tuple[str, ...]  # the roles of a layer's matrices that have a bias
    ropes: tuple[Rope, ...]  # of each layer
    windows: tuple[int, ...]  # of each layer; 0 is none

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """A layer's, by role: outputs and inputs."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "query": (queries, self.hidden),
            "key": (keys, self.hidden),
            "value": (keys, self.hidden),
            "output": (self.hidden, queries),
            "gate": (self.intermediate, self.hidden),
            "up": (self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }

    @property
    def parameters_a_pass(self) -> int:
        layer = sum(outputs * inputs for outputs, inputs in self.matrices.values())
        return self.layers * layer + self.vocabulary * self.hidden


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """Raises Unsupported for what is not native, and InputError for what makes no sense."""
    if config.get("model_type") == "gemma3" and isinstance(config.get("text_config"), dict):
        config = config["text_config"] | {"model_type": "gemma3_text"}
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the architecture {config.get('model_type')!r:.60}")
    reader = _Reader({**family.defaults, **config})
    activation = reader.get("hidden_activation" if family.gelu else "hidden_act")
    if activation not in (None, *(["gelu_pytorch_tanh"] if family.gelu else ["silu", "swish"])):
        raise Unsupported(f"the hidden_act {activation!r:.40}")
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if reader.get(key):
            raise Unsupported(key)
    return reader.spec(family)


class _Reader:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._config.get(key) is None else self._config[key]

    def spec(self, family: Family) -> ModelSpec:
        size, flag = self._size, self._flag
        hidden, heads = size("hidden_size"), size("num_attention_heads", highest=_MAX_HEAD_DIM)
        kv_heads = size("num_key_value_heads", heads)
        head_dim = size("head_dim", hidden // heads, _MAX_HEAD_DIM)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        layers = size("num_hidden_layers", highest=_MAX_LAYERS)
        turning = self._turning(layers)
        kinds = self._kinds(family, turning)
        ropes = {kind: self._rope(kind, head_dim) for kind in set(kinds)}
        return ModelSpec(
            family=family,
            vocabulary=size("vocab_size"),
            hidden=hidden,
            intermediate=size("intermediate_size"),
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            context=size("max_position_embeddings", 2048),
            norm_epsilon=check_number("rms_norm_eps", self.get("rms_norm_eps", 1e-6), 0, 1),
            embedding_scale=hidden**0.5 if family.scales_embedding else 1,
            score_scale=self._score_divisor(head_dim) ** -0.5,
            tied_embedding=flag("tie_word_embeddings"),
            biased=family.always_biased
            or ("query", "key", "value", "output") * flag("attention_bias")
            + ("gate", "up", "down") * flag("mlp_bias"),
            ropes=tuple(ropes[k] if on else Rope() for k, on in zip(kinds, turning, strict=True)),
            windows=tuple(size("sliding_window") if kind == _SLIDING else 0 for kind in kinds),
        )

    def _size(self, key: str, default: int | None = None, highest: int = _MAX_DIMENSION) -> int:
        return check_integer(key, self.get(key, default), 1, highest)

    def _flag(self, key: str) -> bool:
        if not isinstance(value := self.get(key, False), bool):
            raise refuse(key, "true or false", value)
        return value

    def _score_divisor(self, head_dim: int) -> float:
        key = "query_pre_attn_scalar"
        return check_number(key, self.get(key, head_dim), 1e-3, 1e9)

    def _each_layer(self, key: str, layers: int) -> list[Any] | None:
        values = self.get(key)
        if values is not None and (not isinstance(values, list) or len(values) < layers):
            raise refuse(key, f"a list for {layers} layers", values)
        return values[:layers] if values else None

    def _turning(self, layers: int) -> list[bool]:
        """Whether each layer has RoPE. Despite its name, no_rope_layers is 1 where it does."""
        interval = self._size("no_rope_layer_interval", layers + 1)
        usual = [(layer + 1) % interval for layer in range(layers)]
        return list(map(bool, self._each_layer("no_rope_layers", layers) or usual))

    def _kinds(self, family: Family, turning: list[bool]) -> list[str]:
        layers = range(len(turning))
        if not self.get("sliding_window") or family.name == "llama":
            sliding = [False for _ in layers]
        elif family.name in ("mistral", "phi3"):
            sliding = [True for _ in layers]
        elif listed := self._each_layer("layer_types", len(layers)):
            if others := [kind for kind in listed if kind not in (_FULL, _SLIDING)]:
                raise Unsupported(f"the layer type {others[0]!r:.40}")
            return listed
        elif family.name == "gemma3_text":
            sliding = [(layer + 1) % self._size("sliding_window_pattern") > 0 for layer in layers]
        elif family.name == "smollm3":
            sliding = [self._flag("use_sliding_window") and not on for on in turning]
        else:
            first = check_integer("max_window_layers", self.get("max_window_layers"), 0)
            sliding = [self._flag("use_sliding_window") and layer >= first for layer in layers]
        return [_SLIDING if slides else _FULL for slides in sliding]

    def _rope(self, kind: str, head_dim: int) -> Rope:
        config = self._config
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        by_kind = isinstance(given, dict) and (_FULL in given or _SLIDING in given)
        if kind == _SLIDING and "rope_local_base_freq" in config:
            config = config | {"rope_theta": config["rope_local_base_freq"]}
            given = given if by_kind else {}
        return read_rope(config, (given.get(kind) or {}) if by_kind else given, head_dim)
