"""Runs a block drafter: keeps its context in step with each sequence, and reads blocks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.backends.base import BlockBackend
from forerun.backends.pass_result import PassResult
from forerun.backends.segments import Segment, TokenTree, pass_size
from forerun.kv.hidden_states import HiddenStates
from forerun.speculation.draft import Draft, TokenSequence
from forerun.speculation.policy.costs import CostCurve, CostModel
from forerun.speculation.proposers.base import Clock
from forerun.speculation.runners.head_runner import HeadRunner


class Blocks(NamedTuple):
    """One pass, and each draft's rows in it. The row at index d guesses below a node of depth d."""

    result: PassResult
    rows: dict[Draft, range]


class BlockRunner(HeadRunner):
    """The runner of a block drafter.

    Its KV is only context: a slot for each of the target's states before the root, as a head has.
    So it shares a head's windows and prefixes, and `costs` are those of reading context. A block
    is written after the context, and never committed.
    """

    backend: BlockBackend

    def __init__(
        self, backend: BlockBackend, hidden: HiddenStates, block_costs: CostModel, clock: Clock
    ) -> None:
        costs = CostCurve(block_costs.seconds(1) * backend.context_share)
        super().__init__(backend, hidden, costs, clock, beside_lookup=False)
        self._block_costs = block_costs
        self._widest = min(backend.spec.reach or backend.context, backend.context * 3 // 4)
        # Larger passes are no faster for each row, and their logits would take much memory.
        self._blocks_a_pass = max(backend.chunk_tokens // backend.spec.block_size, 1)

    def seconds(self, drafts: Sequence[Draft]) -> float:
        """What their blocks should take, with the context that each round adds."""
        size, total = self.backend.spec.block_size, 0.0
        for some in self._passes(drafts):
            kv_tokens = sum(min(self.visible(draft.sequence), self._widest) for draft in some)
            new = sum(min(self.backlog(draft.sequence), size) for draft in some)
            total += self._block_costs.seconds(len(some) * size, kv_tokens)
            total += self.costs.seconds(max(new, 1))
        return total

    def blocks(self, drafts: Sequence[Draft]) -> Iterator[Blocks]:
        """Of those that there is room for. The last of a context may be cut short."""
        spec = self.backend.spec
        silent = spec.block_size - spec.depth
        ready = [
            draft
            for draft in drafts
            if self.begin(draft, spec.block_size) and self._block_rows(draft) > silent
        ]
        for some in self._passes(ready):
            self._read_context([draft.sequence for draft in some])
            segments, rows, end = [], {}, 0
            for draft in some:
                size = self._block_rows(draft)
                tokens = [draft.sequence.tokens[-1], *[spec.mask_token] * (size - 1)]
                segments.append(Segment(draft.sequence.id, TokenTree.chain(tokens), size - silent))
                rows[draft] = range(end, end := end + size - silent)
            started = self.clock()
            result = self.backend.forward(segments)
            seconds = self.clock() - started
            self.pass_seconds += seconds
            self._block_costs.observe(*pass_size(self._kv, segments), seconds)
            yield Blocks(result, rows)

    def _passes(self, drafts: Sequence[Draft]) -> list[Sequence[Draft]]:
        step = self._blocks_a_pass
        return [drafts[start : start + step] for start in range(0, len(drafts), step)]

    def _block_rows(self, draft: Draft) -> int:
        """`room` also counts the root, which here is the context's last slot."""
        return self.room(draft.sequence) - 1

    def _read_context(self, sequences: Sequence[TokenSequence]) -> None:
        """Needs room. The short ends of all backlogs share a pass."""
        for sequence in sequences:
            for _ in range((self.backlog(sequence) - 1) // self.backend.chunk_tokens):
                self.read_ahead(sequence)
        spans = [self._span(one, count) for one in sequences if (count := self.backlog(one))]
        segments = [Segment(id, TokenTree.chain([0] * len(places)), 0) for id, places in spans]
        if segments:
            with self._timing(segments):
                self.backend.forward(segments, [self.backend.fuse(self._hidden.read(spans))])
        for segment in segments:
            self._kv.commit(segment.sequence, range(segment.rows))
