"""The families that the native backend runs, by transformers' model_type."""

from typing import TypeAlias

from forerun.models.families.gemma3 import Gemma3
from forerun.models.families.gemma4 import Gemma4, Gemma4Unified
from forerun.models.families.gpt_oss import GptOss
from forerun.models.families.granite import Granite, GraniteMoe
from forerun.models.families.lfm2 import Lfm2, Lfm2Moe
from forerun.models.families.llama import Llama
from forerun.models.families.mistral import Ministral3, Mistral
from forerun.models.families.mixtral import Mixtral
from forerun.models.families.phi3 import Phi3
from forerun.models.families.qwen2 import Qwen2
from forerun.models.families.qwen3 import Qwen3
from forerun.models.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from forerun.models.families.qwen3_moe import Qwen3Moe
from forerun.models.families.qwen4 import Qwen4, Qwen4Exp, Qwen4Moe
from forerun.models.families.smollm3 import SmolLm3

Family: TypeAlias = Llama
FAMILIES: dict[str, Family] = {
    kind.name: kind()
    for kind in (
        *(Mistral, Ministral3, Mixtral),
        *(Llama, Phi3, SmolLm3, Granite, GraniteMoe, GptOss, Lfm2, Lfm2Moe),
        *(Qwen2, Qwen3, Qwen3Moe, Qwen3Next, Qwen35, Qwen35Moe, Qwen4, Qwen4Moe, Qwen4Exp),
        *(Gemma3, Gemma4, Gemma4Unified),
    )
}
