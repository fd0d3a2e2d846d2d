"""Runs a small model over drafts, a level at a time, and keeps its KV in step with each text."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.base import Backend
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment, TokenTree, pass_size
from forerun.kv.prefix_cache import PrefixCache
from forerun.speculation.draft import ROOT, Draft, TokenSequence
from forerun.speculation.policy.costs import CostCurve
from forerun.speculation.proposers.base import Clock
from forerun.speculation.runners.view import SHORTEST_ENDING, WHOLE, View

# The windows of so many earlier texts are tried on a new one, which may be their next turn.
_RECENT_VIEWS = 64


@dataclass
class _Cache:
    """The first `read` tokens of the view lie in line, and this round's tree lies after them."""

    pages: list[int] = field(default_factory=list)
    view: View = WHOLE
    read: int = 0
    room: int = 0  # slots that it may fill this round
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    index_of: dict[int, int] = field(default_factory=dict)  # a draft's node, in this tree

    def forget_tree(self) -> None:
        self.tokens, self.parents, self.index_of = [], [], {}


def each_node(wanted: Mapping[Draft, Sequence[int]]) -> list[tuple[Draft, int]]:
    """In the order of a pass's rows."""
    return [(draft, node) for draft, nodes in wanted.items() for node in nodes]


class DraftRunner:
    def __init__(
        self, backend: Backend, target_vocabulary: int, costs: CostCurve, clock: Clock
    ) -> None:
        self.backend = backend
        self.costs = costs
        self.clock = clock
        self.pass_seconds = 0.0  # all so far
        self._width = target_vocabulary
        self._caches: dict[TokenSequence, _Cache] = {}
        self._prefixes = PrefixCache(backend)
        self._recent_views: deque[View] = deque(maxlen=_RECENT_VIEWS)

    def meet(self, sequence: TokenSequence) -> None:
        """Takes up a new text where an earlier one with the same opening left off."""
        if sequence in self._caches:
            return

        def reach(view: View) -> int:
            known = self._prefixes.known(self._key(sequence.tokens[:-1], view))
            past_gap = known >= (view.gap.start - view.start) * bool(view.gap) + SHORTEST_ENDING
            return known + view.skipped if past_gap or view == WHOLE else 0

        self._open(sequence, max([WHOLE, *self._recent_views], key=reach))

    def visible(self, sequence: TokenSequence) -> int:
        """How many of the text's tokens the model is to see."""
        cache = self._caches.get(sequence)
        return len(sequence.tokens) - (cache.view.skipped if cache else 0)

    def backlog(self, sequence: TokenSequence) -> int:
        """How many of those it has yet to read, the root included."""
        cache = self._caches.get(sequence)
        return self.visible(sequence) - (cache.read if cache else 0)

    def restart(self, sequence: TokenSequence, window: int) -> None:
        """From now on it sees the opening that it knows, and `window` more of the text so far."""
        self.release(sequence)
        known = self._prefixes.known(sequence.tokens[:-1])
        self._open(
            sequence, View.window(len(sequence.tokens), window, known, sequence.last_message)
        )

    def begin(self, draft: Draft, nodes: int) -> bool:
        """Starts a round of reading up to so many nodes. False if not even the root fits."""
        sequence = draft.sequence
        self.meet(sequence)
        cache = self._caches[sequence]
        cache.forget_tree()
        length = self.visible(sequence)
        wanted = min(length + nodes, self.backend.context)
        cache.room = min(self.backend.pages.grow(cache.pages, wanted), wanted) - length + 1
        if cache.room < 1:
            self.release(sequence)
        return cache.room > 0

    def room(self, sequence: TokenSequence) -> int:
        """How many more nodes it can read this round."""
        cache = self._caches[sequence]
        return cache.room - len(cache.index_of)

    def has_read(self, draft: Draft, node: int) -> bool:
        return node in self._caches[draft.sequence].index_of

    def can_read(self, draft: Draft, node: int) -> bool:
        """In the next pass, together with any of its ancestors that are unread."""
        return not self.has_read(draft, node)

    def read(self, wanted: Mapping[Draft, Sequence[int]]) -> PassResult:
        """One pass, with a row for each node, in order. A node's parent must come before it."""
        segments = [self._segment(draft, nodes) for draft, nodes in wanted.items()]
        with self._timing(segments):
            result = self.backend.forward(segments)
        return result.resized(self._width)

    def commit(self, sequence: TokenSequence, path: Iterable[int]) -> None:
        """Keeps the KV of the nodes on the true path, from the root down, that it has read."""
        cache = self._caches.get(sequence)
        if cache is None or not cache.index_of:
            return
        root = cache.read + cache.index_of[ROOT]
        slots = [cache.read + cache.index_of[n] for n in path if n != ROOT and n in cache.index_of]
        self.backend.move(cache.pages, slots, root + 1)
        cache.read = root + 1 + len(slots)
        cache.forget_tree()

    def release(self, sequence: TokenSequence) -> None:
        if cache := self._caches.pop(sequence, None):
            self._prefixes.keep(self._key(sequence.tokens, cache.view)[: cache.read], cache.pages)
            self.backend.pages.shrink(cache.pages)
            if cache.view.skipped and cache.view not in self._recent_views:
                self._recent_views.append(cache.view)

    def _open(self, sequence: TokenSequence, view: View) -> None:
        cache = self._caches[sequence] = _Cache(view=view)
        cache.read = self._prefixes.reuse(self._key(sequence.tokens[:-1], view), cache.pages)

    def _key(self, tokens: list[int], view: View) -> list[int]:
        """What the KV of each slot is known by in the prefix cache."""
        return view.of(tokens)

    @contextlib.contextmanager
    def _timing(self, segments: Sequence[Segment]) -> Iterator[None]:
        started = self.clock()
        yield
        seconds = self.clock() - started
        self.pass_seconds += seconds
        self.costs.observe(*pass_size(segments), seconds)

    def _read_chunk(self, sequence: TokenSequence, segment: Segment) -> None:
        with self._timing([segment]):
            self.backend.forward([segment])

    def _segment(self, draft: Draft, nodes: Sequence[int]) -> Segment:
        cache = self._caches[draft.sequence]
        cached = len(cache.tokens)
        for node in nodes:
            if node == ROOT:
                self._catch_up(draft.sequence, cache)
            else:
                cache.tokens += self._known([draft.tokens[node]])
                cache.parents.append(cache.index_of[draft.parents[node]])
            cache.index_of[node] = len(cache.tokens) - 1
        tree = TokenTree(cache.tokens, cache.parents)
        return Segment(tree, cache.pages, cache.read, len(nodes), cached)

    def _catch_up(self, sequence: TokenSequence, cache: _Cache) -> None:
        """Reads a long backlog now. A short one rides in the pass that reads the root."""
        cache.read = min(cache.read, self.visible(sequence) - 1)
        unread = self._known(cache.view.of(sequence.tokens, cache.read))
        while len(unread) > (size := self.backend.chunk_tokens):
            chunk, unread = unread[:size], unread[size:]
            self._read_chunk(sequence, Segment(TokenTree.chain(chunk), cache.pages, cache.read, 0))
            cache.read += len(chunk)
        cache.tokens, cache.parents = unread, list(range(-1, len(unread) - 1))

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """The target may pick one of its padding ids, which mean nothing to either model."""
        return [token if token < self.backend.vocabulary else 0 for token in tokens]


class SelfRunner(DraftRunner):
    """The target at a lower precision, working in the target's own KV, so it has nothing to read.

    It writes only the slots of the root and beyond, which the target's next pass writes anew.
    """

    def meet(self, sequence: TokenSequence) -> None:
        pass

    def backlog(self, sequence: TokenSequence) -> int:
        return 1

    def begin(self, draft: Draft, nodes: int) -> bool:
        sequence = draft.sequence
        room = min(nodes, draft.max_kept) + 1
        self._caches[sequence] = _Cache(sequence.pages, read=len(sequence.tokens) - 1, room=room)
        return True

    def commit(self, sequence: TokenSequence, path: Iterable[int]) -> None:
        self.release(sequence)

    def release(self, sequence: TokenSequence) -> None:
        self._caches.pop(sequence, None)
