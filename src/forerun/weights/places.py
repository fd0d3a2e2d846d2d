"""Where in a file's tensors each role lies."""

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


class Place(NamedTuple):
    """A tensor of a file, of which a role may be only some rows."""

    name: str
    shape: tuple[int, ...]  # that it should have
    first_row: int = 0  # counted through a stack
    run: int = 0  # if the rows come in runs of so many,
    stride: int = 0  # which begin this far apart
    transposed: bool = False  # rows are then the columns of each matrix

    def rows(self, own: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.first_row + (
            own // self.run * self.stride + own % self.run if self.run else own
        )

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Formats differ in whether they keep a dimension of one."""
        return [size for size in shape if size != 1] == [size for size in self.shape if size != 1]


class Locator:
    """Chooses among a role's names by what is `stored`. If none is, it takes the first."""

    def __init__(self, spec: ModelSpec, names: Names, stored: Container[str] = ()) -> None:
        self._spec, self._names, self._stored = spec, names, stored

    def place(self, tensor: Tensor, expert: int = 0) -> Place:
        owner = tensor.role.removesuffix(".bias")
        is_bias = owner != tensor.role
        if owner in self._names:
            return Place(self._spelt(self._source(owner, "").name, is_bias), tensor.shape)
        layer, role = owner.split(".")
        source, matrices = self._source(role, layer), self._spec.layers[int(layer)].matrices
        name = self._spelt(source.name.format(layer=layer, expert=expert), is_bias)
        if role not in matrices:
            return Place(name, tensor.shape)
        *stack, outputs, inputs = matrices[role]
        stack = [] if "{expert}" in source.name else stack
        fellows = [other for other in matrices if self._source(other, layer) == source]
        sizes = [matrices[other][-2] for other in fellows]
        total, turns, transposed = sum(sizes), source.turns, source.transposed and not is_bias
        shape = (total,) if is_bias else (inputs, total) if transposed else (total, inputs)
        first = expert * total * bool(stack) + sum(sizes[: fellows.index(role)]) // turns
        return Place(name, (*stack, *shape), first, outputs // turns, total // turns, transposed)

    def places(self, tensor: Tensor) -> dict[str, Place]:
        """Of all that it is made from, by name."""
        count = tensor.shape[0] if ".expert_" in tensor.role and len(tensor.shape) > 1 else 1
        first, last = self.place(tensor), self.place(tensor, count - 1)
        each = [self.place(tensor, one) for one in range(count)] if first.name != last.name else []
        return {place.name: place for place in (first, *each)}

    def vector(self, tensor: Tensor, read: Callable[[str], Floats]) -> Floats:
        """`read` gives a whole tensor."""
        if not tensor.role.endswith(".bias"):
            return read(self.place(tensor).name).reshape(tensor.shape)
        *stack, outputs = tensor.shape
        places = [self.place(tensor, expert) for expert in range(stack[0] if stack else 1)]
        whole = {name: read(name).ravel() for name in {place.name for place in places}}
        parts = [whole[place.name][place.rows(np.arange(outputs))] for place in places]
        return np.concatenate(parts).reshape(tensor.shape)

    def _source(self, role: str, layer: str) -> Source:
        sources = self._names[role]
        for source in sources if len(sources) > 1 else ():
            if self._spelt(source.name.format(layer=layer, expert=0), False) in self._stored:
                return source
        return sources[0]

    def _spelt(self, name: str, is_bias: bool) -> str:
        """A parameter that is no module's weight goes by the bare name."""
        usual, other = f"{name}.weight", name
        if is_bias:
            usual, other = f"{name}.bias", f"{name.removesuffix('_blocks')}_bias"
        return other if other in self._stored and usual not in self._stored else usual
