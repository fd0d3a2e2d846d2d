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

_SUCCESSORS = 4
# Each reading of a token outweighs the earlier ones by this much, at most.
_LEAST_STEP = 0.15
_DEPTH = 3
_WORTH_EXTENDING = 0.1
# Of all scopes together. The entry that was read longest ago goes first.
MOST_ENTRIES = 1 << 15


class _Entry(NamedTuple):
    """What the target made of one token."""

    successors: dict[int, float]  # with their average probabilities
    readings: int
    source: int | None  # the sequence, if it all comes from the text of one


_UNREAD = _Entry({}, 0, None)


class RecyclingProposer(Proposer):
    """Token Recycling. Its table has a short entry for each token of a scope."""

    def __init__(self) -> None:
        super().__init__("recycling", PendingEstimates())
        self._table: OrderedDict[tuple[int, int], _Entry] = OrderedDict()
        # Constant, log-odds of the average probability, 1 / readings, chance of others' guesses.
        self.calibrator = Calibrator((-1.0, 0.4, -0.4, -2.6), (0.5, 0.25, 0.5, 0.7))

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        for draft in drafts:
            self._extend_below(draft, ROOT, 1.0)

    def commit(self, outcomes: Sequence[Outcome], result: PassResult) -> None:
        super().commit(outcomes, result)
        read: dict[int, tuple[tuple[int, int], int | None]] = {}
        for draft, root, successors in outcomes:
            own = set(successors)  # the true path is its own text, whoever guessed it
            for node, row in draft.rows.items():
                if node == ROOT or (draft.parents[node] in own and node not in draft.foreign):
                    own.add(node)
                key = _key(draft.sequence, draft.tokens[node])
                read[root + row] = key, draft.sequence.id if node in own else None
        for where, best in zip(read.values(), result.top_k([*read], _SUCCESSORS), strict=True):
            if best:
                self._note(*where, best)

    def release(self, sequence: TokenSequence) -> None:
        if isinstance(sequence.scope, PrivateScope):
            for key in [key for key in self._table if key[0] == hash(sequence.scope)]:
                del self._table[key]

    def _extend_below(self, draft: Draft, node: int, value: float) -> None:
        if value < _WORTH_EXTENDING or draft.depths[node] >= _DEPTH or not draft.can_extend(node):
            return
        earlier = {token: draft.chances[child] for token, child in draft.children[node].items()}
        entry = self._table.get(_key(draft.sequence, draft.tokens[node]), _UNREAD)
        for token, average in entry.successors.items():
            rivals = sum(earlier.values()) - earlier.get(token, 0)
            features = (1, log_odds(average), 1 / entry.readings, rivals)
            chance = self.estimates.estimate(draft, node, token, self.calibrator, features)
            child = draft.add(node, token, self.name, chance)
            if entry.source != draft.sequence.id:
                draft.foreign.add(child)
        for child in list(draft.children[node].values()):
            self._extend_below(draft, child, value * draft.chances[child])

    def _note(
        self, key: tuple[int, int], source: int | None, best: list[tuple[int, float]]
    ) -> None:
        weights = [math.exp(logit - best[0][1]) for _, logit in best]
        if not math.isfinite(total := sum(weights)):
            return
        entry = self._table.pop(key, _UNREAD)
        step = max(1 / (entry.readings + 1), _LEAST_STEP)
        averages = {t: p * (1 - step) for t, p in entry.successors.items()}
        for (successor, _), weight in zip(best, weights, strict=True):
            averages[successor] = averages.get(successor, 0) + step * weight / total
        ranked = sorted(averages.items(), key=lambda pair: pair[1], reverse=True)
        if entry.readings and entry.source != source:
            source = None
        self._table[key] = _Entry(dict(ranked[:_SUCCESSORS]), entry.readings + 1, source)
        if len(self._table) > MOST_ENTRIES:
            self._table.popitem(last=False)


def _key(sequence: TokenSequence, token: int) -> tuple[int, int]:
    """A scope's hash stands for it, so that an entry's size does not depend on a salt's."""
    return hash(sequence.scope), token
