"""Prompt lookup: guesses that the text goes on as it did in the prompt, answer or prediction."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.speculation.cursor import MAX_EDIT_TOKENS, Cursor
from forerun.speculation.draft import ROOT, Draft, TokenSequence
from forerun.speculation.policy.calibration import Calibrator, PendingEstimates
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import MIN_NODE_VALUE, Proposer

_NGRAM_SIZES = (6, 3, 2, 1)  # lengths of the indexed n-grams, in tokens
# Only the latest occurrences of an n-gram are tried, so work per token does not grow with context.
_MAX_OCCURRENCES = 4
_MAX_MATCH_TOKENS = 48
_MAX_MATCHES = 3  # that each add a branch to a draft
# A caller's prediction starts out as if this many of its tokens had matched.
_PREDICTION_MATCH = 6
_BOUNDARY = -1  # separates the texts in an index
# Tokens of prompts and predictions. More could hold up every request for seconds.
_MAX_INDEXED_PER_ROUND = 16384


class Match(NamedTuple):
    """An earlier occurrence of the sequence's current suffix."""

    length: int
    position: int  # of the token that came next
    share: float  # of the occurrences tried, those that went on with that token
    resumed: bool  # whether the cursor has just picked the passage up after an edit


class _Index:
    """An n-gram index over the prediction, the escaped messages and the sequence."""

    def __init__(self, sequence: TokenSequence) -> None:
        self.corpus: list[int] = []
        self._positions: dict[tuple[int, ...], list[int]] = {}
        before = [*sequence.prediction, _BOUNDARY]
        before += [*sequence.escaped, _BOUNDARY] if sequence.escaped else ()
        self._offset, self._sequence = len(before), sequence
        self._cursor = Cursor(0, _PREDICTION_MATCH) if sequence.prediction else Cursor()
        self.pending = before + sequence.tokens[: sequence.prompt_length]

    def index_pending(self, limit: int) -> int:
        """Indexes up to `limit` more tokens from before the answer, and returns how many."""
        tokens, self.pending = self.pending[:limit], self.pending[limit:]
        for token in tokens:
            self._append(token)
        return len(tokens)

    def matches(self) -> list[Match]:
        """The longest match for each different next token, best first."""
        cursor = self._cursor
        for token in self._sequence.tokens[len(self.corpus) - self._offset :]:
            if cursor.position >= 0:
                cursor.advance(
                    token, self.corpus[cursor.position : cursor.position + MAX_EDIT_TOKENS]
                )
            self._append(token)
        lengths = self._candidates()
        votes = Counter(self.corpus[position] for position in lengths)
        resumed = cursor.position if cursor.resumed else -1
        best: dict[int, Match] = {}
        # Of equal matches, the one that was being followed wins, and then the commonest token.
        for position in sorted(
            lengths,
            key=lambda p: (lengths[p] + (p == cursor.position), votes[self.corpus[p]], p),
            reverse=True,
        ):
            token = self.corpus[position]
            share = votes[token] / (len(lengths) + 1)
            best.setdefault(token, Match(lengths[position], position, share, position == resumed))
        found = list(best.values())
        if found:
            cursor.offer(found[0].position, found[0].length)
        return found

    def continuation(self, position: int, length: int) -> list[int]:
        """The tokens from a position on. Past the end they repeat, as a loop in the text would."""
        tokens = self.corpus[position : position + length]
        if _BOUNDARY in tokens:
            return tokens[: tokens.index(_BOUNDARY)]
        return (tokens * -(-length // len(tokens)))[:length]

    def _append(self, token: int) -> None:
        corpus = self.corpus
        if token != _BOUNDARY:
            for size in _NGRAM_SIZES:
                positions = self._positions.setdefault(tuple(corpus[-size:]), [])
                positions.append(len(corpus))
                del positions[:-_MAX_OCCURRENCES]
        corpus.append(token)

    def _candidates(self) -> dict[int, int]:
        corpus = self.corpus
        positions = {
            p for size in _NGRAM_SIZES for p in self._positions.get(tuple(corpus[-size:]), ())
        }
        lengths = {position: self._match_length(position) for position in positions}
        if 0 <= (position := self._cursor.position) < len(corpus) and corpus[position] != _BOUNDARY:
            lengths[position] = max(self._cursor.matched, lengths.get(position, 0))
        return lengths

    def _match_length(self, position: int) -> int:
        corpus, length, longest = self.corpus, 0, min(position, _MAX_MATCH_TOKENS)
        while length < longest and corpus[position - 1 - length] == corpus[-1 - length]:
            length += 1
        return length


class LookupProposer(Proposer):
    """Prompt lookup. With `everywhere` off, it serves only requests that bring a prediction."""

    def __init__(self, everywhere: bool = True) -> None:
        super().__init__("lookup", PendingEstimates())
        self._everywhere = everywhere
        self._indexes: dict[TokenSequence, _Index] = {}
        # For a branch's first token: constant, log of match length, share, not the best, resumed.
        self.first_calibrator = Calibrator((-3.5, 1.55, 3.5, -1.1, 0.2), (0.5, 0.25, 0.5, 0.5, 1))
        # For later tokens: constant, log of the length that the match has by then.
        self.later_calibrator = Calibrator((-0.5, 0.85), (0.6, 0.3))

    def chain(self, drafts: Sequence[Draft]) -> None:
        for draft in self._indexed(drafts):
            for match, continuation in self._continuations(draft)[:1]:
                node = ROOT
                for token in continuation:
                    if draft.can_extend(node):
                        node = self._add(draft, node, token, match)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        for draft in self._indexed(drafts):
            for rank, (match, continuation) in enumerate(self._continuations(draft)):
                node, value = ROOT, 1.0
                for depth, token in enumerate(continuation):
                    if value < MIN_NODE_VALUE or not draft.can_extend(node):
                        break
                    length = math.log1p(min(match.length + depth, 2 * _MAX_MATCH_TOKENS))
                    calibrator, features = (
                        (self.later_calibrator, [1, length])
                        if depth
                        else (
                            self.first_calibrator,
                            [1, length, match.share, rank > 0, match.resumed],
                        )
                    )
                    chance = self.estimates.estimate(draft, node, token, calibrator, features)
                    node = self._add(draft, node, token, match, chance)
                    value *= chance

    def longest_match(self, draft: Draft) -> int:
        """The length of the match that `chain` would follow, or 0 until the prompt is indexed."""
        index = self._indexes.get(draft.sequence)
        matches = index.matches() if index and not index.pending else []
        return matches[0].length if matches else 0

    def release(self, sequence: TokenSequence) -> None:
        self._indexes.pop(sequence, None)

    def _add(self, draft: Draft, parent: int, token: int, match: Match, chance: float = 0) -> int:
        node = draft.add(parent, token, self.name, chance)
        if match.position < len(draft.sequence.prediction):
            draft.predicted.add(node)
        return node

    def _indexed(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        """Indexes more of the prompts, and yields the drafts whose index is complete."""
        budget = _MAX_INDEXED_PER_ROUND
        for draft in drafts:
            sequence = draft.sequence
            if sequence not in self._indexes and (self._everywhere or sequence.prediction):
                self._indexes[sequence] = _Index(sequence)
            if index := self._indexes.get(sequence):
                budget -= index.index_pending(budget)
                if not index.pending:
                    yield draft

    def _continuations(self, draft: Draft) -> list[tuple[Match, list[int]]]:
        index = self._indexes[draft.sequence]
        return [
            (match, index.continuation(match.position, draft.max_depth))
            for match in index.matches()[:_MAX_MATCHES]
        ]
