"""Guesses what the target ranked highly the last time it read the same token (Token Recycling)."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.pass_result import PassResult
from forerun.speculation.draft import ROOT, Draft, Outcome, PrivateScope, TokenSequence
from forerun.speculation.policy.calibration import Calibrator, PendingEstimates, log_odds
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import Proposer

_SUCCESSORS = 4  # remembered per token
_MIN_STEP = 0.15  # the weight of a new reading in the moving average never falls below this
_MAX_DEPTH = 3
_MIN_VALUE_TO_EXTEND = 0.1
# For all scopes together. The least recently updated entry is evicted first.
MAX_ENTRIES = 1 << 15


class _Entry(NamedTuple):
    """The target's likeliest successors of one token."""

    successors: dict[int, float]  # with their average probabilities
    readings: int
    source: int | None  # a sequence's id, if all readings come from that sequence's own text


_EMPTY_ENTRY = _Entry({}, 0, None)


class RecyclingProposer(Proposer):
    """Token Recycling. Its table has a short entry for each token of a scope."""

    def __init__(self) -> None:
        super().__init__("recycling", PendingEstimates())
        self._table: OrderedDict[tuple[int, int], _Entry] = OrderedDict()
        # Features: constant, log-odds of the mean probability, 1 / readings, rival guesses' chance.
        self.calibrator = Calibrator((-1.0, 0.4, -0.4, -2.6), (0.5, 0.25, 0.5, 0.7))

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        for draft in drafts:
            self._extend_below(draft, ROOT, 1.0)

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        super().commit(outcomes, result)
        read: dict[int, tuple[tuple[int, int], int | None]] = {}
        for draft, root, successors in outcomes:
            own = set(successors)  # the true path is the request's own text, whoever guessed it
            for node, row in draft.rows.items():
                if node == ROOT or (
                    draft.parents[node] in own and node not in draft.from_other_requests
                ):
                    own.add(node)
                key = _key(draft.sequence, draft.tokens[node])
                read[root + row] = key, draft.sequence.id if node in own else None
        for where, best in zip(read.values(), result.top_k([*read], _SUCCESSORS), strict=True):
            if best:
                self._update(*where, best)

    def release(self, sequence: TokenSequence) -> None:
        if isinstance(sequence.scope, PrivateScope):
            for key in [key for key in self._table if key[0] == hash(sequence.scope)]:
                del self._table[key]

    def _extend_below(self, draft: Draft, node: int, value: float) -> None:
        if (
            value < _MIN_VALUE_TO_EXTEND
            or draft.depths[node] >= _MAX_DEPTH
            or not draft.can_extend(node)
        ):
            return
        earlier = {token: draft.chances[child] for token, child in draft.children[node].items()}
        entry = self._table.get(_key(draft.sequence, draft.tokens[node]), _EMPTY_ENTRY)
        for token, average in entry.successors.items():
            rivals = sum(earlier.values()) - earlier.get(token, 0)
            features = (1, log_odds(average), 1 / entry.readings, rivals)
            chance = self.estimates.estimate(draft, node, token, self.calibrator, features)
            child = draft.add(node, token, self.name, chance)
            if entry.source != draft.sequence.id:
                draft.from_other_requests.add(child)
        for child in list(draft.children[node].values()):
            self._extend_below(draft, child, value * draft.chances[child])

    def _update(
        self, key: tuple[int, int], source: int | None, best: list[tuple[int, float]]
    ) -> None:
        weights = [math.exp(logit - best[0][1]) for _, logit in best]
        if not math.isfinite(total := sum(weights)):
            return
        entry = self._table.pop(key, _EMPTY_ENTRY)
        step = max(1 / (entry.readings + 1), _MIN_STEP)
        averages = {t: p * (1 - step) for t, p in entry.successors.items()}
        for (successor, _), weight in zip(best, weights, strict=True):
            averages[successor] = averages.get(successor, 0) + step * weight / total
        ranked = sorted(averages.items(), key=lambda pair: pair[1], reverse=True)
        if entry.readings and entry.source != source:
            source = None
        self._table[key] = _Entry(dict(ranked[:_SUCCESSORS]), entry.readings + 1, source)
        if len(self._table) > MAX_ENTRIES:
            self._table.popitem(last=False)


def _key(sequence: TokenSequence, token: int) -> tuple[int, int]:
    """A table key. It holds only the scope's hash, so that a long salt takes no more memory."""
    return hash(sequence.scope), token
