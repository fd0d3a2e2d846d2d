"""Runs a block drafter: keeps its context in step with each sequence, and computes draft blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.backends.base import BlockDrafterBackend
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment, TokenTree, pass_size
from forerun.kv.hidden_states import HiddenStates
from forerun.speculation.draft import Draft, TokenSequence
from forerun.speculation.policy.costs import CostCurve, CostModel
from forerun.speculation.proposers.base import Clock
from forerun.speculation.runners.head_runner import HeadRunner


class Blocks(NamedTuple):
    """A pass's result, and each draft's rows in it. Row d guesses below the nodes of depth d."""

    result: PassResult
    rows: dict[Draft, range]


class BlockRunner(HeadRunner):
    """The runner of a block drafter.

    The drafter's KV is only context: as with a draft head, a slot for each of the target's hidden
    states before the root. So windows and prefixes work as in `HeadRunner`, and `costs` are those
    of prefilling context. A draft block is written after the context, and never committed.
    """

    backend: BlockDrafterBackend

    def __init__(
        self,
        backend: BlockDrafterBackend,
        hidden: HiddenStates,
        block_costs: CostModel,
        clock: Clock,
    ) -> None:
        costs = CostCurve(block_costs.seconds(1) * backend.context_share)
        super().__init__(backend, hidden, costs, clock, beside_lookup=False)
        self._block_costs = block_costs
        self._max_window = min(backend.spec.max_window or backend.context, backend.context * 3 // 4)
        # Larger passes are no faster per row, and their logits would take much memory.
        self._blocks_per_pass = max(backend.chunk_tokens // backend.spec.block_size, 1)

    def seconds(self, drafts: Sequence[Draft]) -> float:
        """The predicted time for these drafts' blocks, and for the context that a round adds."""
        size, total = self.backend.spec.block_size, 0.0
        for batch in self._passes(drafts):
            kv_tokens = sum(min(self.visible(draft.sequence), self._max_window) for draft in batch)
            new = sum(min(self.backlog(draft.sequence), size) for draft in batch)
            total += self._block_costs.seconds(len(batch) * size, kv_tokens)
            total += self.costs.seconds(max(new, 1))
        return total

    def blocks(self, drafts: Sequence[Draft]) -> Iterator[Blocks]:
        """Runs a draft block for each draft with room. The context's end may cut a block short."""
        spec = self.backend.spec
        rows_without_logits = spec.block_size - spec.depth
        ready = [
            draft
            for draft in drafts
            if self.begin(draft, spec.block_size) and self._block_rows(draft) > rows_without_logits
        ]
        for batch in self._passes(ready):
            self._prefill_context([draft.sequence for draft in batch])
            segments, rows, end = [], {}, 0
            for draft in batch:
                size = self._block_rows(draft)
                tokens = [draft.sequence.tokens[-1], *[spec.mask_token] * (size - 1)]
                segments.append(
                    Segment(draft.sequence.id, TokenTree.chain(tokens), size - rows_without_logits)
                )
                rows[draft] = range(end, end := end + size - rows_without_logits)
            started = self.clock()
            result = self.backend.forward(segments)
            seconds = self.clock() - started
            self.pass_seconds += seconds
            self._block_costs.observe(*pass_size(self._kv, segments), seconds)
            yield Blocks(result, rows)

    def _passes(self, drafts: Sequence[Draft]) -> list[Sequence[Draft]]:
        step = self._blocks_per_pass
        return [drafts[start : start + step] for start in range(0, len(drafts), step)]

    def _block_rows(self, draft: Draft) -> int:
        """The rows that fit. `room` also counts the root, which here is the context's last slot."""
        return self.room(draft.sequence) - 1

    def _prefill_context(self, sequences: Sequence[TokenSequence]) -> None:
        """Prefills the backlogs, whose last chunks share a pass. Room must be reserved."""
        for sequence in sequences:
            for _ in range((self.backlog(sequence) - 1) // self.backend.chunk_tokens):
                self.prefill_chunk(sequence)
        spans = [
            self._span(sequence, count)
            for sequence in sequences
            if (count := self.backlog(sequence))
        ]
        segments = [
            Segment(id, TokenTree.chain([0] * len(positions)), 0) for id, positions in spans
        ]
        if segments:
            with self._timing(segments):
                self.backend.forward(segments, [self.backend.fuse(self._hidden.read(spans))])
        for segment in segments:
            self._kv.commit(segment.sequence, range(segment.rows))
