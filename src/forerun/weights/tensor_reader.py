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
        """Raises unless the files hold these tensors."""

    def rows(self, tensor: Tensor, start: int, end: int) -> Floats:
        """Rows count through a stack, and never span two of its matrices. A vector comes whole."""

    def blocks(self, tensor: Tensor, start: int, end: int) -> NDArray[np.uint8] | None:
        """The same rows as stored, if they are quantised in the tensor's very format."""

    def holds(self, tensor: Tensor) -> bool: ...

    def fault(self, tensor: Tensor, problem: str) -> ModelError: ...
