"""Cost models of a pass on this machine, updated from the passes that run anyway.

The arithmetic uses plain floats: after a pass has emptied the CPU's caches, each numpy call is
slow.
"""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

# How sharply a pass turns from memory-bound to compute-bound. On Zen 3 and Zen 5, 5 to 8 fit.
_KNEE = 5
# A first estimate of the experts that extra rows add, as a fraction of what random routing adds.
EXPERT_GROWTH_PRIOR = 0.7
# The floor on a row's cost, as a fraction of a one-row pass. Rows that seemed free would be spent
# on hopeless guesses, and with the size never changing, nothing would correct that. A lower floor
# was within 2% in replays (Zen 5).
_MIN_ROW_COST = 0.012
# Pass sizes up to this each learn their own deviation from the curve, such as a tile's edge.
_MAX_DEVIATION_ROWS = 64

# The Kalman filter's variances, all of logarithms.
_NOISE = 0.08**2  # of one timing
_COMMON_DRIFT = 0.012**2  # per pass, shared by the streaming time and the row time
_OWN_DRIFT = 0.012**2  # per pass, of each estimate alone
_MAX_VARIANCE = 0.5**2  # beyond this, an estimate counts as unknown and its own drift stops
_MAX_ERROR_SIGMAS = 2.5  # a hiccup counts as at most this many standard deviations
# Hiccups only slow a pass down, so a pass below this share of its predicted time means that a stall
# has inflated the whole curve. The filter would correct only part of it, leaving rows too costly.
_RESCALE_BELOW = 0.5
_DEVIATION_RATE = 0.1  # the learning rate of the deviations, and of `PaddedCosts`
# Larger passes learn their deviations more slowly: there a tile's edge is small beside the noise,
# which would make rows look free.
_UNEVEN_ROWS = 6
# Per pass. Deviations decay, or a size that once looked bad would never be tried again.
_DEVIATION_DECAY = 0.997

# For backends that pad their passes:
_HOST_ROW_SECONDS = 10e-6  # what Python spends on a real row
_MAX_ERROR_RATIO = 1.5  # a hiccup counts as at most this factor off the prediction


class CostModel(Protocol):
    """Predicts a pass's time from its rows and the cached tokens that it reads."""

    def seconds(self, rows: int, kv_tokens: int = 0) -> float: ...

    def table(self, min_rows: int, count: int, kv_tokens: int) -> Sequence[float]:
        """Seconds for `count` pass sizes from `min_rows` up. More rows never cost less."""

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None: ...


class Sparsity(NamedTuple):
    """How a mixture of experts reads more of its weights for more rows."""

    chosen: float  # the share of the experts that one row takes
    unread: float  # the other experts' bytes, as a multiple of the bytes that one row reads

    def growth(self, rows: int) -> float:
        """The extra bytes that `rows` randomly routed rows read, as a multiple of one row's."""
        return self.unread * (1 - (1 - self.chosen) ** (rows - 1))


DENSE = Sparsity(1, 0)


