"""Top-k, top-p and min-p, each as a minimum score, so tied tokens stay or go together."""

import math

import numpy as np

from forerun.utils.arrays import Floats


def floor_of(scores: Floats, top_k: int, top_p: float, min_p: float) -> float:
    """The lowest score that survives. Scores are log-probabilities, shifted so the best is 0."""
    floor = -math.inf
    if 0 < top_k < len(scores):
        floor = float(np.partition(scores, -top_k)[-top_k])
        scores = scores[scores >= floor]
    if top_p < 1:
        floor = max(floor, _nucleus_floor(scores, top_p))
    return max(floor, math.log(min_p)) if min_p > 0 else floor


def _nucleus_floor(scores: Floats, top_p: float) -> float:
    weights = np.exp(scores)
    total = float(weights.sum(dtype=np.float64))
    # Tokens below this weight cannot add up to the excluded mass, so only the rest need sorting.
    heavy = np.sort(scores[weights >= (1 - top_p) * total / len(scores)])[::-1]
    reached = np.searchsorted(np.exp(heavy).cumsum(dtype=np.float64), top_p * total)
    return float(heavy[min(int(reached), len(heavy) - 1)])
