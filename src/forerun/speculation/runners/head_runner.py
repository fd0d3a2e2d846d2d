"""Runs a draft head over drafts. Each token comes with a hidden state: the target's or its own."""

from collections.abc import Iterable, Mapping, Sequence

from forerun.backends.base import DraftHeadBackend
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.kv.hidden_states import HiddenStates, Span
from forerun.speculation.draft import ROOT, Draft, TokenSequence
from forerun.speculation.policy.costs import CostModel
from forerun.speculation.proposers.base import Clock
from forerun.speculation.runners.draft_runner import DraftRunner, each_node
from forerun.speculation.runners.view import View
from forerun.utils.arrays import Array

# In tokens. Further back, a draft head finds little but text to copy, which lookup does for free.
_MAX_WINDOW_BESIDE_LOOKUP = 256


class HeadRunner(DraftRunner):
    """The runner of a draft head, which reads each token with the hidden state before it.

    So the draft head always sees a suffix of the sequence: at most from the second token on, and
    only as far back as the target kept hidden states.
    """

    backend: DraftHeadBackend

    def __init__(
        self,
        backend: DraftHeadBackend,
        hidden: HiddenStates,
        costs: CostModel,
        clock: Clock,
        beside_lookup: bool,
    ) -> None:
        super().__init__(backend, backend.vocabulary, costs, clock)
        self._hidden = hidden.subscribe(backend.spec.taps)
        # Room is left for the answer, or a full context would be prefilled again in every round.
        self._max_window = min(
            backend.spec.attention.window or backend.context, backend.context * 3 // 4
        )
        if beside_lookup:
            self._max_window = min(self._max_window, _MAX_WINDOW_BESIDE_LOOKUP)
        # The draft head's own hidden state after each node that it has read this round.
        self._node_hidden: dict[TokenSequence, dict[int, Array]] = {}

    def track(self, sequence: TokenSequence) -> None:
        if sequence not in self._progress:
            self._open(sequence, self._view(sequence, self._max_window))

    def restart(self, sequence: TokenSequence, window: int) -> None:
        sees_enough = self.visible(sequence) >= min(window, self._max_window)
        if self.backlog(sequence) <= window and sees_enough:
            return
        if (view := self._view(sequence, min(window, self._max_window))) != self._progress[
            sequence
        ].view:
            self.release(sequence)
            self._open(sequence, view)

    def begin(self, draft: Draft, nodes: int) -> bool:
        self.track(draft.sequence)
        self._node_hidden[draft.sequence] = {}
        return self.visible(draft.sequence) > 0 and super().begin(draft, nodes)

    def can_read(self, draft: Draft, node: int) -> bool:
        """Whether the parent has been read too, since a node needs its parent's hidden state."""
        ready = node == ROOT or self.has_read(draft, draft.parents[node])
        return ready and super().can_read(draft, node)

    def forward(
        self, wanted: Mapping[Draft, Sequence[int]], segments: Sequence[Segment]
    ) -> PassResult:
        nearby = (token for draft in wanted for token in draft.sequence.tokens[-self._max_window :])
        result = self.backend.forward(segments, self._inputs(wanted), nearby)
        for row, (draft, node) in enumerate(each_node(wanted)):
            self._node_hidden[draft.sequence][node] = result.hidden_states[row : row + 1]
        return result

    def commit(self, sequence: TokenSequence, path: Iterable[int]) -> None:
        """Keeps only the root. Accepted guesses are read again with the target's hidden states."""
        super().commit(sequence, [ROOT])

    def release(self, sequence: TokenSequence) -> None:
        super().release(sequence)
        self._node_hidden.pop(sequence, None)

    def close(self) -> None:
        self._hidden.cancel()

    def _view(self, sequence: TokenSequence, window: int) -> View:
        length = len(sequence.tokens)
        return View.suffix(
            max(self._hidden.known_from(sequence.id, length - 1) + 1, length - window)
        )

    def _key(self, tokens: list[int], view: View) -> list[int]:
        """The first key hashes all tokens up to it, since the hidden states depend on them."""
        seen = view.of(tokens)
        return seen and [hash(tuple(tokens[: view.start + 1])), *seen[1:]]

    def _run_chunk(self, sequence: TokenSequence, segment: Segment) -> None:
        with self._timing([segment]):
            taps = self._hidden.read([self._span(sequence, segment.rows)])
            self.backend.forward([segment], [self.backend.fuse(taps)]).wait()

    def _span(self, sequence: TokenSequence, count: int) -> Span:
        """The positions of the target's hidden states for the next `count` unread tokens."""
        first = self._progress[sequence].view.start + self._kv.length(sequence.id) - 1
        return Span(sequence.id, range(first, first + count))

    def _inputs(self, wanted: Mapping[Draft, Sequence[int]]) -> list[Array]:
        """The input hidden states of a pass's rows, in order."""
        roots = [draft.sequence for draft, nodes in wanted.items() if ROOT in nodes]
        spans = [self._span(sequence, self.backlog(sequence)) for sequence in roots]
        fused = self.backend.fuse(self._hidden.read(spans)) if spans else []
        inputs = []
        for draft, nodes in wanted.items():
            if ROOT in nodes:
                backlog = self.backlog(draft.sequence)
                inputs.append(fused[:backlog])
                fused = fused[backlog:]
            else:
                inputs += [self._node_hidden[draft.sequence][draft.parents[node]] for node in nodes]
        return inputs
