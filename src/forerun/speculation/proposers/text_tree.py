"""One round's guesses of a draft model with another tokenizer, cut into the target's tokens."""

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

# A token that is less likely is not worth cutting. Noise can lift one a long way.
_UNLIKELY, _UNLIKELY_WITH_NOISE = 0.015, 0.003
# The weight of another drafter's guess that this model would not have made.
_UNFORESEEN = 1e-3
# A text is worth reading on from if it has this share of its path's weight.
_WORTH_READING = 0.2
_ENDINGS = re.compile(rb"([A-Za-z])|([0-9])|(\s)|([\x80-\xff])|([.:])|(.)")


class Completeness:
    """How often a guess that ends in some kind of byte is all of the target's token.

    The drafter's "2" may be the start of the target's "202". Its own next step tells, at no cost.
    """

    _STEP = 0.05

    def __init__(self) -> None:
        self._shares = [0.95, 0.6, 0.6, 0.6, 0.6, 0.8]

    def of(self, text: bytes) -> float:
        return self._shares[self._kind(text)]

    def note(self, text: bytes, share: float) -> None:
        self._shares[self._kind(text)] += self._STEP * (share - self.of(text))

    def _kind(self, text: bytes) -> int:
        found = _ENDINGS.match(text[-1:])
        return ((found and found.lastindex) or 1) - 1


class _Next(NamedTuple):
    """A token of the drafter's, and where it takes the text."""

    token: int
    path: Path
    chance: float


