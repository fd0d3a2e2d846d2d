"""The result of a pass that ran on the CPU."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.filters import floor_of
from forerun.backends.pass_result import (
    ByRow,
    Draw,
    Logprobs,
    Ranking,
    RowSampler,
    Scorer,
    Scoring,
    check_allowed,
    check_finite,
)
from forerun.utils.arrays import Array, Floats


class HostResult:
    """A `PassResult` in numpy. Rows are scored lazily, since most of a tree is never reached."""

    def __init__(self, logits: Floats, states: Array = None) -> None:
        self.logits, self.hidden_states = logits, states

    def wait(self) -> None:
        pass

    def resized(self, width: int) -> "HostResult":
        if (missing := width - self.logits.shape[1]) <= 0:
            return HostResult(self.logits[:, :width], self.hidden_states)
        padded = np.pad(self.logits, ((0, 0), (0, missing)), constant_values=-np.inf)
        return HostResult(padded, self.hidden_states)

    def top_k(self, rows: Sequence[int], count: int) -> list[Ranking]:
        return [_native.top_k(self.logits[row], count) for row in rows]

    def rank(self, scorers: Mapping[int, Scorer], count: int) -> ByRow[Ranking]:
        def ranking(row: int) -> Ranking:
            scoring = scorers[row](self.logits.shape[1])
            if scoring.temperature or scoring.forbidden is not None:
                scores, floor = _scores(self.logits[row], scoring)
                return _native.top_k(scores, count, scoring.noise_key, floor)
            best = _native.top_k(_adjusted(self.logits[row], scoring), count)
            check_finite(best[0][1] if best else -math.inf)
            return best

        return ranking

    def draw(self, samplers: Mapping[int, RowSampler]) -> ByRow[Draw]:
        def drawn(row: int) -> Draw:
            q = self.distribution(row, samplers[row].scorer)
            token = _pick(q, samplers[row].uniform())
            return Draw(token, q[token], q)

        return drawn

    def judge(self, guesses: Mapping[int, tuple[RowSampler, Draw]]) -> ByRow[int]:
        def successor(row: int) -> int:
            (scorer, uniform), (guess, _, q) = guesses[row]
            q = q if isinstance(q, np.ndarray) else q.cpu().numpy()
            return accept_or_resample(self.distribution(row, scorer), guess, q, uniform)

        return successor

    def distribution(self, row: int, scorer: Scorer) -> NDArray[np.float64]:
        scores, floor = _scores(self.logits[row], scorer(self.logits.shape[1]))
        weights: NDArray[np.float64] = np.exp(scores, dtype=np.float64)
        weights *= scores >= floor
        weights /= weights.sum()
        return weights

    def logprobs(self, tokens: Mapping[int, int], count: int) -> ByRow[Logprobs]:
        def of_row(row: int) -> Logprobs:
            logits = self.logits[row]
            best = check_finite(float(logits.max()))
            total = best + math.log(np.exp(logits - best).sum(dtype=np.float64))
            top = _native.top_k(logits, count) if count else []
            chosen = float(logits[tokens[row]]) - total
            return Logprobs(chosen, [(token, logit - total) for token, logit in top])

        return of_row


def accept_or_resample(
    p: NDArray[np.float64], guess: int, q: NDArray[np.float64], uniform: Callable[[], float]
) -> int:
    """Rejection sampling of a `guess` drawn from `q`. The token returned is distributed as `p`."""
    if uniform() * q[guess] < p[guess]:
        return guess
    residual = np.maximum(p - q, 0)
    # The residual is all zero only if p and q differ by rounding alone.
    return _pick(residual if residual.any() else p, uniform())


def _pick(weights: NDArray[np.float64], uniform: float) -> int:
    cumulative = weights.cumsum()
    return int(cumulative.searchsorted(uniform * cumulative[-1], side="right"))


def _scores(logits: Floats, scoring: Scoring) -> tuple[Floats, float]:
    """Returns a row's scores, and the lowest score that top-k, top-p and min-p let through."""
    scores = _adjusted(logits, scoring)
    best = check_finite(float(scores.max()))
    if scoring.forbidden is not None:
        scores = np.where(scoring.forbidden, -math.inf, scores)
        best = check_allowed(float(scores.max()))
    if not scoring.temperature:
        return scores, -math.inf
    scores = scores - best
    scores /= scoring.temperature
    return scores, floor_of(scores, scoring.top_k, scoring.top_p, scoring.min_p)


def _adjusted(logits: Floats, scoring: Scoring) -> Floats:
    if not scoring.bias and scoring.repeated is None and not scoring.penalties:
        return logits
    scores = logits.copy()
    if scoring.bias:
        scores[scoring.bias[0]] += scoring.bias[1]
    if scoring.repeated is not None:
        values, factor = scores[scoring.repeated], scoring.repetition_penalty
        scores[scoring.repeated] = np.where(values > 0, values / factor, values * factor)
    if scoring.penalties:
        scores[scoring.penalties[0]] -= scoring.penalties[1]
    return scores
