"""Guesses that an answer goes on as an earlier one of its scope did (SuffixDecoding)."""

import math
from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from forerun.speculation.answer_index import LONGEST_MATCH, AnswerIndex
from forerun.speculation.draft import ROOT, Draft, TokenSequence
from forerun.speculation.policy.calibration import Calibrator, PendingEstimates
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import NEGLIGIBLE, Proposer
from forerun.speculation.proposers.lookup import LookupProposer, Match

_RUNS = 2
# About a millisecond's work, and more than a round adds for a request.
_INDEXED_A_ROUND = 128


class SharedLookupProposer(Proposer):
    """Lookup across requests. It runs after `own`, the lookup in a request's own text.

    Answers are indexed only in rounds that look for guesses, so the budget for those covers it.
    """

    def __init__(self, own: LookupProposer) -> None:
        super().__init__("shared-lookup", PendingEstimates())
        self.index = AnswerIndex()
        self._own = own
        # How far a sequence has been added, since one that was preempted is released again.
        self._added: WeakKeyDictionary[TokenSequence, int] = WeakKeyDictionary()
        # Constant, log of the match's length, share, not the best match, chance of others' guesses.
        self.first_calibrator = Calibrator(
            (-4.0, 1.55, 3.0, -1.1, -2.5), (0.5, 0.25, 0.5, 0.5, 0.7)
        )
        # Constant, log of the length that the match has by then, chance of others' guesses.
        self.later_calibrator = Calibrator((-0.7, 0.85, -2.5), (0.6, 0.3, 0.7))

    def chain(self, drafts: Sequence[Draft]) -> None:
        """Leaves a draft empty for the request's own lookup, if that has as long a match."""
        self.index.read(_INDEXED_A_ROUND * len(drafts))
        for draft in drafts:
            for match in self._matches(draft.sequence)[:1]:
                if match.length > self._own.longest_match(draft):
                    node = ROOT
                    for token in self.index.run(match.place, draft.max_depth):
                        if draft.can_extend(node):
                            node = self._add(draft, node, token)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        self.index.read(_INDEXED_A_ROUND)
        for draft in drafts:
            for rank, match in enumerate(self._matches(draft.sequence)[:_RUNS]):
                self._follow(draft, match, rank)

    def release(self, sequence: TokenSequence) -> None:
        start = self._added.get(sequence, sequence.prompt_length)
        # A request that turns speculation off has no part in it, and so serves as a comparison.
        if len(sequence.tokens) > start and sequence.draft_tokens != 0:
            self.index.add(sequence.scope, sequence.tokens, start)
            self._added[sequence] = len(sequence.tokens)

    def _matches(self, sequence: TokenSequence) -> list[Match]:
        """The longest match for each different next token, best first."""
        lengths = self.index.matches(sequence.scope, sequence.tokens)
        tokens = {place: self.index.token(place) for place in lengths}
        votes = Counter(tokens.values())
        best: dict[int, Match] = {}
        for place in sorted(lengths, key=lambda p: (lengths[p], votes[tokens[p]], p), reverse=True):
            share = votes[tokens[place]] / (len(lengths) + 1)
            best.setdefault(tokens[place], Match(lengths[place], place, share, resumed=False))
        return list(best.values())

    def _follow(self, draft: Draft, match: Match, rank: int) -> None:
        node, value = ROOT, 1.0
        for depth, token in enumerate(self.index.run(match.place, draft.max_depth)):
            if value < NEGLIGIBLE or not draft.can_extend(node):
                break
            length = math.log1p(min(match.length + depth, 2 * LONGEST_MATCH))
            siblings = draft.children[node].items()
            rivals = sum(draft.chances[child] for other, child in siblings if other != token)
            calibrator, features = (
                (self.later_calibrator, [1, length, rivals])
                if depth
                else (self.first_calibrator, [1, length, match.share, rank > 0, rivals])
            )
            chance = self.estimates.estimate(draft, node, token, calibrator, features)
            node = self._add(draft, node, token, chance)
            value *= chance

    def _add(self, draft: Draft, parent: int, token: int, chance: float = 0) -> int:
        node = draft.add(parent, token, self.name, chance)
        draft.foreign.add(node)
        return node
