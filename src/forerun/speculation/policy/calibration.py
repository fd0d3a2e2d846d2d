"""Turns what a drafter knows about a guess into its real chance, learning from every round.

A guess is graded whenever its parent was right, even if the target never checked the guess itself.
So learning costs no rows.
"""

import math
from collections.abc import Mapping, Sequence

from forerun.speculation.draft import Draft

_SUREST = 0.998


def log_odds(chance: float) -> float:
    chance = min(max(chance, 1 - _SUREST), _SUREST)
    return math.log(chance / (1 - chance))


class Calibrator:
    """Bayesian logistic regression, one observation at a time, on weights that may drift."""

    # Each observation forgets this share of what is known: the last few hundred count.
    _FORGETTING = 0.0003

    def __init__(self, weights: Sequence[float], spreads: Sequence[float]) -> None:
        self.weights = list(weights)
        self._prior_variances = [spread**2 for spread in spreads]
        self._variances = list(self._prior_variances)

    def chance(self, features: Sequence[float]) -> float:
        score = sum(weight * x for weight, x in zip(self.weights, features, strict=True))
        return min(1 / (1 + math.exp(min(-score, 30))), _SUREST)

    def learn(self, features: Sequence[float], hit: bool, weight: float = 1.0) -> None:
        chance = self.chance(features)
        curvature = weight * chance * (1 - chance)
        pulls = [variance * x for variance, x in zip(self._variances, features, strict=True)]
        damping = 1 + curvature * sum(pull * x for pull, x in zip(pulls, features, strict=True))
        for index, pull in enumerate(pulls):
            self.weights[index] += pull * weight * (hit - chance) / damping
            variance = self._variances[index] - pull * pull * curvature / damping
            drift = self._FORGETTING * (self._prior_variances[index] - variance)
            self._variances[index] = variance + drift


class Reliability:
    """The chance that a drafter works at all, as against being always wrong.

    Regression would take dozens of rounds to tell; weighing just these two cases takes a few.
    """

    _HITS_BY_LUCK = 0.02
    # A run of misses by a drafter that was sure must not count for too much.
    _MOST_EXPECTED = 0.75
    _BREAKS, _MENDS = 0.001, 0.005

    def __init__(self) -> None:
        self.level = 0.75

    def learn(self, expected: float, hit: bool) -> None:
        """`expected` is the chance, if the drafter works, that one of its guesses is right."""
        expected = min(max(expected, self._HITS_BY_LUCK), self._MOST_EXPECTED)
        works = self.level * (expected if hit else 1 - expected)
        broken = (1 - self.level) * (self._HITS_BY_LUCK if hit else 1 - self._HITS_BY_LUCK)
        level = works / (works + broken)
        self.level = level * (1 - self._BREAKS) + (1 - level) * self._MENDS


class PendingEstimates:
    """A drafter's estimates of one round, held until the true tokens are known."""

    def __init__(self, reliability: Reliability | None = None) -> None:
        self._reliability = reliability
        self._made: dict[Draft, list[tuple[int, int, Calibrator, Sequence[float]]]] = {}
        self._offers: dict[Draft, dict[int, dict[int, float]]] = {}

    def clear(self) -> None:
        self._made.clear()
        self._offers.clear()

    def estimate(
        self,
        draft: Draft,
        parent: int,
        token: int,
        calibrator: Calibrator,
        features: Sequence[float],
        own: bool = True,
    ) -> float:
        """The chance if the drafter works. `own` is false for an opinion on another's guess."""
        chance = calibrator.chance(features)
        self._made.setdefault(draft, []).append((parent, token, calibrator, features))
        if own and self._reliability:
            self._offers.setdefault(draft, {}).setdefault(parent, {})[token] = chance
        return chance

    def grade(self, draft: Draft, successors: Mapping[int, int]) -> None:
        for parent, offers in self._offers.pop(draft, {}).items():
            if self._reliability and parent in successors:
                self._reliability.learn(sum(offers.values()), successors[parent] in offers)
        weight = self._reliability.level if self._reliability else 1.0
        for parent, token, calibrator, features in self._made.pop(draft, ()):
            if parent in successors:
                calibrator.learn(features, successors[parent] == token, weight)