class TextTree:
    """A tree in the drafter's tokens, and the weight that it gives to paths in the target's.

    Each node is a text. Its weight counts for the tokens that this text is cut into. Reading a node
    hands the weight on to its children, whose longer texts may be cut in another way.
    """

    def __init__(
        self,
        draft: Draft,
        own: Draft,
        tail: list[int],
        transcoder: Transcoder,
        completeness: Completeness,
        width: int,
        uses_noise: bool,
    ) -> None:
        self.draft, self.own = draft, own
        self._transcoder, self._completeness = transcoder, completeness
        self._width, self._uses_noise = width, uses_noise
        # The root of its own tree lies a few bytes before the end of the target's text.
        self._behind = transcoder.drafter.codec.decode(tail)
        self._texts = {ROOT: b""}
        self._tip = self._node_of(tail)
        self._paths: dict[int, Path] = {}
        self._read: set[int] = set()
        self._done: set[Path] = set()
        self._weights: dict[Path, float] = defaultdict(float)
        self._unread: dict[Path, dict[int, float]] = defaultdict(dict)  # nodes, with their weights
        self._children: dict[Path, dict[int, None]] = defaultdict(dict)
        self._place(ROOT, (), 1.0)

    def can_read(self, path: Path) -> bool:
        if path in self._done:
            return False
        return not self._weights[path] or self.unread_share(path) >= _WORTH_READING

    def unread_share(self, path: Path) -> float:
        weight = self._weights[path]
        return sum(self._unread[path].values()) / weight if weight > 0 else 1.0

    def wholeness(self, path: Path) -> float:
        """The chance that the last token of a path is whole, if the text begins with it."""
        ending = self._transcoder.target.codec.decode(path[-1:])
        if not ending:
            return 1.0
        return 1 - self.unread_share(path) * (1 - self._completeness.of(ending))

    def to_read(self, paths: Iterable[Path], room: int) -> list[int]:
        """The nodes that tell what follows those paths, as far as there is room."""
        wanted: set[int] = set()
        for path in paths:
            self._done.add(path)
            node, nodes = self._node_at(path), set(wanted)
            while node >= ROOT and node not in self._read:
                nodes.add(node)
                node = self.own.parents[node]
            wanted = nodes if len(nodes) <= room else wanted
        return sorted(wanted)

    def take(self, node: int, ranking: Ranking) -> list[Path]:
        """Takes a node's best logits. Returns the paths after which the weights have changed."""
        self._read.add(node)
        if node not in self._paths:
            if (path := self._cut(self._texts[node])) is None:
                return []
            known = next(filter(None, map(self._weights.get, _prefixes(path)[::-1])), 1.0)
            self._place(node, path, _UNFORESEEN * known)
        path = self._paths[node]
        weight = self._unread[path].pop(node)
        nexts, rest = self._successors(node, ranking)
        if path and nexts:
            whole = sum(one.chance for one in nexts if one.path[: len(path)] == path)
            self._completeness.note(self._texts[node], whole / sum(one.chance for one in nexts))
        self._weigh(path, -weight * (1 - rest))
        changed = [path, path[:-1]]
        for token, to, chance in self._as_sampled(path, nexts, ranking):
            if token in self._transcoder.drafter.end_tokens:
                self._weigh(to, weight * chance)
            else:
                self._place(self._child(node, token), to, weight * chance)
                self._done.discard(to)
            changed += _prefixes(to)[max(len(path) - 1, 0) : -1]
        return changed

    def confidences(self, path: Path, rivals: Iterable[int] = ()) -> dict[int, float]:
        """For the tokens after a path, best first. `rivals` are other drafters' guesses there."""
        total, spelling = self._weights[path], self._transcoder.target.codec.spelling
        found: dict[int, float] = defaultdict(float)
        for token in self._children[path] if total > 0 else ():
            share, whole = self._weights[(*path, token)] / total, self.wholeness((*path, token))
            found[token] += share * whole
            for rival in rivals:
                if rival != token and spelling(rival).startswith(spelling(token)):
                    found[rival] += share * (1 - whole)
        return dict(sorted(found.items(), key=lambda entry: entry[1], reverse=True))

    def best_path(self) -> Iterator[Path]:
        """From the root down."""
        path: Path = ()
        while True:
            yield path
            if not (below := [(*path, token) for token in self._children[path]]):
                return
            path = max(below, key=self._weights.__getitem__)

    def _successors(self, node: int, ranking: Ranking) -> tuple[list[_Next], float]:
        """The likely ones that the target could write, and the chance of the unlikely ones."""
        text, drafter = self._texts[node], self._transcoder.drafter
        chances = softmax(ranking)
        behind = len(text) < len(self._behind)
        if behind:  # the tokens that lead to the target's end count, however unlikely they are
            chances = (
                dict.fromkeys(self.own.children[node], min(chances.values(), default=1)) | chances
            )
        least = _UNLIKELY if self.draft.sequence.sampler.greedy else _UNLIKELY_WITH_NOISE
        nexts, rest = [], 0.0
        for token, chance in chances.items():
            longer = text + drafter.codec.spelling(token)
            path: Path | None = None
            if len(longer) <= len(self._behind) and longer != text:
                path = () if token in self.own.children[node] else None
            elif chance < least and not behind:
                rest += chance
            elif longer != text:
                path = self._cut(longer)
            elif token in drafter.end_tokens and not behind:
                end = self._transcoder.target.end_token
                path = None if end is None else (*self._paths[node], end)
            if path is not None:
                nexts.append(_Next(token, path, chance))
        return nexts, rest

    def _as_sampled(self, path: Path, nexts: list[_Next], ranking: Ranking) -> list[_Next]:
        """Applies the request's penalties, grammar and noise to the tokens that follow the path."""
        depth, sampler = len(path), self.draft.sequence.sampler
        firsts = [one.path[depth:][:1] if one.path[:depth] == path else () for one in nexts]
        before: dict[int, float] = defaultdict(float)
        for first, one in zip(firsts, nexts, strict=True):
            if first and one.chance > 0:
                before[first[0]] += one.chance
        try:
            scoring = sampler.scoring(self._width, path) if before else None
            if scoring is None or not _changes_scores(scoring):
                return nexts
            scoring = scoring if self._uses_noise else scoring._replace(noise_key=None)
            logits = np.full((1, self._width), -np.inf, np.float32)
            logits[0, list(before)] = np.log(list(before.values())) + ranking[0][1]
            after = softmax(HostResult(logits).rank({0: lambda _: scoring}, len(before))(0))
        except GenerationError:  # the grammar allows none of them
            after = {}
        total = sum(before.values())
        return [
            one._replace(chance=one.chance * total * after.get(first[0], 0) / before[first[0]])
            if first and one.chance > 0
            else one
            for first, one in zip(firsts, nexts, strict=True)
        ]

    def _cut(self, text: bytes) -> Path | None:
        if self._behind.startswith(text):
            return ()
        if not text.startswith(self._behind):
            return None
        path = self._transcoder.cut(self.draft.tokens[ROOT], text[len(self._behind) :])
        return path if path and max(path) < self._width else None

    def _node_at(self, path: Path) -> int:
        if not path:
            return self._tip
        if unread := self._unread[path]:
            return max(unread, key=unread.__getitem__)
        text = self._behind + self._transcoder.target.codec.decode(path)
        return self._node_of(self._transcoder.unfinished(text))

    def _node_of(self, tokens: Iterable[int]) -> int:
        node = ROOT
        for token in tokens:
            node = self._child(node, token)
        return node

    def _child(self, parent: int, token: int) -> int:
        node = self.own.add(parent, token, "")
        self._texts[node] = self._texts[parent] + self._transcoder.drafter.codec.spelling(token)
        return node

    def _place(self, node: int, path: Path, weight: float) -> None:
        self._paths[node], self._unread[path][node] = path, weight
        self._weigh(path, weight)

    def _weigh(self, path: Path, weight: float) -> None:
        for prefix in _prefixes(path):
            self._weights[prefix] = max(self._weights[prefix] + weight, 0.0)
            if prefix and weight > 0:
                self._children[prefix[:-1]][prefix[-1]] = None


def _prefixes(path: Path) -> list[Path]:
    return [path[:length] for length in range(len(path) + 1)]


def _changes_scores(scoring: Scoring) -> bool:
    masks = (scoring.bias, scoring.repeated, scoring.penalties, scoring.forbidden)
    return bool(scoring.temperature) or any(one is not None for one in masks)
