"""Runs a small model over drafts, a level at a time, and keeps its KV in step with each text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from forerun.backends.base import CHUNK_TOKENS, Backend, Segment
from forerun.speculation.draft import ROOT, Draft, Text
from forerun.tree import Floats, TokenTree


@dataclass
class _Cache:
    """The text's first `read` tokens lie in line. This round's tree lies after them."""

    pages: list[int] = field(default_factory=list)
    read: int = 0
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    index_of: dict[int, int] = field(default_factory=dict)  # a draft's node, in this tree

    def forget_tree(self) -> None:
        self.tokens, self.parents, self.index_of = [], [], {}


class DraftModel:
    def __init__(self, backend: Backend, target_vocabulary: int) -> None:
        self.backend = backend
        self._width = target_vocabulary
        self._caches: dict[Text, _Cache] = {}

    def begin(self, draft: Draft) -> int:
        """Starts a round, and returns how many nodes below the root the model has room to read."""
        cache = self._caches.setdefault(draft.text, _Cache())
        cache.forget_tree()
        length = len(draft.text.tokens)
        if length > self.backend.context:
            self.backend.pages.shrink(cache.pages)
            return -1
        wanted = min(length + draft.max_guesses, self.backend.context)
        return min(self.backend.pages.grow(cache.pages, wanted), wanted) - length

    def read(self, wanted: Mapping[Draft, Sequence[int]]) -> list[Floats]:
        """One pass: the logits after each node, in order. A node's parent must come before it."""
        segments = [self._segment(draft, nodes) for draft, nodes in wanted.items()]
        result = self.backend.forward(segments)
        rows = sum(segment.outputs for segment in segments)
        return [self._fitted(result.logits(row)) for row in range(rows)]

    def commit(self, draft: Draft, accepted: Sequence[int]) -> None:
        """Keeps the KV of the accepted nodes that the model has read."""
        cache = self._caches.get(draft.text)
        if cache is None or not cache.index_of:
            return
        first = cache.read + cache.index_of[ROOT] + 1
        slots = [cache.read + cache.index_of[node] for node in accepted if node in cache.index_of]
        self.backend.move(cache.pages, slots, first)
        cache.read = first + len(slots)
        cache.forget_tree()

    def release(self, text: Text) -> None:
        if cache := self._caches.pop(text, None):
            self.backend.pages.shrink(cache.pages)

    def _segment(self, draft: Draft, nodes: Sequence[int]) -> Segment:
        cache = self._caches[draft.text]
        cached = len(cache.tokens)
        for node in nodes:
            if node == ROOT:
                self._catch_up(draft.text, cache)
            else:
                cache.tokens += self._known([draft.tokens[node]])
                cache.parents.append(cache.index_of[draft.parents[node]])
            cache.index_of[node] = len(cache.tokens) - 1
        tree = TokenTree(cache.tokens, cache.parents)
        return Segment(tree, cache.pages, cache.read, len(nodes), cached)

    def _catch_up(self, text: Text, cache: _Cache) -> None:
        """Reads a long backlog now. A short one rides in the pass that reads the root."""
        cache.read = min(cache.read, len(text.tokens) - 1)
        while len(text.tokens) - cache.read > CHUNK_TOKENS:
            chunk = self._known(text.tokens[cache.read : cache.read + CHUNK_TOKENS])
            self.backend.forward([Segment(TokenTree.chain(chunk), cache.pages, cache.read, 0)])
            cache.read += len(chunk)
        cache.tokens = self._known(text.tokens[cache.read :])
        cache.parents = list(range(-1, len(cache.tokens) - 1))

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target may pick one of its padding ids, which mean nothing to either model."""
        return [token if token < self.backend.vocabulary else 0 for token in tokens]

    def _fitted(self, logits: Floats) -> Floats:
        if len(logits) >= self._width:
            return logits[: self._width]
        return np.pad(logits, (0, self._width - len(logits)), constant_values=-np.inf)
