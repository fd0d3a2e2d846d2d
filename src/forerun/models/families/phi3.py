"""Phi-3: fused tensors, and a window on every layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import Llama


class Phi3(Llama):
    name = "phi3"
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj"),
        **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
    }

    def sliding(self, config: ConfigReader) -> list[bool]:
        return [True for _ in config.layers]
