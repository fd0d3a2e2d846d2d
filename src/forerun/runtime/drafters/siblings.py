"""The small model of each family, which `--draft auto` adds."""

from typing import NamedTuple

from forerun.runtime.model import Model

# A drafter that is not this much smaller costs about what it saves.
_LEAST_RATIO = 2.4


class Sibling(NamedTuple):
    """A small model, and the shapes of the targets that it can draft for."""

    families: tuple[str, ...]
    vocabularies: tuple[int, ...]
    parameters: float
    chat: str
    base: str


# Matched by shape, not by name, so that fine-tunes, local copies and GGUF files have one too.
# Mistral and Phi-3 have no small model with their tokenizer.
SIBLINGS = [
    Sibling(
        ("llama",),
        (49152,),
        135e6,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-135M",
    ),
    Sibling(
        ("llama", "smollm3"),
        (128256,),
        1236e6,
        "meta-llama/Llama-3.2-1B-Instruct",
        "meta-llama/Llama-3.2-1B",
    ),
    Sibling(("qwen2",), (151936, 152064), 494e6, "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B"),
    Sibling(("qwen3",), (151936,), 596e6, "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base"),
    Sibling(
        ("gemma3_text",), (262144, 262208), 268e6, "google/gemma-3-270m-it", "google/gemma-3-270m"
    ),
]


def sibling_of(model: Model) -> str | None:
    if model.not_native:
        return None
    spec = model.spec
    for sibling in SIBLINGS:
        related = spec.family.name in sibling.families and spec.vocabulary in sibling.vocabularies
        if related and spec.parameters_a_pass >= _LEAST_RATIO * sibling.parameters:
            return sibling.chat if model.encoder.template else sibling.base
    return None
