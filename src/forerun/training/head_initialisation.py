"""A draft head's initial weights, computed from the data.

Minutes on a CPU are too few to learn from random weights what least squares gives at once: the
best linear prediction of the target's next final hidden state, from its taps and the next token.
Copying from the text is wired in as well.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.models.eagle3 import DraftHeadSpec
from forerun.training.dataset import Dataset
from forerun.weights.packed.layout import PRECISIONS, DraftHeadLayout

# Whitening adds this fraction of the mean variance to each direction's variance. Magnifying a weak
# direction further is useless, since bf16 and int8 would lose it.
_DAMPING = 0.1
_RIDGE = 0.1  # regularises the least squares, whose inputs are whitened
_LABELS_PER_INPUT = 12  # samples for the least squares, per tapped value of a token
_COPYING_SHARE = 0.34  # the fraction of the attention heads that is wired to copy
_COPYING_SHARPNESS = 1.5  # scales their queries and keys
_COPYING_WEIGHT = 0.8  # scales their output


class Bases(NamedTuple):
    """Matrices that whiten a draft head's inputs and outputs, which eases gradient descent."""

    taps: Tensor  # [inputs, inputs]: whitens the target's taps
    finals: Tensor  # [hidden, hidden]: maps the target's final hidden states to the new basis
    outputs: Tensor  # [vocabulary, hidden]: the target's LM head, in that basis


