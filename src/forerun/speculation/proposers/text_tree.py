"""One round's guesses from a draft model with another tokenizer, retokenized for the target."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from forerun.backends.host_result import HostResult
from forerun.backends.pass_result import Ranking, Scoring, softmax
from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft
from forerun.text.transcoder import Transcoder

Path: TypeAlias = tuple[int, ...]  # the target's tokens, from below its root

_MIN_CHANCE = 0.015  # a less likely token is not worth retokenizing
_MIN_CHANCE_WITH_NOISE = 0.003  # sampling noise can lift a token a long way
# The relative weight of another drafter's guess that this model would not have made.
_UNFORESEEN_WEIGHT = 1e-3
# A path is worth reading if at least this share of its weight is in unread nodes.
_MIN_UNREAD_SHARE = 0.2
_BYTE_KINDS = re.compile(rb"([A-Za-z])|([0-9])|(\s)|([\x80-\xff])|([.:])|(.)")


class Completeness:
    """How often a guess is a complete token of the target's, by the kind of its last byte.

    The drafter's "2" may be the start of the target's "202". The drafter's next step shows whether
    it is, at no cost.
    """

    _STEP = 0.05

    def __init__(self) -> None:
        self._shares = [0.95, 0.6, 0.6, 0.6, 0.6, 0.8]  # by the groups of `_BYTE_KINDS`

    def of(self, text: bytes) -> float:
        return self._shares[self._kind(text)]

    def note(self, text: bytes, share: float) -> None:
        self._shares[self._kind(text)] += self._STEP * (share - self.of(text))

    def _kind(self, text: bytes) -> int:
        found = _BYTE_KINDS.match(text[-1:])
        return ((found and found.lastindex) or 1) - 1


class _Successor(NamedTuple):
    """A next token of the drafter's, and the target's path for the text that ends with it."""

    token: int
    path: Path
    chance: float


class TextTree:
    """A tree of the drafter's tokens, and the weights that it gives to paths of the target's.

    Each node is a text, whose weight counts for the target's tokenization of that text. Reading a
    node hands the weight on to its children, whose longer texts may be tokenized differently.
    """

    def __init__(
        self,
        draft: Draft,
        runner_draft: Draft,
        tail: list[int],
        transcoder: Transcoder,
        completeness: Completeness,
        target_vocabulary: int,
        uses_noise: bool,
    ) -> None:
        self.draft, self.runner_draft = draft, runner_draft
        self._transcoder, self._completeness = transcoder, completeness
        self._target_vocabulary, self._uses_noise = target_vocabulary, uses_noise
        # The root of the drafter's tree lies these few bytes before the end of the target's text.
        self._tail_text = transcoder.drafter.codec.decode(tail)
        self._texts = {ROOT: b""}
        self._tip = self._node_of(tail)
        self._paths: dict[int, Path] = {}
        self._read: set[int] = set()
        self._done: set[Path] = set()
        self._weights: dict[Path, float] = defaultdict(float)
        self._unread: dict[Path, dict[int, float]] = defaultdict(dict)  # nodes, with their weights
        self._children: dict[Path, dict[int, None]] = defaultdict(dict)
        self._assign(ROOT, (), 1.0)

    def can_read(self, path: Path) -> bool:
        if path in self._done:
            return False
        return not self._weights[path] or self.unread_share(path) >= _MIN_UNREAD_SHARE

    def unread_share(self, path: Path) -> float:
        weight = self._weights[path]
        return sum(self._unread[path].values()) / weight if weight > 0 else 1.0

    def complete_chance(self, path: Path) -> float:
        """The chance that a path's last token is complete, if the text begins with the path."""
        ending = self._transcoder.target.codec.decode(path[-1:])
        if not ending:
            return 1.0
        return 1 - self.unread_share(path) * (1 - self._completeness.of(ending))

    def to_read(self, paths: Iterable[Path], room: int) -> list[int]:
        """The nodes to read to learn what follows the paths, up to `room` of them."""
        wanted: set[int] = set()
        for path in paths:
            self._done.add(path)
            node, nodes = self._node_at(path), set(wanted)
            while node >= ROOT and node not in self._read:
                nodes.add(node)
                node = self.runner_draft.parents[node]
            wanted = nodes if len(nodes) <= room else wanted
        return sorted(wanted)

    def record(self, node: int, ranking: Ranking) -> list[Path]:
        """Records a node's best logits, and returns the paths whose successors' weights changed."""
        self._read.add(node)
        if node not in self._paths:
            if (path := self._retokenize(self._texts[node])) is None:
                return []
            known = next(filter(None, map(self._weights.get, _prefixes(path)[::-1])), 1.0)
            self._assign(node, path, _UNFORESEEN_WEIGHT * known)
        path = self._paths[node]
        weight = self._unread[path].pop(node)
        successors, rest = self._successors(node, ranking)
        if path and successors:
            whole = sum(
                successor.chance for successor in successors if successor.path[: len(path)] == path
            )
            self._completeness.note(
                self._texts[node], whole / sum(successor.chance for successor in successors)
            )
        self._add_weight(path, -weight * (1 - rest))
        changed = [path, path[:-1]]
        for token, to, chance in self._as_sampled(path, successors, ranking):
            if token in self._transcoder.drafter.end_tokens:
                self._add_weight(to, weight * chance)
            else:
                self._assign(self._child(node, token), to, weight * chance)
                self._done.discard(to)
            changed += _prefixes(to)[max(len(path) - 1, 0) : -1]
        return changed

    def confidences(self, path: Path, rivals: Iterable[int] = ()) -> dict[int, float]:
        """Confidence in each token after a path, best first. `rivals` are others' guesses there."""
        total, spelling = self._weights[path], self._transcoder.target.codec.spelling
        found: dict[int, float] = defaultdict(float)
        for token in self._children[path] if total > 0 else ():
            share, whole = (
                self._weights[(*path, token)] / total,
                self.complete_chance((*path, token)),
            )
            found[token] += share * whole
            for rival in rivals:
                if rival != token and spelling(rival).startswith(spelling(token)):
                    found[rival] += share * (1 - whole)
        return dict(sorted(found.items(), key=lambda entry: entry[1], reverse=True))

    def best_path(self) -> Iterator[Path]:
        """Yields each prefix of the heaviest path, from the root down."""
        path: Path = ()
        while True:
            yield path
            if not (below := [(*path, token) for token in self._children[path]]):
                return
            path = max(below, key=self._weights.__getitem__)

    def _successors(self, node: int, ranking: Ranking) -> tuple[list[_Successor], float]:
        """The likely next tokens that the target could write, and the unlikely ones' chance."""
        text, drafter = self._texts[node], self._transcoder.drafter
        chances = softmax(ranking)
        behind = len(text) < len(self._tail_text)
        if behind:  # the tokens that lead to the target's end count, however unlikely they are
            chances = (
                dict.fromkeys(self.runner_draft.children[node], min(chances.values(), default=1))
                | chances
            )
        min_chance = _MIN_CHANCE if self.draft.sequence.sampler.greedy else _MIN_CHANCE_WITH_NOISE
        nexts, rest = [], 0.0
        for token, chance in chances.items():
            longer = text + drafter.codec.spelling(token)
            path: Path | None = None
            if len(longer) <= len(self._tail_text) and longer != text:
                path = () if token in self.runner_draft.children[node] else None
            elif chance < min_chance and not behind:
                rest += chance
            elif longer != text:
                path = self._retokenize(longer)
            elif token in drafter.end_tokens and not behind:
                end = self._transcoder.target.end_token
                path = None if end is None else (*self._paths[node], end)
            if path is not None:
                nexts.append(_Successor(token, path, chance))
        return nexts, rest

    def _as_sampled(
        self, path: Path, successors: list[_Successor], ranking: Ranking
    ) -> list[_Successor]:
        """Applies the request's penalties, grammar and noise to the tokens that follow the path."""
        depth, sampler = len(path), self.draft.sequence.sampler
        firsts = [
            successor.path[depth:][:1] if successor.path[:depth] == path else ()
            for successor in successors
        ]
        before: dict[int, float] = defaultdict(float)
        for first, successor in zip(firsts, successors, strict=True):
            if first and successor.chance > 0:
                before[first[0]] += successor.chance
        try:
            scoring = sampler.scoring(self._target_vocabulary, path) if before else None
            if scoring is None or not _changes_scores(scoring):
                return successors
            scoring = scoring if self._uses_noise else scoring._replace(noise_key=None)
            logits = np.full((1, self._target_vocabulary), -np.inf, np.float32)
            logits[0, list(before)] = np.log(list(before.values())) + ranking[0][1]
            after = softmax(HostResult(logits).rank({0: lambda _: scoring}, len(before))(0))
        except GenerationError:  # the grammar allows none of them
            after = {}
        total = sum(before.values())
        return [
            successor._replace(
                chance=successor.chance * total * after.get(first[0], 0) / before[first[0]]
            )
            if first and successor.chance > 0
            else successor
            for first, successor in zip(firsts, successors, strict=True)
        ]

    def _retokenize(self, text: bytes) -> Path | None:
        """The target's path for a node's text, or None if the target could not write that text."""
        if self._tail_text.startswith(text):
            return ()
        if not text.startswith(self._tail_text):
            return None
        path = self._transcoder.target_tokens_after(
            self.draft.tokens[ROOT], text[len(self._tail_text) :]
        )
        return path if path and max(path) < self._target_vocabulary else None

    def _node_at(self, path: Path) -> int:
        if not path:
            return self._tip
        if unread := self._unread[path]:
            return max(unread, key=unread.__getitem__)
        text = self._tail_text + self._transcoder.target.codec.decode(path)
        return self._node_of(self._transcoder.encode_unfinished(text))

    def _node_of(self, tokens: Iterable[int]) -> int:
        node = ROOT
        for token in tokens:
            node = self._child(node, token)
        return node

    def _child(self, parent: int, token: int) -> int:
        node = self.runner_draft.add(parent, token, "")
        self._texts[node] = self._texts[parent] + self._transcoder.drafter.codec.spelling(token)
        return node

    def _assign(self, node: int, path: Path, weight: float) -> None:
        self._paths[node], self._unread[path][node] = path, weight
        self._add_weight(path, weight)

    def _add_weight(self, path: Path, weight: float) -> None:
        for prefix in _prefixes(path):
            self._weights[prefix] = max(self._weights[prefix] + weight, 0.0)
            if prefix and weight > 0:
                self._children[prefix[:-1]][prefix[-1]] = None


def _prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def _changes_scores(scoring: Scoring) -> bool:
    masks = (scoring.bias, scoring.repeated, scoring.penalties, scoring.forbidden)
    return bool(scoring.temperature) or any(mask is not None for mask in masks)
