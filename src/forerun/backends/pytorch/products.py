"""Speeds up CPU matrix products of a few rows, by choosing the order of their operands.

With the rows on the left, as `Linear` has them, MKL on Zen 3 took five times as long for four rows
as for one; with the weights on the left, one and a half times. Libraries differ, so both orders are
timed.
"""

import time
from collections.abc import Callable

import torch
from torch.nn import Linear

_TRIAL_ROWS = 4  # in each timed product
_TRIAL_LAYERS = 14  # `Linear` modules that are timed


class _WeightsFirst(Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _weights_first(self, input)


def _weights_first(layer: Linear, values: torch.Tensor) -> torch.Tensor:
    product = (layer.weight @ values.reshape(-1, layer.in_features).T).T.contiguous()
    product = product if layer.bias is None else product + layer.bias
    return product.reshape(*values.shape[:-1], -1)


def choose_products(network: torch.nn.Module) -> None:
    """Times both orders, and switches every `Linear` to weights-first if that is faster."""
    layers = [module for module in network.modules() if type(module) is Linear]

    def seconds(product: Callable[[Linear, torch.Tensor], torch.Tensor]) -> float:
        started = time.perf_counter()
        for layer in layers[:_TRIAL_LAYERS]:
            product(layer, layer.weight.new_ones((1, _TRIAL_ROWS, layer.in_features)))
        return time.perf_counter() - started

    usual, swapped = zip(
        *((seconds(Linear.forward), seconds(_weights_first)) for _ in range(3)), strict=True
    )
    if min(swapped) < min(usual):
        for layer in layers:
            layer.__class__ = _WeightsFirst
