"""From a checkpoint's config to a description of the model, layer by layer."""

from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import Unsupported
from forerun.models.config_reader import ConfigReader
from forerun.models.families import FAMILIES, Family
from forerun.models.families.llama import Scales
from forerun.models.layers import Attention, Experts, Layer
from forerun.models.streams import FINAL_GATE, StreamGate

# From a multimodal model's model_type to that of its text model.
_TEXT_MODEL_TYPES = {
    family.wrapper: name for name, family in reversed(FAMILIES.items()) if family.wrapper
}


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model that the native forward pass needs, except its weights."""

    family: Family
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    context: int
    norm_epsilon: float
    scales: Scales
    tied_embedding: bool
    own_drafter: Layer | None  # the MTP layer's description; the checkpoint may lack its weights

    @property
    def attention(self) -> Attention:
        """The attention of the first layer that has any."""
        return self.attentions[0]

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def experts(self) -> Experts | None:
        """The mixture of experts, which is the same in every layer that has one."""
        feed_forwards = (layer.feed_forward for layer in self.layers)
        return next((sublayer for sublayer in feed_forwards if isinstance(sublayer, Experts)), None)

    @property
    def final_gate(self) -> StreamGate | None:
        """The gate that replaces the final norm in a model with streams."""
        gates = self.layers[0].gates
        return replace(gates[0], name=FINAL_GATE) if gates else None

    @property
    def active_parameters(self) -> int:
        """The matrix weights that a pass uses for one token, LM head included."""
        in_layers = sum(layer.active_parameters for layer in self.layers)
        return in_layers + self.vocabulary * self.hidden

    def with_quantised_kv(self) -> "ModelSpec":
        layers = (
            replace(layer, mixer=replace(layer.mixer, quantises_kv=True))
            if isinstance(layer.mixer, Attention)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's config, unwrapped if the model is multimodal."""
    name, text = _TEXT_MODEL_TYPES.get(str(config.get("model_type"))), config.get("text_config")
    if not name or not isinstance(text, dict):
        return config
    if config["model_type"] == "mistral3":  # mistral3 wraps several model types
        name = str(text.get("model_type", name))
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") is True else {}
    return text | tied | {"model_type": name}


def family_and_reader(config: dict[str, Any]) -> tuple[Family, ConfigReader]:
    config = text_config(config)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the architecture {config.get('model_type')!r:.60}")
    reader = ConfigReader({**family.defaults, **config})
    for key in family.unsupported_keys:
        if reader.get(key):
            raise Unsupported(key)
    return family, reader


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """Raises Unsupported for what the native backend lacks, and InputError for a bad value."""
    family, reader = family_and_reader(config)
    return build_spec(family, reader, family.layers(reader))


def build_spec(family: Family, reader: ConfigReader, layers: tuple[Layer, ...]) -> ModelSpec:
    tied_key = "tie_word_embeddings" if reader.get("tie_embedding") is None else "tie_embedding"
    return ModelSpec(
        family=family,
        vocabulary=reader.size("vocab_size"),
        hidden=reader.size("hidden_size"),
        layers=layers,
        context=reader.size("max_position_embeddings", 2048),
        norm_epsilon=reader.number(family.epsilon_key, 1e-6, 0, 1),
        scales=family.scales(reader),
        tied_embedding=reader.flag(tied_key),
        own_drafter=family.own_drafter(reader),
    )
