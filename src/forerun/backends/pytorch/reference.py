"""Reference logits from transformers' own attention, against which Forerun's is checked."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.masking_utils import eager_mask

_NAME = "forerun_reference"


@torch.no_grad()
def reference_logits(network: Any, tokens: Sequence[int]) -> torch.Tensor:
    network.set_attn_implementation(_NAME)
    try:
        logits: torch.Tensor = network(torch.tensor([tokens], device=network.device)).logits
    finally:
        network.set_attn_implementation("eager")
    return logits[0].float()


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *rest: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The model's eager attention in fp32. At 16 bits, Qwen2's biases overflow its scores."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    attended, _ = eager(module, query.float(), key.float(), value.float(), *rest, **options)
    return attended.to(query.dtype), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, eager_mask)
