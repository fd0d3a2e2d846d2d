"""What a pass costs on this machine, kept current from the passes that are run anyway.

It is all in plain floats: after a pass has emptied the caches, each call of numpy is slow.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

# How sharply a pass turns from memory-bound to compute-bound. On Zen 3 and Zen 5, 5 to 8 fit.
_KNEE = 5
# Of the experts that rows would add if they chose at random, the share expected at first.
NOVELTY = 0.7
# Of one row's pass. Rows that seemed free would be spent on hopeless guesses, and with the size
# never changing, nothing would correct that.
_LEAST_ROW = 0.012
# Sizes up to this each learn their own deviation from the curve, such as a tile's edge.
_SIZES = 64

# Variances, of logarithms: of one timing, and of the drift from one pass to the next.
_NOISE = 0.08**2
_COMMON_DRIFT = 0.012**2
_OWN_DRIFT = 0.012**2
_MOST_DOUBT = 0.5**2
# A hiccup counts as no more than this many standard deviations.
_OUTLIER = 2.5
# Hiccups only slow a pass down. If one takes less than this share of what was expected, a stall has
# spoilt the whole curve. The filter would mend only a part of it, and rows would stay too dear.
_SPOILT = 0.5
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

    def table(self, fewest: int, count: int, kv_tokens: int) -> Sequence[float]:
        """Seconds for `count` sizes from `fewest` rows up. More rows never cost less."""

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None: ...


class Sparsity(NamedTuple):
    """How a mixture of experts reads more of its weights for more rows."""

    chosen: float  # the share of the experts that one row takes
    unread: float  # the bytes of the others, over those that one row reads

    def growth(self, rows: int) -> float:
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
        self._one_row, self._row, self._novelty = one_row_seconds, one_row_seconds / 4, NOVELTY
        self._covariance = [[0.2**2, 0, 0], [0, 1.0, 0], [0, 0, 0.3**2]]  # of their logarithms
        self._last_rows = 0
        self._deviations, self._fade = [0.0] * (_SIZES + 1), 1.0  # each counts times the fade

    def seconds(self, rows: int, kv_tokens: int = 0) -> float:
        return self.table(rows, 1, kv_tokens)[0]

    def table(self, fewest: int, count: int, kv_tokens: int) -> list[float]:
        one_row, sparsity, least, table = self._one_row, self._sparsity, 0.0, []
        reading = one_row * self._kv_share * kv_tokens
        for rows in range(fewest, fewest + count):
            more = sparsity.unread and self._novelty * sparsity.growth(rows)
            weights = ((one_row * (1 + more)) ** _KNEE + (self._row * rows) ** _KNEE) ** (1 / _KNEE)
            deviation = self._fade * self._deviations[rows] if rows <= _SIZES else 0
            table.append(max(least, (weights + reading) * math.exp(deviation)))
            least = table[-1] + _LEAST_ROW * one_row
        return table

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None:
        share = max(seconds, 1e-9) / self.seconds(rows, kv_tokens)
        knows_rows = self._covariance[1][1] < _MOST_DOUBT
        if share < _SPOILT and (rows == 1 or knows_rows):
            self._one_row, self._row = self._one_row * share, self._row * share
            return
        surprise = math.log(share)
        more = self._novelty * self._sparsity.growth(rows)
        streaming_share = 1 / (1 + (self._row * rows / (self._one_row * (1 + more))) ** _KNEE)
        slopes = streaming_share, 1 - streaming_share, streaming_share * more / (1 + more)
        self._drift()
        pull = [_dot(line, slopes) for line in self._covariance]
        variance = _dot(slopes, pull) + _NOISE
        limit = _OUTLIER * math.sqrt(variance)
        surprise = min(max(surprise, -limit), limit)
        self._one_row *= math.exp(pull[0] * surprise / variance)
        self._row *= math.exp(pull[1] * surprise / variance)
        self._novelty *= math.exp(pull[2] * surprise / variance)
        for line, own in zip(self._covariance, pull, strict=True):
            line[0] -= own * pull[0] / variance
            line[1] -= own * pull[1] / variance
            line[2] -= own * pull[2] / variance
        self._fade *= _DEVIATION_MEMORY
        if self._fade < 0.5:  # long before it could underflow
            self._deviations, self._fade = [one * self._fade for one in self._deviations], 1.0
        # A surprise at an unchanged size is the machine's drift, and says nothing of the size.
        changed, self._last_rows = rows != self._last_rows, rows
        if changed and rows <= _SIZES:
            rate = _DEVIATION_RATE * min(_UNEVEN_ROWS / rows, 1) ** 2
            self._deviations[rows] += rate * surprise * _NOISE / variance / self._fade

    def _drift(self) -> None:
        one_row, row, novelty = self._covariance
        for line in (one_row, row):
            line[0] += _COMMON_DRIFT
            line[1] += _COMMON_DRIFT
        # While one of them goes unobserved, doubt about it must not grow without end.
        if one_row[0] + row[1] < _MOST_DOUBT:
            one_row[0] += _OWN_DRIFT
            row[1] += _OWN_DRIFT
        novelty[2] += _OWN_DRIFT * (novelty[2] < _MOST_DOUBT)


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


class PaddedCosts:
    """A `CostModel` for a backend that pads each pass to one of a few sizes.

    The sizes keep the proportions that were measured, and drift together. Within a size, a row
    costs only the host's work on it.
    """

    def __init__(self, seconds_by_size: Mapping[int, float], kv_share: float) -> None:
        self._sizes, self._seconds = list(seconds_by_size), list(seconds_by_size.values())
        self._token_seconds = self._seconds[0] * kv_share

    def seconds(self, rows: int, kv_tokens: int = 0) -> float:
        index = min(bisect.bisect_left(self._sizes, rows), len(self._sizes) - 1)
        weights = max(self._seconds[: index + 1]) * max(rows / self._sizes[-1], 1)
        return weights + _HOST_ROW_SECONDS * rows + self._token_seconds * kv_tokens

    def table(self, fewest: int, count: int, kv_tokens: int) -> list[float]:
        return [self.seconds(rows, kv_tokens) for rows in range(fewest, fewest + count)]

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None:
        surprise = seconds / self.seconds(rows, kv_tokens)
        factor = min(max(surprise, 1 / _MOST_SURPRISE), _MOST_SURPRISE) ** _DEVIATION_RATE
        self._seconds = [one * factor for one in self._seconds]
