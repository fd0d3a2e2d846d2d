"""Guesses what the target ranked highly the last time it read the same token (Token Recycling)."""

import math
from collections.abc import Sequence

from forerun.backends.pass_result import PassResult
from forerun.speculation.draft import ROOT, Draft, Outcome
from forerun.speculation.policy.calibration import Calibrator, PendingEstimates, log_odds
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import Proposer

_SUCCESSORS = 4
# Each reading of a token outweighs the earlier ones by this much, at most.
_LEAST_STEP = 0.15
_DEPTH = 3
_WORTH_EXTENDING = 0.1


class RecyclingProposer(Proposer):
    """Token Recycling. Its table has a short entry for each token, and outlives requests."""

    def __init__(self) -> None:
        super().__init__("recycling", PendingEstimates())
        self._successors: dict[int, dict[int, float]] = {}
        self._readings: dict[int, int] = {}
        # Constant, log-odds of the average probability, 1 / readings, chance of others' guesses.
        self.calibrator = Calibrator((-1.0, 0.4, -0.4, -2.6), (0.5, 0.25, 0.5, 0.7))

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        for draft in drafts:
            self._extend_below(draft, ROOT, 1.0)

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        super().commit(outcomes, result)
        tokens = {
            root + row: draft.tokens[node]
            for draft, root, _ in outcomes
            for node, row in draft.rows.items()
        }
        for token, best in zip(tokens.values(), result.top_k([*tokens], _SUCCESSORS), strict=True):
            if best:
                self._note(token, best)

    def _extend_below(self, draft: Draft, node: int, value: float) -> None:
        if value < _WORTH_EXTENDING or draft.depths[node] >= _DEPTH or not draft.can_extend(node):
            return
        earlier = {token: draft.chances[child] for token, child in draft.children[node].items()}
        for token, average in self._successors.get(draft.tokens[node], {}).items():
            rivals = sum(earlier.values()) - earlier.get(token, 0)
            features = (1, log_odds(average), 1 / self._readings[draft.tokens[node]], rivals)
            chance = self.estimates.estimate(draft, node, token, self.calibrator, features)
            draft.add(node, token, self.name, chance)
        for child in list(draft.children[node].values()):
            self._extend_below(draft, child, value * draft.chances[child])

    def _note(self, token: int, best: list[tuple[int, float]]) -> None:
        weights = [math.exp(logit - best[0][1]) for _, logit in best]
        if not math.isfinite(total := sum(weights)):
            return
        self._readings[token] = self._readings.get(token, 0) + 1
        step = max(1 / self._readings[token], _LEAST_STEP)
        averages = {t: p * (1 - step) for t, p in self._successors.get(token, {}).items()}
        for (successor, _), weight in zip(best, weights, strict=True):
            averages[successor] = averages.get(successor, 0) + step * weight / total
        ranked = sorted(averages.items(), key=lambda entry: entry[1], reverse=True)
        self._successors[token] = dict(ranked[:_SUCCESSORS])
