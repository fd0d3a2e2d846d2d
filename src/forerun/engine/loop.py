"""The one loop: schedule, draft, one target pass, verify, commit."""

from forerun.backends.base import Backend, PassResult, Segment
from forerun.engine.request import Request
from forerun.engine.scheduler import Scheduler
from forerun.errors import GenerationError
from forerun.speculation.draft import ROOT, Draft
from forerun.speculation.speculator import Speculator
from forerun.speculation.verifiers import Verifier
from forerun.tree import TokenTree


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
        self.speculator.fill(list(drafts.values()))
        result = self.target.forward(
            [_segment(request, count, drafts.get(request)) for request, count in plan.items()]
        )
        row = 0
        for request, count in plan.items():
            if draft := drafts.get(request):
                self._commit(request, draft, result, row)
                row += len(draft.tokens)
            else:
                request.computed += count
        self.scheduler.retire()

    def _empty_draft(self, request: Request) -> Draft:
        if not request.decoding:
            return Draft(request.text, 0, 0)
        length = len(request.text.tokens)
        slots = min(length + self.speculator.length, self.target.context)
        # The pass adds one token of its own after the deepest guess.
        depth = request.max_length - length - 1
        return Draft(request.text, depth, self.scheduler.room_for_guesses(request, slots))

    def _commit(self, request: Request, draft: Draft, result: PassResult, first_row: int) -> None:
        root_slot = len(request.text.tokens) - 1
        request.stats.target_passes += 1
        request.stats.drafted_tokens += draft.guesses
        accepted: list[int] = []
        node: int | None = ROOT
        while node is not None and not request.ended:
            logits = result.logits(first_row + node)
            try:
                token = self._verify(draft, node, logits)
            except GenerationError as error:
                return request.fail(error)
            node = draft.child(node, token)
            request.commit(token, logits, guessed=node is not None)
            if node is not None:
                accepted.append(node)
        self.target.move(request.pages, [root_slot + node for node in accepted], root_slot + 1)
        request.computed = len(request.text.tokens) - 1
        return self.speculator.commit(draft, accepted)


def _segment(request: Request, count: int, draft: Draft | None) -> Segment:
    tokens = request.text.tokens[request.computed : request.computed + count]
    parents = list(range(-1, count - 1))
    if draft:
        tokens += draft.tokens[1:]
        parents += [count - 1 + parent for parent in draft.parents[1:]]
    outputs = len(draft.tokens) if draft else 0
    return Segment(TokenTree(tokens, parents), request.pages, request.computed, outputs)
