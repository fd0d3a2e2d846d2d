"""Rounds a model's weights to q4 so that its outputs change least, by the methods of AWQ and GPTQ.

The result lies on q4_0's grid (`native/quantise.h`). A distilled model is packed in that format,
and so loses nothing more.

SmolLM2-135M's acceptance is 73.1% unrounded, and 69.2% with each weight at its nearest level. It is
70.9% with GPTQ's error compensation, and 71.5% with AWQ's rescaling too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_GROUP = 32  # inputs in a quantisation block
# An input's weights grow with this power of its mean square, and so are rounded more finely.
_RESCALE_POWER = 0.2
# The families in which rescaling an input can be undone exactly, in the module that produces it.
_RESCALABLE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
# Each such module, and the matrices that read its output.
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.up_proj": ("mlp.down_proj",),
}
_DAMPING = 0.1  # as a fraction of the median input's mean square


@torch.no_grad()
def round_for_q4(decoder: Any, calibrate: Callable[[], object]) -> None:
    """Rounds the decoder's matrices in place. `calibrate` runs the model on typical text."""
    moments: dict[nn.Linear, Tensor] = {}

    def record_moments(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2).float()
        # In bf16 the product would not be positive definite. In place, autocast leaves it alone.
        if layer not in moments:
            moments[layer] = rows.new_zeros((layer.in_features, layer.in_features))
        moments[layer].addmm_(rows.T, rows)

    layers = [module for module in decoder.modules() if isinstance(module, nn.Linear)]
    hooks = [
        module.register_forward_pre_hook(record_moments)
        for module in layers
        if module.in_features % _GROUP == 0
    ]
    calibrate()
    for hook in hooks:
        hook.remove()
    if decoder.config.model_type in _RESCALABLE_FAMILIES:
        for decoder_layer in decoder.layers:
            _rescale_inputs(decoder_layer, moments)
    for layer, moment in moments.items():
        layer.weight.copy_(rounded(layer.weight, moment))


def _rescale_inputs(layer: Any, moments: dict[nn.Linear, Tensor]) -> None:
    """AWQ: shrinks each matrix's strong inputs and enlarges their weights. No output changes."""
    for name, names in _READERS.items():
        producer = layer.get_submodule(name)
        readers = [layer.get_submodule(path) for path in names]
        if readers[0] not in moments:
            continue
        squares = moments[readers[0]].diagonal()
        scales = (squares / squares.median()).nan_to_num(1).clamp(1e-2, 1e4) ** _RESCALE_POWER
        if producer.weight.dim() == 1:  # a norm, which is stored in bf16
            scales = (producer.weight / (producer.weight / scales).bfloat16()).nan_to_num(1)
        for weights in producer.parameters():
            weights /= scales.view(-1, *[1] * (weights.dim() - 1))
        for reader in readers:
            reader.weight *= scales
            moments[reader] /= scales * scales[:, None]


def rounded(weights: Tensor, moment: Tensor) -> Tensor:
    """GPTQ: rounds the weights of one input at a time, and later inputs compensate for the error.

    `moment` is the inputs' second-moment matrix. The strongest input goes first: in their own
    order, and damped by their mean square, the acceptance rose only from 69.2% to 69.4%.
    """
    # The median and not the mean, since a few inputs are thousands of times as strong as the rest.
    typical = moment.diagonal().median().clamp(min=1e-6 * float(moment.diagonal().max()) + 1e-30)
    order = moment.diagonal().argsort(descending=True)
    moment = moment[order][:, order].double() / typical
    moment.diagonal().add_(_DAMPING)
    spread = torch.linalg.cholesky(torch.linalg.inv(moment), upper=True).float()
    spread /= spread.diagonal().clone()[:, None]

    groups = weights.T.float().unflatten(0, (-1, _GROUP))
    largest = groups.abs().argmax(1, keepdim=True)
    scales = (groups.gather(1, largest) / -8).bfloat16().float().expand_as(groups)
    # The packer recovers a scale from the largest weight, so that weight has to stay at level -8.
    highest = torch.full_like(groups, 7).scatter_(1, largest, -8)
    columns, scales, highest = (part.flatten(0, 1)[order] for part in (groups, scales, highest))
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
