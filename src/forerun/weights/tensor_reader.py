"""What packing needs from a model's files, whatever their format."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.models.spec import ModelSpec
from forerun.utils.arrays import Floats
from forerun.weights.layout import Layout, Tensor


class TensorReader(Protocol):
    """Reads a layout's tensors out of a checkpoint's files."""

    def check(self, layout: Layout) -> None:
        """Raises unless the files hold these tensors."""

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats: ...

    def blocks(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8] | None:
        """The same rows as stored, if they are quantised in the tensor's very format."""

    def fault(self, tensor: Tensor, problem: str) -> ModelError: ...


class Place(NamedTuple):
    """A tensor of a file, of which a role may be only some rows."""

    name: str
    shape: tuple[int, ...]
    first_row: int


def locate(tensor: Tensor, spec: ModelSpec, names: Mapping[str, str]) -> Place:
    """`names` has a file format's name for each role, with {} for the layer.

    Roles that share a name lie in one tensor, in the order of the layer's matrices.
    """
    if tensor.role in names:
        return Place(f"{names[tensor.role]}.weight", tensor.shape, 0)
    if (owner := tensor.role.removesuffix(".bias")) in names:
        return Place(f"{names[owner]}.bias", tensor.shape, 0)
    layer, role, *bias = tensor.role.split(".")
    name = f"{names[role].format(layer)}.{'bias' if bias else 'weight'}"
    matrices = spec.layers[int(layer)].matrices
    if role not in matrices:
        return Place(name, tensor.shape, 0)
    fellows = [other for other in matrices if names[other] == names[role]]
    rows = [matrices[other][0] for other in fellows]
    return Place(name, (sum(rows), *tensor.shape[1:]), sum(rows[: fellows.index(role)]))
