"""Guesses that an answer goes on as an earlier one of its scope did (SuffixDecoding)."""

import math
from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from forerun.speculation.answer_index import LONGEST_MATCH, AnswerIndex
from forerun.speculation.cursor import NEARBY, Cursor
from forerun.speculation.draft import ROOT, Draft, PrivateScope, TokenSequence
from forerun.speculation.policy.calibration import Calibrator, PendingEstimates
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import NEGLIGIBLE, Proposer
from forerun.speculation.proposers.lookup import LookupProposer, Match

_RUNS = 2
# A passage that is picked up again after an edit has the credit of a match this long.
_RESUMED_MATCH, _MOST_REPLACED = 6, 2
# In a chat, the ends of all prompts match. That ranks an answer but adds little to its chance, and
# an answer that differs within its first tokens is not followed.
_MOST_FROM_PROMPT = _FIRST_TOKENS = 4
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
        # Each with the number of the sequence's tokens that it has passed.
        self._cursors: dict[TokenSequence, tuple[Cursor, int]] = {}
        # Constant, log of the match's length, share, not the best match, resumed, chance of
        # others' guesses.
        self.first_calibrator = Calibrator(
            (-4.0, 1.55, 3.0, -1.1, 0.0, -2.5), (0.5, 0.25, 0.5, 0.5, 1, 0.7)
        )
        # Constant, log of the length that the match has by then, log of the answers that go on
        # in this way, share of those that do not, chance of others' guesses.
        self.later_calibrator = Calibrator((-0.7, 0.85, 1.5, -4.0, -2.5), (0.6, 0.3, 0.5, 0.7, 0.7))

    def chain(self, drafts: Sequence[Draft]) -> None:
        """Leaves a draft empty for the request's own lookup, if that has as long a match."""
        self.index.read(_INDEXED_A_ROUND * len(drafts))
        for draft in drafts:
            for match, _ in self._matches(draft.sequence)[:1]:
                if match.length > self._own.longest_match(draft):
                    node = ROOT
                    for token in self.index.run(match.place, draft.max_depth):
                        if draft.can_extend(node):
                            node = self._add(draft, node, token)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        self.index.read(_INDEXED_A_ROUND)
        for draft in drafts:
            for rank, (match, places) in enumerate(self._matches(draft.sequence)[:_RUNS]):
                self._follow(draft, match, places, rank)

    def release(self, sequence: TokenSequence) -> None:
        self._cursors.pop(sequence, None)
        start = self._added.get(sequence, sequence.prompt_length)
        # A request that turns speculation off has no part in it, and so serves as a comparison.
        takes_part = sequence.draft_tokens != 0 and not isinstance(sequence.scope, PrivateScope)
        if len(sequence.tokens) > start and takes_part:
            self.index.add(sequence.scope, sequence.tokens, start)
            self._added[sequence] = len(sequence.tokens)

    def _matches(self, sequence: TokenSequence) -> list[tuple[Match, list[int]]]:
        """For each different next token its longest match, and all its places. Best first."""
        lengths = self.index.matches(sequence.scope, sequence.tokens)
        cursor, resumed = self._cursor(sequence), -1
        answered = len(sequence.tokens) - sequence.prompt_length
        if lengths:
            longest = max(lengths, key=lambda place: (lengths[place], place))
            cursor.offer(longest, lengths[longest])
        follows = answered > _FIRST_TOKENS and cursor.lost_for <= _MOST_REPLACED
        if follows and self.index.holds(sequence.scope, cursor.place):
            resumed = cursor.place if cursor.resumed else -1
            credit = max(cursor.matched, _RESUMED_MATCH)
            lengths[cursor.place] = max(credit, lengths.get(cursor.place, 0))
        tokens = {place: self.index.token(place) for place in lengths}
        votes = Counter(tokens.values())
        best: dict[int, tuple[Match, list[int]]] = {}
        for place in sorted(lengths, key=lambda p: (lengths[p], votes[tokens[p]], p), reverse=True):
            share = votes[tokens[place]] / (len(lengths) + 1)
            length = min(lengths[place], answered + _MOST_FROM_PROMPT)
            match = Match(length, place, share, place == resumed)
            best.setdefault(tokens[place], (match, []))[1].append(place)
        return list(best.values())

    def _cursor(self, sequence: TokenSequence) -> Cursor:
        """Calls differ from earlier ones in a name or a value, and then go on as those did."""
        cursor, passed = self._cursors.get(sequence, (Cursor(), len(sequence.tokens)))
        for token in sequence.tokens[passed:]:
            if not self.index.holds(sequence.scope, cursor.place):
                cursor = Cursor()
                break
            cursor.advance(token, self.index.run(cursor.place, NEARBY))
        self._cursors[sequence] = cursor, len(sequence.tokens)
        return cursor

    def _follow(self, draft: Draft, match: Match, places: list[int], rank: int) -> None:
        node, value = ROOT, 1.0
        runs = [self.index.run(place, draft.max_depth) for place in places]
        for depth, token in enumerate(runs[0]):
            if value < NEGLIGIBLE or not draft.can_extend(node):
                break
            length = math.log1p(min(match.length + depth, 2 * LONGEST_MATCH))
            before, runs = len(runs), [run for run in runs if run[depth : depth + 1] == [token]]
            agreement = (math.log(len(runs)), 1 - len(runs) / before)
            siblings = draft.children[node].items()
            rivals = sum(draft.chances[child] for other, child in siblings if other != token)
            calibrator, features = (
                (self.later_calibrator, [1, length, *agreement, rivals])
                if depth
                else (
                    self.first_calibrator,
                    [1, length, match.share, rank > 0, match.resumed, rivals],
                )
            )
            chance = self.estimates.estimate(draft, node, token, calibrator, features)
            node = self._add(draft, node, token, chance)
            value *= chance

    def _add(self, draft: Draft, parent: int, token: int, chance: float = 0) -> int:
        node = draft.add(parent, token, self.name, chance)
        draft.foreign.add(node)
        return node
