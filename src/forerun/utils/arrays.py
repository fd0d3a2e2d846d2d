"""The record that carries prompt chunks, plain decoding, chains and trees alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
# One row of float32: a numpy array, or a torch tensor if it lies on a GPU.
Logits: TypeAlias = Any


class TokenTree(NamedTuple):
    """Tokens that continue a text. A parent is an earlier index, or -1 for the text itself."""

    tokens: Sequence[int]
    parents: Sequence[int]

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "TokenTree":
        return cls(tokens, range(-1, len(tokens) - 1))
