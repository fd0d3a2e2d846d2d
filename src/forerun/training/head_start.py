"""A head's first weights, worked out from the data.

Minutes on a CPU are too few to find from random weights what least squares gives at once: the
best linear guess of the target's next final state, from its taps and the next token.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.models.head import HeadLayout, HeadSpec
from forerun.models.layout import PRECISIONS
from forerun.training.examples import Shelf

# Whitening magnifies no direction beyond this share of the mean variance, since bf16 and int8
# would then lose it.
_DAMPING = 0.1
_RIDGE = 0.1
_LABELS_AN_INPUT = 12
# Queries start equal to keys, so that each token attends to itself, this sharply.
_SHARPNESS = 1.0


class Bases(NamedTuple):
    """The head works on whitened values, which gradient descent finds far easier."""

    taps: Tensor  # [inputs, inputs], from the target's raw taps
    finals: Tensor  # [hidden, hidden], from the target's final states
    outputs: Tensor  # [vocabulary, hidden]: the target's output matrix, for such finals


def unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(rows, rows.shape[1:], eps=1e-12)


def token_counts(shelf: Shelf, vocabulary: int) -> Tensor:
    """Expected counts by the target's own chances, which see more tokens than its text does."""
    counts = torch.zeros(vocabulary)
    for index in range(len(shelf)):
        example = shelf[index]
        counts.index_add_(0, example.choices.flatten(), example.chances.flatten())
    return counts


def _solvable(matrix: Tensor) -> Tensor:
    """Apple's GPUs have no solvers."""
    return matrix.cpu() if matrix.is_mps else matrix


def _root(moments: Tensor, power: float) -> Tensor:
    values, vectors = torch.linalg.eigh(_solvable(moments))
    values = values.clamp(min=0) + _DAMPING * values.mean()
    root: Tensor = (vectors * values**power) @ vectors.T
    return root.to(moments.device)


def _whitened(table: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows centred and whitened, and the matrix that undoes the whitening."""
    shares = counts.sqrt() + 0.01
    shares = (shares / shares.sum()).to(table.device)[:, None]
    centred = table - (shares * table).sum(0)
    moments = centred.T @ (shares * centred)
    return centred @ _root(moments, -0.5), _root(moments, 0.5)


def _samples(shelf: Shelf, labels: int, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Taps, the tokens after them, and the final states at those tokens."""
    for index in range(0, len(shelf), max(sum(shelf.labels) // labels, 1)):
        example = shelf[index]
        usable = example.positions > 0
        places = example.positions[usable]
        parts = (
            example.taps[places - 1].float(),
            example.tokens[places],
            example.finals[usable].float(),
        )
        yield tuple(part.to(device) for part in parts)


def first_weights(
    spec: HeadSpec, shelf: Shelf, embedding: Tensor, outputs: Tensor, counts: Tensor
) -> tuple[dict[str, Tensor], Bases]:
    device, hidden, width = embedding.device, spec.hidden, len(spec.taps) * spec.hidden
    embedding = unit(_whitened(embedding, counts)[0])
    outputs, final_basis = _whitened(outputs, counts)

    moments = torch.zeros((width + hidden,) * 2, device=device)
    products = torch.zeros((width + hidden, hidden), device=device)
    rows, size = 0, 0.0
    for taps, tokens, finals in _samples(shelf, _LABELS_AN_INPUT * width, device):
        inputs, finals = torch.cat([taps, embedding[tokens]], 1), finals @ final_basis
        moments.addmm_(inputs.T, inputs)
        products.addmm_(inputs.T, unit(finals))
        rows, size = rows + len(inputs), size + float(finals.square().mean(1).sqrt().sum())
    moments, products = moments / rows, products / rows

    scales = (moments.diagonal()[:width] + 1e-12).rsqrt()
    tap_basis = scales[:, None] * _root(scales[:, None] * moments[:width, :width] * scales, -0.5)
    basis = torch.block_diag(tap_basis, torch.eye(hidden, device=device))
    moments = basis.T @ moments @ basis
    moments.diagonal().add_(_RIDGE)
    solution = torch.linalg.solve(_solvable(moments), _solvable(basis.T @ products)).to(device).T

    weights = {
        role: torch.randn(tensor.shape, device=device) * tensor.shape[1] ** -0.5
        if len(tensor.shape) > 1
        else torch.ones(tensor.shape, device=device)
        for role, tensor in HeadLayout(spec, PRECISIONS["bf16"]).tensors.items()
        if role not in ("embedding", "head")
    }
    # The embedding reaches the residual only through attention, whose values start as just that.
    weights["0.query"] *= _SHARPNESS
    weights["0.key"] = weights["0.query"].clone()
    weights["0.value"] = torch.eye(hidden, 2 * hidden, device=device)
    weights["0.down"].zero_()
    weights["fuse"], weights["0.output"] = (part.contiguous() for part in solution.split(width, 1))
    weights["embedding"] = embedding
    return weights, Bases(tap_basis, final_basis, outputs * (size / rows))
