"""Runs a draft model over drafts, a level at a time, and keeps its KV in step with them.

To *read* a node is to run the model on it, which gives the logits for its children.
"""

import contextlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from forerun.backends.base import Backend
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment, TokenTree, pass_size
from forerun.speculation.draft import ROOT, Draft, PrivateScope, TokenSequence
from forerun.speculation.policy.costs import CostModel
from forerun.speculation.proposers.base import Clock
from forerun.speculation.runners.view import MIN_SUFFIX_TOKENS, WHOLE, View

# The views of this many earlier sequences are tried on a new one, which may be their next turn.
_RECENT_VIEWS = 64


@dataclass
class _Progress:
    """A drafter's progress in one sequence: its view, and the tree that it has read this round."""

    view: View = WHOLE
    room: int = 0  # nodes that the drafter may read this round
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    index_of: dict[int, int] = field(default_factory=dict)  # by the draft's node

    def forget_tree(self) -> None:
        self.tokens, self.parents, self.index_of = [], [], {}


def each_node(wanted: Mapping[Draft, Sequence[int]]) -> list[tuple[Draft, int]]:
    """Lists the nodes with their drafts, in the order of a pass's rows."""
    return [(draft, node) for draft, nodes in wanted.items() for node in nodes]


class DraftRunner:
    """A draft model's backend, and its progress in each sequence."""

    def __init__(
        self, backend: Backend, target_vocabulary: int, costs: CostModel, clock: Clock
    ) -> None:
        self.backend = backend
        self.costs = costs
        self.clock = clock
        self.pass_seconds = 0.0  # of all passes so far
        self._target_vocabulary = target_vocabulary
        self._progress: dict[TokenSequence, _Progress] = {}
        self._kv = backend.kv
        self._scope_key = object()  # keeps its prefixes apart from other runners' on this backend
        self._recent_views: deque[View] = deque(maxlen=_RECENT_VIEWS)

    def track(self, sequence: TokenSequence) -> None:
        """Starts tracking a new sequence, in the view whose cached prefix reaches furthest."""
        if sequence in self._progress:
            return

        def reach(view: View) -> int:
            cached = self._cached_length(sequence, view)
            past_gap = cached >= (view.gap.start - view.start) * bool(view.gap) + MIN_SUFFIX_TOKENS
            return cached + view.skipped if past_gap or view == WHOLE else 0

        views, disk, scope = [WHOLE, *self._recent_views], self._kv.disk, sequence.storing_scope
        if disk and scope is not None:
            notes = disk.notes(sequence.tokens, scope)
            views += (View(start, range(first, end)) for start, first, end in notes)
        self._open(sequence, max(views, key=reach))

    def visible(self, sequence: TokenSequence) -> int:
        """How many of the sequence's tokens are in the drafter's view."""
        progress = self._progress.get(sequence)
        return len(sequence.tokens) - (progress.view.skipped if progress else 0)

    def backlog(self, sequence: TokenSequence) -> int:
        """How many visible tokens the drafter has yet to read, the root included."""
        return self.visible(sequence) - self._kv.length(sequence.id)

    def restart(self, sequence: TokenSequence, window: int) -> None:
        """Changes the view to the drafter's cached prefix plus `window` more of the tokens."""
        self._leave(sequence)
        cached = self._cached_length(sequence, WHOLE)
        self._open(
            sequence, View.window(len(sequence.tokens), window, cached, sequence.last_message_start)
        )

    def begin(self, draft: Draft, nodes: int) -> bool:
        """Starts a round, reserving room for up to `nodes` nodes. False if the root has none."""
        sequence = draft.sequence
        self.track(sequence)
        progress = self._progress[sequence]
        progress.forget_tree()
        length = self.visible(sequence)
        wanted = min(length + nodes, self.backend.context)
        progress.room = self._kv.reserve(sequence.id, wanted) - length + 1
        if progress.room < 1:
            self.release(sequence)
        return progress.room > 0

    def prefill_chunk(self, sequence: TokenSequence) -> None:
        """Prefills one chunk, if there is room. The backlog must be longer than a chunk."""
        size, done = self.backend.chunk_tokens, self._kv.length(sequence.id)
        if self._kv.reserve(sequence.id, min(done + size, self.backend.context)) == done + size:
            self._prefill_backlog(
                sequence, self._progress[sequence].view.of(sequence.tokens, done)[:size]
            )

    def room(self, sequence: TokenSequence) -> int:
        """How many more nodes the drafter can read this round."""
        progress = self._progress[sequence]
        return progress.room - len(progress.index_of)

    def has_read(self, draft: Draft, node: int) -> bool:
        return node in self._progress[draft.sequence].index_of

    def can_read(self, draft: Draft, node: int) -> bool:
        """Whether the next pass can read a node, together with its unread ancestors."""
        return not self.has_read(draft, node)

    @contextlib.contextmanager
    def reading(self, wanted: Mapping[Draft, Sequence[int]]) -> Iterator[PassResult]:
        """Runs one pass, with a row for each node, in order. Parents must come before children.

        Query the result inside the `with` statement, so that a GPU is waited for only once.
        """
        segments = [self._segment(draft, nodes) for draft, nodes in wanted.items()]
        with self._timing(segments):
            result = self.forward(wanted, segments)
            yield result
            result.wait()

    def forward(
        self, wanted: Mapping[Draft, Sequence[int]], segments: Sequence[Segment]
    ) -> PassResult:
        return self.backend.forward(segments).resized(self._target_vocabulary)

    def commit(self, sequence: TokenSequence, path: Iterable[int]) -> None:
        """Keeps the KV of the nodes that were read on the true `path`, from the root down."""
        progress = self._progress.get(sequence)
        if progress is None or not progress.index_of:
            return
        index_of = progress.index_of
        guesses = [index_of[node] for node in path if node != ROOT and node in index_of]
        self._kv.commit(sequence.id, [*range(index_of[ROOT] + 1), *guesses])
        progress.forget_tree()
        self._save_if_due(sequence)

    def forget_tree(self, sequence: TokenSequence) -> None:
        """Discards the round's tree, even its root."""
        if progress := self._progress.get(sequence):
            progress.forget_tree()

    def release(self, sequence: TokenSequence) -> None:
        if progress := self._progress.get(sequence):
            self._store(sequence, progress.view)
        self._leave(sequence)

    def _leave(self, sequence: TokenSequence) -> None:
        if progress := self._progress.pop(sequence, None):
            self._save(sequence, progress.view)
            self._kv.release(sequence.id)
            if isinstance(sequence.scope, PrivateScope):
                self._kv.forget_scope(self._scope(sequence))
            elif progress.view.skipped and progress.view not in self._recent_views:
                self._recent_views.append(progress.view)

    def close(self) -> None:
        """Releases whatever the runner holds of the target."""

    def _open(self, sequence: TokenSequence, view: View) -> None:
        self._progress[sequence] = _Progress(view)
        key = self._key(sequence.tokens[:-1], view)
        self._kv.reuse_prefix(sequence.id, key, self._scope(sequence))
        if list(self._kv.load_prefix(sequence.id, key, sequence.storing_scope)):
            self._save(sequence, view)

    def _cached_length(self, sequence: TokenSequence, view: View) -> int:
        """How many of the view's tokens are in the drafter's prefix cache, in memory or on disk."""
        key = self._key(sequence.tokens[:-1], view)
        stored = self._kv.stored_length(key, sequence.storing_scope)
        return max(self._kv.saved_length(key, self._scope(sequence)), stored)

    def _store(self, sequence: TokenSequence, view: View) -> None:
        """Writes the prefix to disk, with a note of the view by which a later process finds it."""
        if self._kv.disk and (scope := sequence.storing_scope) is not None:
            self._save(sequence, view)
            self._kv.store_prefix(sequence.id, self._key(sequence.tokens, view), scope)
            if view.skipped:
                numbers = view.start, view.gap.start, view.gap.stop
                self._kv.disk.write_note(sequence.tokens[: view.gap.stop], scope, numbers)

    def _scope(self, sequence: TokenSequence) -> Hashable:
        return self._scope_key, sequence.scope

    def _key(self, tokens: list[int], view: View) -> list[int]:
        """The prefix cache's key for each KV slot."""
        return view.of(tokens)

    @contextlib.contextmanager
    def _timing(self, segments: Sequence[Segment]) -> Iterator[None]:
        started = self.clock()
        yield
        seconds = self.clock() - started
        self.pass_seconds += seconds
        self.costs.observe(*pass_size(self._kv, segments), seconds)

    def _run_chunk(self, sequence: TokenSequence, segment: Segment) -> None:
        with self._timing([segment]):
            self.backend.forward([segment]).wait()

    def _segment(self, draft: Draft, nodes: Sequence[int]) -> Segment:
        progress = self._progress[draft.sequence]
        cached = len(progress.tokens)
        for node in nodes:
            if node == ROOT:
                self._catch_up(draft.sequence, progress)
            else:
                progress.tokens += self._in_vocabulary([draft.tokens[node]])
                progress.parents.append(progress.index_of[draft.parents[node]])
            progress.index_of[node] = len(progress.tokens) - 1
        tree = TokenTree(progress.tokens, progress.parents)
        return Segment(draft.sequence.id, tree, len(nodes), cached)

    def _catch_up(self, sequence: TokenSequence, progress: _Progress) -> None:
        """Prefills the backlog but for its last chunk, which rides in the root's pass."""
        unread = progress.view.of(sequence.tokens, self._kv.length(sequence.id))
        while len(unread) > (size := self.backend.chunk_tokens):
            chunk, unread = unread[:size], unread[size:]
            self._prefill_backlog(sequence, chunk)
        progress.tokens, progress.parents = (
            self._in_vocabulary(unread),
            list(range(-1, len(unread) - 1)),
        )

    def _prefill_backlog(self, sequence: TokenSequence, tokens: Sequence[int]) -> None:
        self._run_chunk(
            sequence, Segment(sequence.id, TokenTree.chain(self._in_vocabulary(tokens)), 0)
        )
        self._kv.commit(sequence.id, range(len(tokens)))
        self._save_if_due(sequence)

    def _save_if_due(self, sequence: TokenSequence) -> None:
        if self._kv.must_save_prefix(sequence.id):
            self._save(sequence, self._progress[sequence].view)

    def _save(self, sequence: TokenSequence, view: View) -> None:
        self._kv.save_prefix(sequence.id, self._key(sequence.tokens, view), self._scope(sequence))

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        """Replaces ids beyond the drafter's vocabulary: padding, which the target may pick."""
        return [token if token < self.backend.vocabulary else 0 for token in tokens]


class SelfRunner(DraftRunner):
    """The runner of the target at a lower precision. It works in the target's KV, with no prefill.

    The runner writes only the slots from the root on, which the target's next pass overwrites.
    """

    def track(self, sequence: TokenSequence) -> None:
        pass

    def backlog(self, sequence: TokenSequence) -> int:
        return 1

    def begin(self, draft: Draft, nodes: int) -> bool:
        sequence = draft.sequence
        room = min(nodes, draft.max_selected) + 1
        self._progress[sequence] = _Progress(room=room)
        return True

    def commit(self, sequence: TokenSequence, path: Iterable[int]) -> None:
        self.release(sequence)

    def release(self, sequence: TokenSequence) -> None:
        self._progress.pop(sequence, None)
