"""What packing needs from a model's files, whatever their format."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError
from forerun.utils.arrays import Floats
from forerun.weights.packed.layout import Layout, Tensor


class TensorReader(Protocol):
    """Reads a layout's tensors out of a checkpoint's files."""

    def check(self, layout: Layout) -> None:
        """Raises ModelError unless the files hold the layout's tensors."""

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        """Reads rows as floats. A vector is returned whole.

        Row numbers run through a stack of experts, but a range never spans two of its matrices.
        """

    def quantised_blocks(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8] | None:
        """The same rows as stored, if the file has them quantised in exactly `tensor.format`."""

    def holds(self, tensor: Tensor) -> bool: ...

    def tensor_error(self, tensor: Tensor, problem: str) -> ModelError: ...
