"""Finds where each role's weights lie among a file's tensors."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.weights.packed.layout import Tensor


class Source(NamedTuple):
    """A name that a role may have in a file. It has {layer}, and {expert} unless they are stacked.

    Roles that share a name lie in one tensor, in the order of the layer's matrices. They may take
    `turns`: then each has an equal share of its rows in every turn.
    """

    name: str
    turns: int = 1
    transposed: bool = False


# For each role, the alternatives.
Names: TypeAlias = Mapping[str, tuple[Source, ...]]


class TensorSlice(NamedTuple):
    """The rows of a file's tensor that hold one role."""

    name: str
    shape: tuple[int, ...]  # that the whole tensor should have
    first_row: int = 0  # counted through a stack
    run: int = 0  # if the rows come in runs of so many,
    stride: int = 0  # which begin this far apart
    transposed: bool = False  # rows are then the columns of each matrix

    def rows(self, own: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.first_row + (
            own // self.run * self.stride + own % self.run if self.run else own
        )

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether a stored shape is the expected one, apart from dimensions of one."""
        return [size for size in shape if size != 1] == [size for size in self.shape if size != 1]


def interleaved_rows(rows: NDArray[np.int64], head_dim: int) -> NDArray[np.int64]:
    """Where rows of queries or keys lie in a file that keeps each RoPE pair adjacent."""
    return rows - rows % head_dim + rows % (head_dim // 2) * 2 + rows % head_dim // (head_dim // 2)


class Locator:
    """Chooses among a role's names by what is `stored`. If none is, it takes the first."""

    def __init__(self, spec: ModelSpec, names: Names, stored: Container[str] = ()) -> None:
        self._spec, self._names, self._stored = spec, names, stored

    def slice_of(self, tensor: Tensor, expert: int = 0) -> TensorSlice:
        owner = tensor.role.removesuffix(".bias")
        is_bias = owner != tensor.role
        if owner in self._names:
            return TensorSlice(
                self._stored_name(self._source(owner, "").name, is_bias), tensor.shape
            )
        layer, role = owner.split(".")
        source, matrices = self._source(role, layer), self._spec.layers[int(layer)].matrices
        name = self._stored_name(source.name.format(layer=layer, expert=expert), is_bias)
        if role not in matrices:
            return TensorSlice(name, tensor.shape)
        *stack, outputs, inputs = matrices[role]
        stack = [] if "{expert}" in source.name else stack
        fused = [other for other in matrices if self._source(other, layer) == source]
        sizes = [matrices[other][-2] for other in fused]
        total, turns, transposed = sum(sizes), source.turns, source.transposed and not is_bias
        shape = (total,) if is_bias else (inputs, total) if transposed else (total, inputs)
        first = expert * total * bool(stack) + sum(sizes[: fused.index(role)]) // turns
        return TensorSlice(
            name, (*stack, *shape), first, outputs // turns, total // turns, transposed
        )

    def slices_of(self, tensor: Tensor) -> dict[str, TensorSlice]:
        """Every stored tensor that `tensor` is made from, by name."""
        count = tensor.shape[0] if ".expert_" in tensor.role and len(tensor.shape) > 1 else 1
        first, last = self.slice_of(tensor), self.slice_of(tensor, count - 1)
        each = (
            [self.slice_of(tensor, one) for one in range(count)] if first.name != last.name else []
        )
        return {part.name: part for part in (first, *each)}

    def vector(self, tensor: Tensor, read: Callable[[str], Floats]) -> Floats:
        """Reads a norm or a bias. `read` gives a whole stored tensor by name."""
        if not tensor.role.endswith(".bias"):
            return read(self.slice_of(tensor).name).reshape(tensor.shape)
        *stack, outputs = tensor.shape
        slices = [self.slice_of(tensor, expert) for expert in range(stack[0] if stack else 1)]
        whole = {name: read(name).ravel() for name in {part.name for part in slices}}
        parts = [whole[part.name][part.rows(np.arange(outputs))] for part in slices]
        return np.concatenate(parts).reshape(tensor.shape)

    def _source(self, role: str, layer: str) -> Source:
        sources = self._names[role]
        for source in sources if len(sources) > 1 else ():
            if self._stored_name(source.name.format(layer=layer, expert=0), False) in self._stored:
                return source
        return sources[0]

    def _stored_name(self, name: str, is_bias: bool) -> str:
        """Adds .weight or .bias, unless the file has the parameter under its bare name."""
        usual, other = f"{name}.weight", name
        if is_bias:
            usual, other = f"{name}.bias", f"{name.removesuffix('_blocks')}_bias"
        return other if other in self._stored and usual not in self._stored else usual