def unit_rms(rows: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(rows, rows.shape[1:], eps=1e-12)


def token_counts(dataset: Dataset, vocabulary: int) -> Tensor:
    """Each token's expected count by the target's probabilities, which cover more than its text."""
    counts = torch.zeros(vocabulary)
    for index in range(len(dataset)):
        example = dataset[index]
        counts.index_add_(0, example.choices.flatten(), example.chances.flatten())
    return counts


def _on_solver_device(matrix: Tensor) -> Tensor:
    """Moves a matrix from an Apple GPU, which has no solvers, to the CPU."""
    return matrix.cpu() if matrix.is_mps else matrix


def _damped_power(moments: Tensor, power: float) -> Tensor:
    values, vectors = torch.linalg.eigh(_on_solver_device(moments))
    values = values.clamp(min=0) + _DAMPING * values.mean()
    result: Tensor = (vectors * values**power) @ vectors.T
    return result.to(moments.device)


def _whitened(table: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The rows centred and whitened, main axes first, and the matrix that unwhitens them."""
    shares = counts.sqrt() + 0.01
    shares = (shares / shares.sum()).to(table.device)[:, None]
    centred = table - (shares * table).sum(0)
    moments = centred.T @ (shares * centred)
    axes = torch.linalg.eigh(_on_solver_device(moments))[1].flip(1).to(table.device)
    return centred @ (_damped_power(moments, -0.5) @ axes), _damped_power(moments, 0.5) @ axes


def _samples(dataset: Dataset, labels: int, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    """Yields taps, their tokens, the next tokens, and the final hidden states at the latter."""
    for index in range(0, len(dataset), max(sum(dataset.labels) // labels, 1)):
        example = dataset[index]
        usable = example.positions > 0
        positions = example.positions[usable]
        tokens = example.tokens[positions - 1], example.tokens[positions]
        parts = example.taps[positions - 1].float(), *tokens, example.finals[usable].float()
        yield tuple(part.to(device) for part in parts)


def _regress(
    dataset: Dataset, width: int, embedding: Tensor, final_basis: Tensor
) -> tuple[Tensor, Tensor, float]:
    """Returns a basis that whitens the taps, a linear map, and a final hidden state's mean RMS.

    The map is fitted by least squares. From whitened taps and the next token's embedding, it
    predicts the final hidden state at that token, and the embedding of the token before.
    """
    device, hidden = embedding.device, embedding.shape[1]
    moments = torch.zeros((width + hidden,) * 2, device=device)
    products = torch.zeros((width + hidden, 2 * hidden), device=device)
    rows, size = 0, 0.0
    for taps, previous, tokens, finals in _samples(dataset, _LABELS_PER_INPUT * width, device):
        inputs, finals = torch.cat([taps, embedding[tokens]], 1), finals @ final_basis
        moments.addmm_(inputs.T, inputs)
        products.addmm_(inputs.T, torch.cat([unit_rms(finals), embedding[previous]], 1))
        rows, size = rows + len(inputs), size + float(finals.square().mean(1).sqrt().sum())
    moments, products = moments / rows, products / rows

    scales = (moments.diagonal()[:width] + 1e-12).rsqrt()
    tap_basis = scales[:, None] * _damped_power(
        scales[:, None] * moments[:width, :width] * scales, -0.5
    )
    basis = torch.block_diag(tap_basis, torch.eye(hidden, device=device))
    moments = basis.T @ moments @ basis
    moments.diagonal().add_(_RIDGE)
    solution = torch.linalg.solve(_on_solver_device(moments), _on_solver_device(basis.T @ products))
    return tap_basis, solution.to(device).T, size / rows


def _add_copying(
    weights: dict[str, Tensor],
    spec: DraftHeadSpec,
    taps_to_embedding: Tensor,
    embedding_to_final: Tensor,
) -> dict[str, slice]:
    """Wires induction heads: they find the current token earlier in the text, and copy the next.

    Training would need far more data to learn this. SmolLM2-135M's draft head makes 1.52 tokens a
    pass. Unwired, and with a vocabulary of 12,288, it made 1.28 (on other, shorter answers).

    `taps_to_embedding` maps taps to the embedding of their own token. `embedding_to_final` maps an
    embedding to a final hidden state that picks its token. Returns the rows to freeze, by role.
    """
    hidden, size = spec.hidden, spec.head_dim
    heads = round(spec.attention.heads * _COPYING_SHARE)
    # RoPE barely rotates the later pairs of an attention head, so those pairs can compare tokens.
    unrotated = [
        i
        for i in range(size)
        if spec.attention.rope.frequencies[i % (size // 2)] * spec.attention.window < 1
    ]
    if not heads or not unrotated:
        return {}
    # The hidden state's last values are replaced by the first values of its token's embedding.
    code = slice(hidden - len(unrotated), hidden)
    weights["fuse"][code] = taps_to_embedding[: len(unrotated)]
    weights["0.output"][code] = 0
    eye = torch.eye(2 * hidden, device=taps_to_embedding.device)
    for head in range(heads):
        rows = slice(hidden - (head + 1) * size, hidden - head * size)
        carried = slice(head * size, (head + 1) * size)
        weights["0.query"][rows] = weights["0.key"][rows] = 0
        weights["0.query"][rows][unrotated] = _COPYING_SHARPNESS * eye[: len(unrotated)]
        weights["0.key"][rows][unrotated] = _COPYING_SHARPNESS * eye[hidden:][code]
        weights["0.value"][rows] = eye[carried]
        weights["0.output"][:, rows] = _COPYING_WEIGHT * embedding_to_final[:, carried]
    wired = slice(hidden - heads * size, hidden)
    return {"fuse": code, "0.query": wired, "0.key": wired, "0.value": wired}


def start_operations(spec: DraftHeadSpec) -> float:
    """Estimates the operations in `initial_weights` that do not depend on the amount of data."""
    return 10.0 * ((len(spec.taps) + 1) * spec.hidden) ** 3 + 14 * spec.vocabulary * spec.hidden**2


def initial_weights(
    spec: DraftHeadSpec, dataset: Dataset, embedding: Tensor, outputs: Tensor, counts: Tensor
) -> tuple[dict[str, Tensor], Bases, dict[str, slice]]:
    """Returns the weights by role, the whitening bases, and the rows that are wired to copy."""
    device, hidden, width = embedding.device, spec.hidden, len(spec.taps) * spec.hidden
    # The embedding is rotated at random, so that any few of its values tell tokens apart.
    rotation = torch.linalg.qr(torch.randn(hidden, hidden))[0].to(device)
    embedding = unit_rms(_whitened(embedding, counts)[0] @ rotation)
    outputs, final_basis = _whitened(outputs, counts)
    tap_basis, solution, size = _regress(dataset, width, embedding, final_basis)

    weights = {
        role: torch.randn(tensor.shape, device=device) * tensor.shape[1] ** -0.5
        if len(tensor.shape) > 1
        else torch.ones(tensor.shape, device=device)
        for role, tensor in DraftHeadLayout(spec, PRECISIONS["bf16"]).tensors.items()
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
    embedding_to_final = unit_rms(outputs).T @ embedding / len(embedding)
    wired = _add_copying(weights, spec, solution[hidden:, :width], embedding_to_final)
    return weights, Bases(tap_basis, final_basis, outputs * size), wired
