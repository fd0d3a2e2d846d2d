"""Detects, from the config alone, models that no backend can run."""

import re
from collections.abc import Mapping
from typing import Any

from forerun.errors import ModelError

ENCODER_ADVICE = (
    "and Forerun runs no encoder; use a causal model, such as an instruct model, or for "
    "embeddings Qwen/Qwen3-Embedding-0.6B"
)
_ENCODER = re.compile("bert|electra|mpnet|clip|siglip|^vit|wav2vec")
_OTHER_TASK = re.compile(r"For(MaskedLM|\w*Classification|QuestionAnswering|PreTraining|CTC)$")
_RECURRENT = re.compile("mamba|rwkv|xlstm|^linear_attention$|^conv$")


def check_is_runnable(name: str, config: Mapping[str, Any]) -> None:
    """Raises ModelError if a model that is not native is recurrent, or is no causal LM."""
    architecture, classes, layers = (
        config.get(k) for k in ("model_type", "architectures", "layer_types")
    )
    architecture = str(architecture)[:60]
    classes = [str(class_name)[:200] for class_name in classes] if isinstance(classes, list) else []
    is_encoder = _ENCODER.search(architecture) and not config.get("is_decoder")
    has_other_task = classes and all(map(_OTHER_TASK.search, classes))
    if is_encoder or has_other_task or config.get("is_encoder_decoder"):
        raise not_causal(name, classes[0] if has_other_task else architecture)
    kinds = [architecture, *(layers if isinstance(layers, list) else ())]
    if any(_RECURRENT.search(str(kind)) for kind in kinds):
        raise cannot_roll_back(name, architecture)


def not_causal(name: str, architecture: str) -> ModelError:
    return ModelError(
        f"{name}: the architecture {architecture!r:.60} is not a causal language model, so it "
        "cannot continue a text, " + ENCODER_ADVICE
    )


def cannot_roll_back(name: str, architecture: str) -> ModelError:
    return ModelError(
        f"{name}: the architecture {architecture!r} keeps a state other than an ordinary KV cache, "
        "which cannot be rolled back after a wrong guess; use a model with attention only"
    )
