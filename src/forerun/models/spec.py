"""From a checkpoint's config to a description of the model, layer by layer."""

from dataclasses import dataclass, replace
from typing import Any

from forerun.errors import Unsupported
from forerun.models.config_reader import ConfigReader
from forerun.models.families import FAMILIES, Family
from forerun.models.families.llama import Scales
from forerun.models.layers import Attention, Experts, Layer
from forerun.models.streams import FINAL_GATE, StreamGate

_WRAPPED = {family.wrapper: name for name, family in reversed(FAMILIES.items()) if family.wrapper}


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
    own_drafter: Layer | None  # what it would be like, if the files have it

    @property
    def attention(self) -> Attention:
        """Of the first layer that has any."""
        return self.attentions[0]

    @property
    def attentions(self) -> list[Attention]:
        return [one.mixer for one in self.layers if isinstance(one.mixer, Attention)]

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def experts(self) -> Experts | None:
        """Those of all layers are alike."""
        blocks = (layer.feed_forward for layer in self.layers)
        return next((block for block in blocks if isinstance(block, Experts)), None)

    @property
    def final_gate(self) -> StreamGate | None:
        """It takes the place of the final norm."""
        gates = self.layers[0].gates
        return replace(gates[0], name=FINAL_GATE) if gates else None

    @property
    def parameters_a_pass(self) -> int:
        """For one token."""
        in_layers = sum(layer.parameters_a_token for layer in self.layers)
        return in_layers + self.vocabulary * self.hidden

    def with_quantised_kv(self) -> "ModelSpec":
        layers = (
            replace(one, mixer=replace(one.mixer, quantises_kv=True))
            if isinstance(one.mixer, Attention)
            else one
            for one in self.layers
        )
        return replace(self, layers=tuple(layers))


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """That of the text model, if this one also sees images."""
    name, text = _WRAPPED.get(str(config.get("model_type"))), config.get("text_config")
    if not name or not isinstance(text, dict):
        return config
    if config["model_type"] == "mistral3":  # it wraps several kinds
        name = str(text.get("model_type", name))
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") is True else {}
    return text | tied | {"model_type": name}


def family_reader(config: dict[str, Any]) -> tuple[Family, ConfigReader]:
    config = text_config(config)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the architecture {config.get('model_type')!r:.60}")
    reader = ConfigReader({**family.defaults, **config})
    for key in family.lacks:
        if reader.get(key):
            raise Unsupported(key)
    return family, reader


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """Raises Unsupported for what is not native, and InputError for what makes no sense."""
    family, reader = family_reader(config)
    return spec_with(family, reader, family.layers(reader))


def spec_with(family: Family, reader: ConfigReader, layers: tuple[Layer, ...]) -> ModelSpec:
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
