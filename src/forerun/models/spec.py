"""From a checkpoint's config to a description of the model, layer by layer."""

import math
from dataclasses import dataclass
from typing import Any

from forerun.errors import Unsupported
from forerun.models.config_reader import ConfigReader
from forerun.models.families import FAMILIES, Family
from forerun.models.layers import Layer


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model that the native forward pass needs, except its weights."""

    family: Family
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    context: int
    norm_epsilon: float
    embedding_scale: float
    tied_embedding: bool

    @property
    def head_dim(self) -> int:
        """Of the first layer."""
        return self.layers[0].mixer.head_dim

    @property
    def parameters_a_pass(self) -> int:
        shapes = (shape for layer in self.layers for shape in layer.matrices.values())
        return sum(map(math.prod, shapes)) + self.vocabulary * self.hidden


def read_spec(config: dict[str, Any]) -> ModelSpec:
    """Raises Unsupported for what is not native, and InputError for what makes no sense."""
    if config.get("model_type") == "gemma3" and isinstance(config.get("text_config"), dict):
        config = config["text_config"] | {"model_type": "gemma3_text"}
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise Unsupported(f"the architecture {config.get('model_type')!r:.60}")
    reader = ConfigReader({**family.defaults, **config})
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if reader.get(key):
            raise Unsupported(key)
    layers, hidden = family.layers(reader), reader.size("hidden_size")
    return ModelSpec(
        family=family,
        vocabulary=reader.size("vocab_size"),
        hidden=hidden,
        layers=layers,
        context=reader.size("max_position_embeddings", 2048),
        norm_epsilon=reader.number("rms_norm_eps", 1e-6, 0, 1),
        embedding_scale=hidden**0.5 if family.scales_embedding else 1,
        tied_embedding=reader.flag("tie_word_embeddings"),
    )
