"""Guesses that an answer goes on as an earlier one of its scope did (SuffixDecoding)."""

import math
from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from forerun.speculation.answer_index import MAX_MATCH_TOKENS, AnswerIndex
from forerun.speculation.cursor import MAX_EDIT_TOKENS, Cursor
from forerun.speculation.draft import ROOT, Draft, PrivateScope, TokenSequence
from forerun.speculation.policy.calibration import Calibrator, PendingEstimates
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import MIN_NODE_VALUE, Proposer
from forerun.speculation.proposers.lookup import LookupProposer, Match

_MAX_MATCHES = 2  # that each add a branch to a draft
_RESUMED_MATCH = 6  # a passage picked up after an edit counts as a match of this many tokens
_MAX_REPLACED_TOKENS = 2  # after more mismatches than this in a row, the cursor is not used
# In a chat, the ends of all prompts match. That ranks earlier answers but adds little to their
# chances, so only this many of the prompt's tokens count towards a match's length.
_MAX_MATCH_FROM_PROMPT = 4
_FIRST_TOKENS = _MAX_MATCH_FROM_PROMPT  # an answer that differs within this many is not followed
# In tokens: about a millisecond's work, and more than a round adds for a request.
_MAX_INDEXED_PER_ROUND = 128


class SharedLookupProposer(Proposer):
    """Lookup across requests. It runs after `own`, the lookup in a request's own text.

    Answers are indexed only in rounds that look for guesses, so the overhead budget covers that
    work.
    """

    def __init__(self, own: LookupProposer) -> None:
        super().__init__("shared-lookup", PendingEstimates())
        self.index = AnswerIndex()
        self._own = own
        # How much of each sequence is in the index, since a preempted one is released again.
        self._added: WeakKeyDictionary[TokenSequence, int] = WeakKeyDictionary()
        # Each sequence's cursor, and how many of the sequence's tokens it has passed.
        self._cursors: dict[TokenSequence, tuple[Cursor, int]] = {}
        # For a branch's first token: constant, log of match length, share, not the best, resumed,
        # total chance of rival guesses.
        self.first_calibrator = Calibrator(
            (-4.0, 1.55, 3.0, -1.1, 0.0, -2.5), (0.5, 0.25, 0.5, 0.5, 1, 0.7)
        )
        # For later tokens: constant, log of the length that the match has by then, log of the
        # number of answers that agree, share that do not, total chance of rival guesses.
        self.later_calibrator = Calibrator((-0.7, 0.85, 1.5, -4.0, -2.5), (0.6, 0.3, 0.5, 0.7, 0.7))

    def chain(self, drafts: Sequence[Draft]) -> None:
        """Adds the best match's chain, unless the request's own lookup has as long a match."""
        self.index.index_pending(_MAX_INDEXED_PER_ROUND * len(drafts))
        for draft in drafts:
            for match, _ in self._matches(draft.sequence)[:1]:
                if match.length > self._own.longest_match(draft):
                    node = ROOT
                    for token in self.index.continuation(match.position, draft.max_depth):
                        if draft.can_extend(node):
                            node = self._add(draft, node, token)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        self.index.index_pending(_MAX_INDEXED_PER_ROUND)
        for draft in drafts:
            for rank, (match, positions) in enumerate(self._matches(draft.sequence)[:_MAX_MATCHES]):
                self._follow(draft, match, positions, rank)

    def release(self, sequence: TokenSequence) -> None:
        self._cursors.pop(sequence, None)
        start = self._added.get(sequence, sequence.prompt_length)
        # A request that turns speculation off is not indexed, and so can serve as a baseline.
        is_shared = sequence.draft_tokens != 0 and not isinstance(sequence.scope, PrivateScope)
        if len(sequence.tokens) > start and is_shared:
            self.index.add(sequence.scope, sequence.tokens, start)
            self._added[sequence] = len(sequence.tokens)

    def _matches(self, sequence: TokenSequence) -> list[tuple[Match, list[int]]]:
        """Each different next token's longest match and all its positions, best first."""
        lengths = self.index.matches(sequence.scope, sequence.tokens)
        cursor, resumed = self._cursor(sequence), -1
        answered = len(sequence.tokens) - sequence.prompt_length
        if lengths:
            longest = max(lengths, key=lambda position: (lengths[position], position))
            cursor.offer(longest, lengths[longest])
        follows = answered > _FIRST_TOKENS and cursor.mismatches <= _MAX_REPLACED_TOKENS
        if follows and self.index.holds(sequence.scope, cursor.position):
            resumed = cursor.position if cursor.resumed else -1
            credit = max(cursor.matched, _RESUMED_MATCH)
            lengths[cursor.position] = max(credit, lengths.get(cursor.position, 0))
        tokens = {position: self.index.token(position) for position in lengths}
        votes = Counter(tokens.values())
        best: dict[int, tuple[Match, list[int]]] = {}
        for position in sorted(
            lengths, key=lambda p: (lengths[p], votes[tokens[p]], p), reverse=True
        ):
            share = votes[tokens[position]] / (len(lengths) + 1)
            length = min(lengths[position], answered + _MAX_MATCH_FROM_PROMPT)
            match = Match(length, position, share, position == resumed)
            best.setdefault(tokens[position], (match, []))[1].append(position)
        return list(best.values())

    def _cursor(self, sequence: TokenSequence) -> Cursor:
        """The sequence's cursor, advanced to its last token.

        A tool call often differs from an earlier one in a name or a value, and then goes on alike.
        """
        cursor, passed = self._cursors.get(sequence, (Cursor(), len(sequence.tokens)))
        for token in sequence.tokens[passed:]:
            if not self.index.holds(sequence.scope, cursor.position):
                cursor = Cursor()
                break
            cursor.advance(token, self.index.continuation(cursor.position, MAX_EDIT_TOKENS))
        self._cursors[sequence] = cursor, len(sequence.tokens)
        return cursor

    def _follow(self, draft: Draft, match: Match, positions: list[int], rank: int) -> None:
        """Adds a branch that continues the best match, weighing how many other matches agree."""
        node, value = ROOT, 1.0
        runs = [self.index.continuation(position, draft.max_depth) for position in positions]
        for depth, token in enumerate(runs[0]):
            if value < MIN_NODE_VALUE or not draft.can_extend(node):
                break
            length = math.log1p(min(match.length + depth, 2 * MAX_MATCH_TOKENS))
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
        draft.from_other_requests.add(node)
        return node
