"""Guesses that the text goes on as it did before, in the prompt, the answer or a prediction."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.speculation.cursor import NEARBY, Cursor
from forerun.speculation.draft import ROOT, Draft, TokenSequence
from forerun.speculation.policy.calibration import Calibrator, PendingEstimates
from forerun.speculation.policy.controller import Controller
from forerun.speculation.proposers.base import NEGLIGIBLE, Proposer

# The endings that are indexed. Only the last few places of each are tried, so the work for a token
# does not grow with the context.
_ENDINGS = (6, 3, 2, 1)
_PLACES = 4
_LONGEST_MATCH = 48
_RUNS = 3
# A caller's prediction starts with the credit of a match this long.
_PREDICTION_MATCH = 6
_BOUNDARY = -1
# Of prompts and predictions, in a round. More could hold up every request for seconds.
_INDEXED_A_ROUND = 16384


class Match(NamedTuple):
    """An earlier place that ends as the sequence does now."""

    length: int
    place: int  # of the token that came next
    share: float  # of the places tried that went on with that token
    resumed: bool


class _Index:
    """An n-gram index over the prediction, the escaped messages and the sequence."""

    def __init__(self, sequence: TokenSequence) -> None:
        self.corpus: list[int] = []
        self._places: dict[tuple[int, ...], list[int]] = {}
        before = [*sequence.prediction, _BOUNDARY]
        before += [*sequence.escaped, _BOUNDARY] if sequence.escaped else ()
        self._offset, self._text = len(before), sequence
        self._cursor = Cursor(0, _PREDICTION_MATCH) if sequence.prediction else Cursor()
        self.unread = before + sequence.tokens[: sequence.prompt_length]

    def read(self, most: int) -> int:
        """Indexes up to so many more tokens of the opening, and returns how many."""
        tokens, self.unread = self.unread[:most], self.unread[most:]
        for token in tokens:
            self._append(token)
        return len(tokens)

    def matches(self) -> list[Match]:
        """The longest match for each different next token, best first."""
        cursor = self._cursor
        for token in self._text.tokens[len(self.corpus) - self._offset :]:
            if cursor.place >= 0:
                cursor.advance(token, self.corpus[cursor.place : cursor.place + NEARBY])
            self._append(token)
        lengths = self._candidates()
        votes = Counter(self.corpus[place] for place in lengths)
        resumed = cursor.place if cursor.resumed else -1
        best: dict[int, Match] = {}
        # Of equal matches, the one that was being followed wins, and then the commonest token.
        for place in sorted(
            lengths,
            key=lambda p: (lengths[p] + (p == cursor.place), votes[self.corpus[p]], p),
            reverse=True,
        ):
            token = self.corpus[place]
            share = votes[token] / (len(lengths) + 1)
            best.setdefault(token, Match(lengths[place], place, share, place == resumed))
        found = list(best.values())
        if found:
            cursor.offer(found[0].place, found[0].length)
        return found

    def run(self, place: int, length: int) -> list[int]:
        """What follows a place. Past the end it repeats, as a loop in the text would."""
        tokens = self.corpus[place : place + length]
        if _BOUNDARY in tokens:
            return tokens[: tokens.index(_BOUNDARY)]
        return (tokens * -(-length // len(tokens)))[:length]

    def _append(self, token: int) -> None:
        corpus = self.corpus
        if token != _BOUNDARY:
            for size in _ENDINGS:
                places = self._places.setdefault(tuple(corpus[-size:]), [])
                places.append(len(corpus))
                del places[:-_PLACES]
        corpus.append(token)

    def _candidates(self) -> dict[int, int]:
        corpus = self.corpus
        places = {p for size in _ENDINGS for p in self._places.get(tuple(corpus[-size:]), ())}
        lengths = {place: self._match_length(place) for place in places}
        if 0 <= (place := self._cursor.place) < len(corpus) and corpus[place] != _BOUNDARY:
            lengths[place] = max(self._cursor.matched, lengths.get(place, 0))
        return lengths

    def _match_length(self, place: int) -> int:
        corpus, length, longest = self.corpus, 0, min(place, _LONGEST_MATCH)
        while length < longest and corpus[place - 1 - length] == corpus[-1 - length]:
            length += 1
        return length


class LookupProposer(Proposer):
    """Prompt lookup. With `everywhere` off, it serves only requests that bring a prediction."""

    def __init__(self, everywhere: bool = True) -> None:
        super().__init__("lookup", PendingEstimates())
        self._everywhere = everywhere
        self._indexes: dict[TokenSequence, _Index] = {}
        # Constant, log of the match's length, share, not the best match, resumed.
        self.first_calibrator = Calibrator((-3.5, 1.55, 3.5, -1.1, 0.2), (0.5, 0.25, 0.5, 0.5, 1))
        # Constant, log of the length that the match has by then.
        self.later_calibrator = Calibrator((-0.5, 0.85), (0.6, 0.3))

    def chain(self, drafts: Sequence[Draft]) -> None:
        for draft in self._indexed(drafts):
            for match, run in self._runs(draft)[:1]:
                node = ROOT
                for token in run:
                    if draft.can_extend(node):
                        node = self._add(draft, node, token, match)

    def extend(self, drafts: Sequence[Draft], controller: Controller) -> None:
        for draft in self._indexed(drafts):
            for rank, (match, run) in enumerate(self._runs(draft)):
                node, value = ROOT, 1.0
                for depth, token in enumerate(run):
                    if value < NEGLIGIBLE or not draft.can_extend(node):
                        break
                    length = math.log1p(min(match.length + depth, 2 * _LONGEST_MATCH))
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
        """Of the run that `chain` would add. One that is not indexed yet has none."""
        index = self._indexes.get(draft.sequence)
        matches = index.matches() if index and not index.unread else []
        return matches[0].length if matches else 0

    def release(self, sequence: TokenSequence) -> None:
        self._indexes.pop(sequence, None)

    def _add(self, draft: Draft, parent: int, token: int, match: Match, chance: float = 0) -> int:
        node = draft.add(parent, token, self.name, chance)
        if match.place < len(draft.sequence.prediction):
            draft.predicted.add(node)
        return node

    def _indexed(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        """Those that it serves, once it has read their openings."""
        budget = _INDEXED_A_ROUND
        for draft in drafts:
            sequence = draft.sequence
            if sequence not in self._indexes and (self._everywhere or sequence.prediction):
                self._indexes[sequence] = _Index(sequence)
            if index := self._indexes.get(sequence):
                budget -= index.read(budget)
                if not index.unread:
                    yield draft

    def _runs(self, draft: Draft) -> list[tuple[Match, list[int]]]:
        index = self._indexes[draft.sequence]
        return [(one, index.run(one.place, draft.max_depth)) for one in index.matches()[:_RUNS]]
