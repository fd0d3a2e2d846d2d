"""The operations on a row of logits that is a numpy array."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.sampling.filters import floor_of
from forerun.utils.arrays import Floats, Logits


class OnHost:
    def beside(self, row: Logits, values: NDArray[Any]) -> Any:
        """The values, where they can index or change the row."""
        return values

    def copy(self, row: Logits) -> Logits:
        return row.copy()

    def where(self, condition: Any, yes: Any, no: Any) -> Logits:
        return np.where(condition, yes, no)

    def widened(self, row: Logits, width: int) -> Logits:
        return np.pad(row, (0, width - len(row)), constant_values=-np.inf)

    def floor(self, scores: Logits, top_k: int, top_p: float, min_p: float) -> float:
        return floor_of(scores, top_k, top_p, min_p)

    def top_k(self, scores: Logits, count: int, key: int | None = None) -> list[tuple[int, float]]:
        """Best first, leaving out any of minus infinity. With a key, its Gumbel noise is added."""
        return _native.top_k(scores, count, key)

    def log_total(self, logits: Logits, best: float) -> float:
        return best + math.log(np.exp(logits - best).sum(dtype=np.float64))

    def fetched(self, row: Logits) -> Floats:
        return np.asarray(row)
