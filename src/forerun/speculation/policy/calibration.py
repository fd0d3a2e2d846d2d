"""Turns a drafter's features of a guess into its chance of acceptance, learning from every round.

A guess is graded whenever its parent was right, even if the target never verified the guess itself.
So learning costs no rows.
"""

import math
from collections.abc import Mapping, Sequence

from forerun.speculation.draft import Draft

_MAX_CHANCE = 0.998  # keeps log-odds finite


def log_odds(chance: float) -> float:
    chance = min(max(chance, 1 - _MAX_CHANCE), _MAX_CHANCE)
    return math.log(chance / (1 - chance))


class Calibrator:
    """Online Bayesian logistic regression, with weights that may drift."""

    # Each observation moves the variances this far back to the prior: the last few hundred count.
    _FORGETTING = 0.0003

    def __init__(self, weights: Sequence[float], standard_deviations: Sequence[float]) -> None:
        self.weights = list(weights)
        self._prior_variances = [deviation**2 for deviation in standard_deviations]
        self._variances = list(self._prior_variances)

    def chance(self, features: Sequence[float]) -> float:
        score = sum(weight * x for weight, x in zip(self.weights, features, strict=True))
        return min(1 / (1 + math.exp(min(-score, 30))), _MAX_CHANCE)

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
    """The chance that a drafter works at all, as opposed to being always wrong.

    Regression would take dozens of rounds to tell; weighing just these two hypotheses takes a few.
    """

    _HITS_BY_LUCK = 0.02  # the hit rate of a broken drafter
    _MAX_EXPECTED = 0.75  # so that a run of confident misses does not count for too much
    _BREAK_CHANCE = 0.001  # per observation, that a working drafter stops working
    _RECOVERY_CHANCE = 0.005  # per observation, that a broken drafter starts to work

    def __init__(self) -> None:
        self.level = 0.75

    def learn(self, expected: float, hit: bool) -> None:
        """Updates the level. `expected` is the chance of a hit if the drafter works."""
        expected = min(max(expected, self._HITS_BY_LUCK), self._MAX_EXPECTED)
        works = self.level * (expected if hit else 1 - expected)
        broken = (1 - self.level) * (self._HITS_BY_LUCK if hit else 1 - self._HITS_BY_LUCK)
        level = works / (works + broken)
        self.level = level * (1 - self._BREAK_CHANCE) + (1 - level) * self._RECOVERY_CHANCE


class PendingEstimates:
    """A drafter's estimates of one round, held until the true tokens are known."""

    def __init__(self, reliability: Reliability | None = None) -> None:
        self._reliability = reliability
        self._estimates: dict[Draft, list[tuple[int, int, Calibrator, Sequence[float]]]] = {}
        self._offers: dict[Draft, dict[int, dict[int, float]]] = {}

    def clear(self) -> None:
        self._estimates.clear()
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
        """Returns a guess's chance if the drafter works, and holds the guess for grading.

        `own` is false for an opinion on another drafter's guess.
        """
        chance = calibrator.chance(features)
        self._estimates.setdefault(draft, []).append((parent, token, calibrator, features))
        if own and self._reliability:
            self._offers.setdefault(draft, {}).setdefault(parent, {})[token] = chance
        return chance

    def grade(self, draft: Draft, successors: Mapping[int, int]) -> None:
        """Trains the reliability and the calibrators on the tokens that really came next."""
        for parent, offers in self._offers.pop(draft, {}).items():
            if self._reliability and parent in successors:
                self._reliability.learn(sum(offers.values()), successors[parent] in offers)
        weight = self._reliability.level if self._reliability else 1.0
        for parent, token, calibrator, features in self._estimates.pop(draft, ()):
            if parent in successors:
                calibrator.learn(features, successors[parent] == token, weight)
