"""Runs a head over drafts. Each token comes with a state: the target's, or the head's own last."""

from collections.abc import Iterable, Mapping, Sequence

from forerun.backends.base import HeadBackend
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment
from forerun.kv.hidden_states import HiddenStates, Span
from forerun.speculation.draft import ROOT, Draft, TokenSequence
from forerun.speculation.policy.costs import CostModel
from forerun.speculation.proposers.base import Clock
from forerun.speculation.runners.draft_runner import DraftRunner, each_node
from forerun.speculation.runners.view import View
from forerun.utils.arrays import Array

# Far back, a head finds little but text to copy, which lookup does for nothing.
_BESIDE_LOOKUP = 256


class HeadRunner(DraftRunner):
    """The runner of a head, which reads each token with the target's state at the position before.

    So the head always sees an ending of the sequence: at most from the second token on, and only as
    far back as the target kept states.
    """

    backend: HeadBackend

    def __init__(
        self,
        backend: HeadBackend,
        hidden: HiddenStates,
        costs: CostModel,
        clock: Clock,
        beside_lookup: bool,
    ) -> None:
        super().__init__(backend, backend.vocabulary, costs, clock)
        self._hidden = hidden.subscribe(backend.spec.taps)
        # Room is left for the answer, or a full context would be read anew in every round.
        self._widest = min(
            backend.spec.attention.window or backend.context, backend.context * 3 // 4
        )
        if beside_lookup:
            self._widest = min(self._widest, _BESIDE_LOOKUP)
        self._states: dict[TokenSequence, dict[int, Array]] = {}  # after each node read this round

    def meet(self, sequence: TokenSequence) -> None:
        if sequence not in self._progress:
            self._open(sequence, self._view(sequence, self._widest))

    def restart(self, sequence: TokenSequence, window: int) -> None:
        sees_enough = self.visible(sequence) >= min(window, self._widest)
        if self.backlog(sequence) <= window and sees_enough:
            return
        if (view := self._view(sequence, min(window, self._widest))) != self._progress[
            sequence
        ].view:
            self.release(sequence)
            self._open(sequence, view)

    def begin(self, draft: Draft, nodes: int) -> bool:
        self.meet(draft.sequence)
        self._states[draft.sequence] = {}
        return self.visible(draft.sequence) > 0 and super().begin(draft, nodes)

    def can_read(self, draft: Draft, node: int) -> bool:
        """A node needs its parent's state, so one pass reads no run of them."""
        ready = node == ROOT or self.has_read(draft, draft.parents[node])
        return ready and super().can_read(draft, node)

    def forward(
        self, wanted: Mapping[Draft, Sequence[int]], segments: Sequence[Segment]
    ) -> PassResult:
        nearby = (token for draft in wanted for token in draft.sequence.tokens[-self._widest :])
        result = self.backend.forward(segments, self._inputs(wanted), nearby)
        for row, (draft, node) in enumerate(each_node(wanted)):
            self._states[draft.sequence][node] = result.states[row : row + 1]
        return result

    def commit(self, sequence: TokenSequence, path: Iterable[int]) -> None:
        """Accepted guesses are read again, with the target's states in place of its own."""
        super().commit(sequence, [ROOT])

    def release(self, sequence: TokenSequence) -> None:
        super().release(sequence)
        self._states.pop(sequence, None)

    def close(self) -> None:
        self._hidden.cancel()

    def _view(self, sequence: TokenSequence, window: int) -> View:
        length = len(sequence.tokens)
        return View.ending(
            max(self._hidden.known_from(sequence.id, length - 1) + 1, length - window)
        )

    def _key(self, tokens: list[int], view: View) -> list[int]:
        """The states carry the tokens before the view, so those count as part of its first."""
        seen = view.of(tokens)
        return seen and [hash(tuple(tokens[: view.start + 1])), *seen[1:]]

    def _read_chunk(self, sequence: TokenSequence, segment: Segment) -> None:
        with self._timing([segment]):
            taps = self._hidden.read([self._span(sequence, segment.rows)])
            self.backend.forward([segment], [self.backend.fuse(taps)]).wait()

    def _span(self, sequence: TokenSequence, count: int) -> Span:
        """The target's states for so many of the tokens that it has yet to read."""
        first = self._progress[sequence].view.start + self._kv.length(sequence.id) - 1
        return Span(sequence.id, range(first, first + count))

    def _inputs(self, wanted: Mapping[Draft, Sequence[int]]) -> list[Array]:
        roots = [draft.sequence for draft, nodes in wanted.items() if ROOT in nodes]
        spans = [self._span(sequence, self.backlog(sequence)) for sequence in roots]
        fused = self.backend.fuse(self._hidden.read(spans)) if spans else []
        states = []
        for draft, nodes in wanted.items():
            if ROOT in nodes:
                backlog = self.backlog(draft.sequence)
                states.append(fused[:backlog])
                fused = fused[backlog:]
            else:
                states += [self._states[draft.sequence][draft.parents[node]] for node in nodes]
        return states
