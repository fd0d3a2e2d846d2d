"""What a pass costs on this machine, kept current from the passes that are run anyway."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

# How sharply a pass turns from memory-bound to compute-bound. Fitted on Zen 2.
_KNEE = 3
# Of the experts that rows would add if they chose at random, the share expected at first.
NOVELTY = 0.7
# Sizes up to this each learn their own deviation from the curve, such as a tile's edge.
_SIZES = 64

# Variances, of logarithms: of one timing, and of the drift from one pass to the next.
_NOISE = 0.08**2
_COMMON_DRIFT = 0.012**2
_OWN_DRIFT = 0.012**2
_MOST_DOUBT = 0.5**2
# A hiccup counts as no more than this many standard deviations.
_OUTLIER = 2.5
_DEVIATION_RATE = 0.1
# In larger passes a tile's edge is small beside the noise, which would make rows look free.
_UNEVEN_ROWS = 6
# Deviations fade, or a size that once looked bad would never be tried again.
_DEVIATION_MEMORY = 0.997
# Where rows are padded: what Python spends on a real one, and the most that a hiccup counts for.
_HOST_ROW_SECONDS, _MOST_SURPRISE = 10e-6, 1.5


class CostModel(Protocol):
    """Predicts a pass's time from its rows and the cached tokens that it reads."""

    def seconds(self, rows: int, kv_tokens: int = 0) -> float: ...

    def table(self, fewest: int, count: int, kv_tokens: int) -> NDArray[np.float64]:
        """Seconds for `count` sizes from `fewest` rows up. More rows never cost less."""

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None: ...


class Sparsity(NamedTuple):
    """How a mixture of experts reads more of its weights for more rows."""

    chosen: float  # the share of the experts that one row takes
    unread: float  # the bytes of the others, over those that one row reads

    def growth(self, rows: NDArray[np.int64] | int) -> Any:
        """The bytes beyond one row's, over those, if all rows chose at random."""
        return self.unread * (1 - (1 - self.chosen) ** (rows - 1))


DENSE = Sparsity(1, 0)


class CostCurve:
    """A `CostModel` for a backend that computes just the rows that it is given.

    A pass takes the longer of streaming the weights and computing its rows, blended at the knee.
    A Kalman filter tracks those two times, so a pass of any size says something about all sizes.
    With experts it also tracks how much of the `sparsity`'s growth comes true, since neighbouring
    tokens choose alike. `kv_share` is one cached token's bytes over the weights' bytes.
    """

    def __init__(
        self, one_row_seconds: float, kv_share: float = 0.0, sparsity: Sparsity = DENSE
    ) -> None:
        self._kv_share, self._sparsity = kv_share, sparsity
        self._logs = np.log([one_row_seconds, one_row_seconds / 4, NOVELTY])
        self._covariance = np.diag([0.2**2, 1.0, 0.3**2])
        self._last_rows = 0
        self._deviations = np.zeros(_SIZES + 2)

    def seconds(self, rows: int, kv_tokens: int = 0) -> float:
        return float(self.table(rows, 1, kv_tokens)[0])

    def table(self, fewest: int, count: int, kv_tokens: int) -> NDArray[np.float64]:
        rows = np.arange(fewest, fewest + count)
        one_row, row, novelty = np.exp(self._logs)
        streaming = one_row
        if self._sparsity.unread:
            streaming *= 1 + novelty * self._sparsity.growth(rows)
        weights = (streaming**_KNEE + (row * rows) ** _KNEE) ** (1 / _KNEE)
        seconds = weights + one_row * self._kv_share * kv_tokens
        deviations = self._deviations[np.minimum(rows, _SIZES + 1)]
        return np.maximum.accumulate(seconds * np.exp(deviations))

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None:
        surprise = math.log(max(seconds, 1e-9) / self.seconds(rows, kv_tokens))
        one_row, row, novelty = np.exp(self._logs).tolist()
        more = novelty * self._sparsity.growth(rows)
        streaming_share = 1 / (1 + (row * rows / (one_row * (1 + more))) ** _KNEE)
        slopes = np.array(
            [streaming_share, 1 - streaming_share, streaming_share * more / (1 + more)]
        )
        self._covariance[:2, :2] += _COMMON_DRIFT
        # While one of them goes unobserved, doubt about it must not grow without end.
        if self._covariance[:2, :2].trace() < _MOST_DOUBT:
            self._covariance[:2, :2] += _OWN_DRIFT * np.eye(2)
        self._covariance[2, 2] += _OWN_DRIFT * (self._covariance[2, 2] < _MOST_DOUBT)
        pull = self._covariance @ slopes
        variance = float(slopes @ pull) + _NOISE
        limit = _OUTLIER * math.sqrt(variance)
        surprise = min(max(surprise, -limit), limit)
        self._logs += pull * (surprise / variance)
        self._covariance -= np.outer(pull, pull / variance)
        self._deviations *= _DEVIATION_MEMORY
        # A surprise at an unchanged size is the machine's drift, and says nothing of the size.
        changed, self._last_rows = rows != self._last_rows, rows
        if changed and rows <= _SIZES:
            rate = _DEVIATION_RATE * min(_UNEVEN_ROWS / rows, 1) ** 2
            self._deviations[rows] += rate * surprise * _NOISE / variance


class PaddedCosts:
    """A `CostModel` for a backend that pads each pass to one of a few sizes.

    The sizes keep the proportions that were measured, and drift together. Within a size, a row
    costs only the host's work on it.
    """

    def __init__(self, seconds_by_size: Mapping[int, float], kv_share: float) -> None:
        self._sizes, self._seconds = list(seconds_by_size), list(seconds_by_size.values())
        self._token_seconds = self._seconds[0] * kv_share

    def seconds(self, rows: int, kv_tokens: int = 0) -> float:
        return float(self.table(rows, 1, kv_tokens)[0])

    def table(self, fewest: int, count: int, kv_tokens: int) -> NDArray[np.float64]:
        rows = np.arange(fewest, fewest + count)
        indexes = np.minimum(np.searchsorted(self._sizes, rows), len(self._sizes) - 1)
        beyond = np.maximum(rows / self._sizes[-1], 1)
        weights = np.maximum.accumulate(self._seconds)[indexes] * beyond
        seconds: NDArray[np.float64] = weights + _HOST_ROW_SECONDS * rows
        return seconds + self._token_seconds * kv_tokens

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None:
        surprise = seconds / self.seconds(rows, kv_tokens)
        factor = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE) ** _DEVIATION_RATE
        self._seconds = [one * factor for one in self._seconds]
