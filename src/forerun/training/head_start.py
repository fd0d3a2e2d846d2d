"""A head's first weights, worked out from the data.

Minutes on a CPU are too few to find from random weights what least squares gives at once: the
best linear guess of the target's next final state, from its taps and the next token. Copying from
the text is wired in as well.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.models.eagle3 import HeadSpec
from forerun.training.dataset import Dataset
from forerun.weights.packed.layout import PRECISIONS, HeadLayout

# Whitening magnifies no direction beyond this share of the mean variance, since bf16 and int8
# would then lose it.
_DAMPING = 0.1
_RIDGE = 0.1
_LABELS_AN_INPUT = 12
_COPYING_SHARE, _COPYING_SHARPNESS, _COPYING_WEIGHT = 0.34, 1.5, 0.8


class Bases(NamedTuple):
    """The matrices that whiten a head's inputs and outputs, which makes gradient descent easier."""

    taps: Tensor  # [inputs, inputs], from the target's raw taps
    finals: Tensor  # [hidden, hidden], from the target's final states
    outputs: Tensor  # [vocabulary, hidden]: the target's output matrix, for such finals


def unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(rows, rows.shape[1:], eps=1e-12)


def token_counts(dataset: Dataset, vocabulary: int) -> Tensor:
    """Expected counts by the target's own chances, which see more tokens than its text does."""
    counts = torch.zeros(vocabulary)
    for index in range(len(dataset)):
        example = dataset[index]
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
    """The rows centred and whitened, main directions first, and the matrix that undoes that."""
    shares = counts.sqrt() + 0.01
    shares = (shares / shares.sum()).to(table.device)[:, None]
    centred = table - (shares * table).sum(0)
    moments = centred.T @ (shares * centred)
    axes = torch.linalg.eigh(_solvable(moments))[1].flip(1).to(table.device)
    return centred @ (_root(moments, -0.5) @ axes), _root(moments, 0.5) @ axes


def _samples(dataset: Dataset, labels: int, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Taps, their tokens, the next tokens, and the final states at those."""
    for index in range(0, len(dataset), max(sum(dataset.labels) // labels, 1)):
        example = dataset[index]
        usable = example.positions > 0
        places = example.positions[usable]
        tokens = example.tokens[places - 1], example.tokens[places]
        parts = example.taps[places - 1].float(), *tokens, example.finals[usable].float()
        yield tuple(part.to(device) for part in parts)


def _regress(
    dataset: Dataset, width: int, embedding: Tensor, final_basis: Tensor
) -> tuple[Tensor, Tensor, float]:
    """Returns a basis that whitens the taps, a map, and the usual size of a final state.

    The map leads from whitened taps and the next token's embedding to the final state at that
    token, and beside it to the embedding of the token before.
    """
    device, hidden = embedding.device, embedding.shape[1]
    moments = torch.zeros((width + hidden,) * 2, device=device)
    products = torch.zeros((width + hidden, 2 * hidden), device=device)
    rows, size = 0, 0.0
    for taps, before, tokens, finals in _samples(dataset, _LABELS_AN_INPUT * width, device):
        inputs, finals = torch.cat([taps, embedding[tokens]], 1), finals @ final_basis
        moments.addmm_(inputs.T, inputs)
        products.addmm_(inputs.T, torch.cat([unit(finals), embedding[before]], 1))
        rows, size = rows + len(inputs), size + float(finals.square().mean(1).sqrt().sum())
    moments, products = moments / rows, products / rows

    scales = (moments.diagonal()[:width] + 1e-12).rsqrt()
    tap_basis = scales[:, None] * _root(scales[:, None] * moments[:width, :width] * scales, -0.5)
    basis = torch.block_diag(tap_basis, torch.eye(hidden, device=device))
    moments = basis.T @ moments @ basis
    moments.diagonal().add_(_RIDGE)
    solution = torch.linalg.solve(_solvable(moments), _solvable(basis.T @ products))
    return tap_basis, solution.to(device).T, size / rows


def _add_copying(
    weights: dict[str, Tensor], spec: HeadSpec, before: Tensor, back: Tensor
) -> dict[str, slice]:
    """Sets the last heads to find where the present token stood earlier, and say what followed.

    Training would take far more data to find that. `before` leads from taps to the embedding of
    their own token, and `back` from a token's embedding to a final state that picks it.
    Returns the rows that do the finding.
    """
    hidden, size = spec.hidden, spec.head_dim
    heads = round(spec.attention.heads * _COPYING_SHARE)
    # RoPE all but leaves alone the later pairs of a head, so those can compare tokens.
    still = [
        i
        for i in range(size)
        if spec.attention.rope.frequencies[i % (size // 2)] * spec.attention.window < 1
    ]
    if not heads or not still:
        return {}
    # The state's last values give way to the first of its token's embedding.
    code = slice(hidden - len(still), hidden)
    weights["fuse"][code] = before[: len(still)]
    weights["0.output"][code] = 0
    eye = torch.eye(2 * hidden, device=before.device)
    for head in range(heads):
        rows = slice(hidden - (head + 1) * size, hidden - head * size)
        carried = slice(head * size, (head + 1) * size)
        weights["0.query"][rows] = weights["0.key"][rows] = 0
        weights["0.query"][rows][still] = _COPYING_SHARPNESS * eye[: len(still)]
        weights["0.key"][rows][still] = _COPYING_SHARPNESS * eye[hidden:][code]
        weights["0.value"][rows] = eye[carried]
        weights["0.output"][:, rows] = _COPYING_WEIGHT * back[:, carried]
    wired = slice(hidden - heads * size, hidden)
    return {"fuse": code, "0.query": wired, "0.key": wired, "0.value": wired}


def start_operations(spec: HeadSpec) -> float:
    """Those of `first_weights` that do not depend on how much data there is."""
    return 10.0 * ((len(spec.taps) + 1) * spec.hidden) ** 3 + 14 * spec.vocabulary * spec.hidden**2


def first_weights(
    spec: HeadSpec, dataset: Dataset, embedding: Tensor, outputs: Tensor, counts: Tensor
) -> tuple[dict[str, Tensor], Bases, dict[str, slice]]:
    device, hidden, width = embedding.device, spec.hidden, len(spec.taps) * spec.hidden
    # Turned at random, so that any few of its values tell tokens apart.
    turn = torch.linalg.qr(torch.randn(hidden, hidden))[0].to(device)
    embedding = unit(_whitened(embedding, counts)[0] @ turn)
    outputs, final_basis = _whitened(outputs, counts)
    tap_basis, solution, size = _regress(dataset, width, embedding, final_basis)

    weights = {
        role: torch.randn(tensor.shape, device=device) * tensor.shape[1] ** -0.5
        if len(tensor.shape) > 1
        else torch.ones(tensor.shape, device=device)
        for role, tensor in HeadLayout(spec, PRECISIONS["bf16"]).tensors.items()
        if role not in ("embedding", "head")
    }
    # The embedding reaches the residual only through attention. So each token starts by attending
    # to itself, with queries equal to keys, and by passing its embedding on as its value.
    weights["0.key"] = weights["0.query"].clone()
    weights["0.value"] = torch.eye(hidden, 2 * hidden, device=device)
    weights["0.down"].zero_()
    weights["fuse"], weights["0.output"] = (
        p.contiguous() for p in solution[:hidden].split(width, 1)
    )
    weights["embedding"] = embedding
    back = unit(outputs).T @ embedding / len(embedding)
    wired = _add_copying(weights, spec, solution[hidden:, :width], back)
    return weights, Bases(tap_basis, final_basis, outputs * size), wired
