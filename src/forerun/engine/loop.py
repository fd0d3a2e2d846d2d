"""The one loop: schedule, draft, one target pass, verify, commit."""

from forerun.backends.base import Backend, PassResult, Segment, pass_size
from forerun.engine.request import Request
from forerun.engine.scheduler import Scheduler
from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import Verifier
from forerun.tree import Floats, TokenTree


class Engine:
    """Plain decoding is a round with an empty draft. One thread at a time may call `step`."""

    def __init__(self, target: Backend, speculator: Speculator, verify: Verifier) -> None:
        self.target = target
        self.speculator = speculator
        self.scheduler = Scheduler(
            target.pages, lambda request: self.speculator.release(request.text)
        )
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
        self.speculator.fill(list(drafts.values()), sum(plan.values()), kv_tokens)
        result = self._forward(
            [_segment(request, count, drafts.get(request)) for request, count in plan.items()]
        )
        row = 0
        for request, count in plan.items():
            if draft := drafts.get(request):
                self._commit(request, draft, result, row)
                row += len(draft.rows)
            else:
                request.computed += count
        self.scheduler.retire()

    def _empty_draft(self, request: Request) -> Draft:
        if not request.decoding:
            return Draft(request.text, 0, 0)
        length = len(request.text.tokens)
        slots = min(length + self.speculator.most_guesses, self.target.context)
        # The pass adds one token of its own after the deepest guess.
        depth = request.max_length - length - 1
        return Draft(request.text, depth, self.scheduler.room_for_guesses(request, slots))

    def _forward(self, segments: list[Segment]) -> PassResult:
        clock, costs = self.speculator.clock, self.speculator.controller.costs
        started = clock()
        result = self.target.forward(segments)
        costs.observe(*pass_size(segments), clock() - started)
        return result

    def _commit(self, request: Request, draft: Draft, result: PassResult, first_row: int) -> None:
        def logits_after(node: int) -> Floats:
            return result.logits(first_row + draft.rows[node])

        known = len(request.text.tokens)
        request.begin_round(draft)
        slots: list[int] = []
        node: int | None = ROOT
        while node is not None and not request.ended:
            logits = logits_after(node)
            try:
                token = self._verify(draft, node, logits)
            except GenerationError as error:
                request.fail(error)
                return
            request.commit(token, logits, draft, node)
            node = draft.kept_child(node, token)
            if node is not None:
                slots.append(known - 1 + draft.rows[node])
        self.target.move(request.pages, slots, known)
        request.computed = len(request.text.tokens) - 1
        self.speculator.commit(draft, request.text.tokens[known:], logits_after)


def _segment(request: Request, count: int, draft: Draft | None) -> Segment:
    tokens = request.text.tokens[request.computed : request.computed + count]
    parents = list(range(-1, count - 1))
    if draft:
        guesses = draft.kept_tree()
        tokens += guesses.tokens[1:]
        parents += [count - 1 + parent for parent in guesses.parents[1:]]
    outputs = len(draft.rows) if draft else 0
    return Segment(TokenTree(tokens, parents), request.pages, request.computed, outputs)
