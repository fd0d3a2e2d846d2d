"""The families that the native backend runs, by transformers' model_type."""

from typing import TypeAlias

from forerun.models.families.gemma3 import Gemma3
from forerun.models.families.llama import Llama
from forerun.models.families.mistral import Mistral
from forerun.models.families.phi3 import Phi3
from forerun.models.families.qwen2 import Qwen2
from forerun.models.families.qwen3 import Qwen3
from forerun.models.families.smollm3 import SmolLm3

Family: TypeAlias = Llama
FAMILIES: dict[str, Family] = {
    kind.name: kind() for kind in (Llama, Mistral, Qwen2, Qwen3, Gemma3, Phi3, SmolLm3)
}