class CostCurve:
    """A `CostModel` for a backend that computes just the rows that it is given.

    A pass takes the longer of streaming the weights and computing its rows, blended at the knee. A
    Kalman filter tracks those two times, so a pass of any size says something about all sizes. With
    experts it also tracks what fraction of `sparsity.growth` really occurs, since neighbouring
    tokens are routed alike. `kv_share` is one cached token's bytes over the weights' bytes.
    """

    def __init__(
        self, one_row_seconds: float, kv_share: float = 0.0, sparsity: Sparsity = DENSE
    ) -> None:
        self._kv_share, self._sparsity = kv_share, sparsity
        self._one_row, self._row, self._expert_growth = (
            one_row_seconds,
            one_row_seconds / 4,
            EXPERT_GROWTH_PRIOR,
        )
        self._covariance = [[0.2**2, 0, 0], [0, 1.0, 0], [0, 0, 0.3**2]]  # of their logarithms
        self._last_rows = 0
        self._deviations, self._fade = (
            [0.0] * (_MAX_DEVIATION_ROWS + 1),
            1.0,
        )  # each is scaled by `_fade`

    def seconds(self, rows: int, kv_tokens: int = 0) -> float:
        return self.table(rows, 1, kv_tokens)[0]

    def table(self, min_rows: int, count: int, kv_tokens: int) -> list[float]:
        one_row, sparsity, floor, table = self._one_row, self._sparsity, 0.0, []
        kv_seconds = one_row * self._kv_share * kv_tokens
        for rows in range(min_rows, min_rows + count):
            growth = sparsity.unread and self._expert_growth * sparsity.growth(rows)
            weights = ((one_row * (1 + growth)) ** _KNEE + (self._row * rows) ** _KNEE) ** (
                1 / _KNEE
            )
            deviation = self._fade * self._deviations[rows] if rows <= _MAX_DEVIATION_ROWS else 0
            table.append(max(floor, (weights + kv_seconds) * math.exp(deviation)))
            floor = table[-1] + _MIN_ROW_COST * one_row
        return table

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None:
        ratio = max(seconds, 1e-9) / self.seconds(rows, kv_tokens)
        knows_rows = self._covariance[1][1] < _MAX_VARIANCE
        if ratio < _RESCALE_BELOW and (rows == 1 or knows_rows):
            self._one_row, self._row = self._one_row * ratio, self._row * ratio
            return
        error = math.log(ratio)
        growth = self._expert_growth * self._sparsity.growth(rows)
        streaming_share = 1 / (1 + (self._row * rows / (self._one_row * (1 + growth))) ** _KNEE)
        slopes = streaming_share, 1 - streaming_share, streaming_share * growth / (1 + growth)
        self._drift()
        pull = [_dot(line, slopes) for line in self._covariance]
        variance = _dot(slopes, pull) + _NOISE
        limit = _MAX_ERROR_SIGMAS * math.sqrt(variance)
        error = min(max(error, -limit), limit)
        self._one_row *= math.exp(pull[0] * error / variance)
        self._row *= math.exp(pull[1] * error / variance)
        self._expert_growth *= math.exp(pull[2] * error / variance)
        for line, own in zip(self._covariance, pull, strict=True):
            line[0] -= own * pull[0] / variance
            line[1] -= own * pull[1] / variance
            line[2] -= own * pull[2] / variance
        self._fade *= _DEVIATION_DECAY
        if self._fade < 0.5:  # renormalises long before it could underflow
            self._deviations, self._fade = (
                [deviation * self._fade for deviation in self._deviations],
                1.0,
            )
        # An error at an unchanged size is the machine's drift, and says nothing about the size.
        changed, self._last_rows = rows != self._last_rows, rows
        if changed and rows <= _MAX_DEVIATION_ROWS:
            rate = _DEVIATION_RATE * min(_UNEVEN_ROWS / rows, 1) ** 2
            self._deviations[rows] += rate * error * _NOISE / variance / self._fade

    def _drift(self) -> None:
        one_row, row, expert_growth = self._covariance
        for line in (one_row, row):
            line[0] += _COMMON_DRIFT
            line[1] += _COMMON_DRIFT
        # While one of the two times goes unobserved, its variance must not grow without bound.
        if one_row[0] + row[1] < _MAX_VARIANCE:
            one_row[0] += _OWN_DRIFT
            row[1] += _OWN_DRIFT
        expert_growth[2] += _OWN_DRIFT * (expert_growth[2] < _MAX_VARIANCE)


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

    def table(self, min_rows: int, count: int, kv_tokens: int) -> list[float]:
        return [self.seconds(rows, kv_tokens) for rows in range(min_rows, min_rows + count)]

    def observe(self, rows: int, kv_tokens: int, seconds: float) -> None:
        ratio = seconds / self.seconds(rows, kv_tokens)
        factor = min(max(ratio, 1 / _MAX_ERROR_RATIO), _MAX_ERROR_RATIO) ** _DEVIATION_RATE
        self._seconds = [old * factor for old in self._seconds]
