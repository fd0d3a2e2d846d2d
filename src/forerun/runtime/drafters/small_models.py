"""The published small models that `--draft auto` chooses from."""

from typing import NamedTuple

from forerun.runtime.model import Model


class SmallModel(NamedTuple):
    """A small model, and the shapes of the targets whose tokenizer it has."""

    families: tuple[str, ...]
    vocabularies: tuple[int, ...]
    parameters: float
    layers: int
    chat: str
    base: str

    def name_for(self, target: Model) -> str:
        return self.chat if target.encoder.template else self.base

    def is_sibling_of(self, target: Model) -> bool:
        """Goes by shape, not by name, so that fine-tunes and GGUF files have a sibling too."""
        if target.not_native:
            return False
        spec = target.spec
        return spec.family.name in self.families and spec.vocabulary in self.vocabularies


# The draft model for any target: it is open, and the smallest that guesses well.
GENERAL = SmallModel(
    ("llama",),
    (49152,),
    135e6,
    30,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-135M",
)
SMALL_MODELS = [
    GENERAL,
    SmallModel(
        ("llama", "smollm3"),
        (128256,),
        1236e6,
        16,
        "meta-llama/Llama-3.2-1B-Instruct",
        "meta-llama/Llama-3.2-1B",
    ),
    SmallModel(
        ("qwen2",), (151936, 152064), 494e6, 24, "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B"
    ),
    SmallModel(
        ("qwen3", "qwen3_moe", "qwen3_next"),
        (151936,),
        596e6,
        28,
        "Qwen/Qwen3-0.6B",
        "Qwen/Qwen3-0.6B-Base",
    ),
    SmallModel(
        ("gemma3_text",),
        (262144, 262208),
        268e6,
        18,
        "google/gemma-3-270m-it",
        "google/gemma-3-270m",
    ),
]
