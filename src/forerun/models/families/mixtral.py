"""Mixtral: Mistral with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.models.config_reader import ConfigReader
from forerun.models.families.llama import expert_modules
from forerun.models.families.mistral import Mistral
from forerun.models.layers import (
    FeedForward,
)

_MLP_EXPERTS = expert_modules("mlp.experts", "w1", "w3", "w2")


class Mixtral(Mistral):
    name = "mixtral"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }
    modules: ClassVar[Mapping[str, str | tuple[str, ...]]] = {
        "router": ("block_sparse_moe.gate", "mlp.gate"),
        **{
            role: (*names, *_MLP_EXPERTS[role])
            for role, names in expert_modules("block_sparse_moe.experts", "w1", "w3", "w2").items()
        },
    }

    def feed_forward(self, config: ConfigReader, layer: int) -> FeedForward:
        return self.experts(config, "intermediate_size")
