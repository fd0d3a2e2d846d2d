"""Dense Qwen3: Qwen2 with a norm on each query and key in place of their biases."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.models.families.llama import Llama
from forerun.models.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    name = "qwen3"
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}
    norms: ClassVar[Mapping[str, str]] = {
        **Llama.norms,
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
    }

    biased = Llama.biased
