"""The one loop: schedule, draft, one target pass, verify, commit."""

from forerun.backends.base import Backend, PassResult, Segment, pass_size
from forerun.engine.acceptance_counts import AcceptanceCounts
from forerun.engine.request import Request
from forerun.engine.scheduler import Scheduler
from forerun.errors import GenerationError
from forerun.kv.prefix_cache import PrefixCache
from forerun.speculation.draft import ROOT, Draft
from forerun.speculation.speculator import BatchLoad, Speculator
from forerun.speculation.verifiers import Verifier
from forerun.utils.arrays import Logits, TokenTree


class Engine:
    """Plain decoding is a round with an empty draft. One thread at a time may call `step`."""

    def __init__(
        self,
        target: Backend,
        speculator: Speculator,
        verify: Verifier,
        prefixes: PrefixCache | None = None,
    ) -> None:
        self.target = target
        self.speculator = speculator
        self.scheduler = Scheduler(
            target.pages,
            prefixes or PrefixCache(target),
            target.chunk_tokens,
            lambda request: self.speculator.release(request.sequence),
        )
        self.counts = AcceptanceCounts()
        self.draft_length = 0.0  # guesses for each request in the last pass
        self._verify = verify

    def step(self) -> None:
        plan = self.scheduler.schedule()
        if not plan:
            return
        # A request gets a draft, and a token, if this pass reaches the end of its text.
        drafts = {
            request: self._empty_draft(request)
            for request, count in plan.items()
            if count == request.uncomputed
        }
        kv_tokens = sum(request.computed for request in plan)
        load = BatchLoad(len(self.scheduler.running), sum(plan.values()), kv_tokens)
        self.speculator.fill(list(drafts.values()), load)
        self.draft_length = sum(len(d.rows) - 1 for d in drafts.values()) / max(len(drafts), 1)
        segments = [
            _segment(request, count, drafts.get(request)) for request, count in plan.items()
        ]
        result = self._forward(segments)
        end = 0
        for (request, count), segment in zip(plan.items(), segments, strict=True):
            draft, reading = drafts.get(request), not request.decoding
            first, end = end, end + segment.outputs
            root = end - (len(draft.rows) if draft else 0)
            try:
                for row in range(first, root):
                    request.score(result.logits(row))
                if draft:
                    self._commit(request, draft, result, root)
                else:
                    request.computed += count
            except GenerationError as error:
                request.fail(error)
            if reading:
                self.scheduler.publish(request)
        self.scheduler.retire()

    def _empty_draft(self, request: Request) -> Draft:
        if not request.decoding:
            return Draft(request.sequence, 0, 0)
        length = len(request.sequence.tokens)
        slots = min(length + self.speculator.most_guesses(request.sequence), self.target.context)
        # The pass adds one token of its own after the deepest guess.
        depth = request.max_length - length - 1
        return Draft(request.sequence, depth, self.scheduler.room_for_guesses(request, slots))

    def _forward(self, segments: list[Segment]) -> PassResult:
        clock, costs = self.speculator.clock, self.speculator.controller.costs
        started = clock()
        result = self.target.forward(segments)
        costs.observe(*pass_size(segments), clock() - started)
        return result

    def _commit(self, request: Request, draft: Draft, result: PassResult, first_row: int) -> None:
        def logits_after(node: int) -> Logits:
            return result.logits(first_row + draft.rows[node])

        known = len(request.sequence.tokens)
        request.begin_round(draft)
        accepted: list[int] = []
        node: int | None = ROOT
        chunks = []
        try:
            while node is not None and not request.ended:
                logits = logits_after(node)
                token = self._verify(draft, node, logits)
                chunks.append(request.commit(token, logits, draft, node))
                node = draft.kept_child(node, token)
                if node is not None:
                    accepted.append(node)
        finally:
            for counts in (request.counts, self.counts):
                counts.add(draft, accepted)
            request.events.extend(chunks)  # last, since another thread may read them at once
        self.target.move(request.pages, [known - 1 + draft.rows[n] for n in accepted], known)
        request.computed = len(request.sequence.tokens) - 1
        self.speculator.commit(draft, request.sequence.tokens[known:], logits_after)


def _segment(request: Request, count: int, draft: Draft | None) -> Segment:
    end = request.computed + count
    tokens = request.sequence.tokens[request.computed : end]
    parents = list(range(-1, count - 1))
    outputs = max(end - request.first_output, 0)
    if draft:
        guesses = draft.kept_tree()
        tokens += guesses.tokens[1:]
        parents += [count - 1 + parent for parent in guesses.parents[1:]]
        outputs += len(draft.rows) - 1
    return Segment(TokenTree(tokens, parents), request.pages, request.computed, outputs)
