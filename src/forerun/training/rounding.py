"""Rounds a model's weights to q4 so that its outputs change least, by the methods of AWQ and GPTQ.

The result lies on q4_0's grid (`native/quantise.h`). A distilled model is packed in that format,
and so loses nothing more.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_GROUP = 32
# An input's weights grow with this power of its mean square, and so are rounded more finely.
_POWER = 0.2
# Where a scale can be undone exactly: in these families, the part that makes each input.
_PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_MAKERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.up_proj": ("mlp.down_proj",),
}
_DAMPING = 0.1  # of a typical input's mean square


@torch.no_grad()
def round_for_q4(decoder: Any, read_texts: Callable[[], object]) -> None:
    """`read_texts` runs the model on text like that which it will meet."""
    moments: dict[nn.Linear, Tensor] = {}

    def note(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2).float()
        # In bf16 the product would not be positive definite. In place, autocast leaves it alone.
        if layer not in moments:
            moments[layer] = rows.new_zeros((layer.in_features, layer.in_features))
        moments[layer].addmm_(rows.T, rows)

    layers = [one for one in decoder.modules() if isinstance(one, nn.Linear)]
    hooks = [one.register_forward_pre_hook(note) for one in layers if one.in_features % _GROUP == 0]
    read_texts()
    for hook in hooks:
        hook.remove()
    for block in decoder.layers if decoder.config.model_type in _PLAIN_FAMILIES else ():
        rebalance(block, moments)
    for layer, moment in moments.items():
        layer.weight.copy_(rounded(layer.weight, moment))


def rebalance(block: Any, moments: dict[nn.Linear, Tensor]) -> None:
    """Shrinks the strong inputs of each matrix and enlarges their weights. No output changes."""
    for name, names in _MAKERS.items():
        maker, readers = block.get_submodule(name), [block.get_submodule(one) for one in names]
        if readers[0] not in moments:
            continue
        squares = moments[readers[0]].diagonal()
        scales = (squares / squares.median()).nan_to_num(1).clamp(1e-2, 1e4) ** _POWER
        if maker.weight.dim() == 1:  # a norm, which is stored in bf16
            scales = (maker.weight / (maker.weight / scales).bfloat16()).nan_to_num(1)
        for weights in maker.parameters():
            weights /= scales.view(-1, *[1] * (weights.dim() - 1))
        for reader in readers:
            reader.weight *= scales
            moments[reader] /= scales * scales[:, None]


def rounded(weights: Tensor, moment: Tensor) -> Tensor:
    """An input at a time, the strongest first. Later ones make up for its error where they can."""
    # Not the mean, since a few inputs are thousands of times as strong as the rest.
    typical = moment.diagonal().median().clamp(min=1e-6 * float(moment.diagonal().max()) + 1e-30)
    order = moment.diagonal().argsort(descending=True)
    moment = moment[order][:, order].double() / typical
    moment.diagonal().add_(_DAMPING)
    spread = torch.linalg.cholesky(torch.linalg.inv(moment), upper=True).float()
    spread /= spread.diagonal().clone()[:, None]

    groups = weights.T.float().unflatten(0, (-1, _GROUP))
    largest = groups.abs().argmax(1, keepdim=True)
    scales = (groups.gather(1, largest) / -8).bfloat16().float().expand_as(groups)
    # The packer finds a scale again from the largest weight, so that has to stay at level -8.
    highest = torch.full_like(groups, 7).scatter_(1, largest, -8)
    columns, scales, highest = (one.flatten(0, 1)[order] for one in (groups, scales, highest))
    inverses, lowest = torch.where(scales == 0, 0, 1 / scales), groups.new_tensor(-8)
    for start in range(0, len(columns), _GROUP):
        stop = start + _GROUP
        errors = torch.empty_like(columns[start:stop])
        for at, error in enumerate(errors, start):
            levels = (columns[at] * inverses[at]).round().clamp(lowest, highest[at])
            torch.sub(columns[at], levels * scales[at], out=error)
            columns[at:stop].addr_(spread[at, at:stop], error, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, errors, alpha=-1)
    return columns[order.argsort()].T
