"""The one loop: schedule, draft, one target pass, verify, commit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun.backends.base import Backend
from forerun.backends.pass_result import ByRow, Logprobs, PassResult
from forerun.backends.segments import Segment, TokenTree, pass_size
from forerun.engine.acceptance_counts import AcceptanceCounts
from forerun.engine.request import Request
from forerun.engine.scheduler import Scheduler
from forerun.errors import GenerationError
from forerun.kv.prefix_cache import PrefixCache
from forerun.speculation.draft import Draft, Outcome
from forerun.speculation.speculator import BatchLoad, Speculator
from forerun.speculation.verifiers import TruePath, Verifier, true_paths


class _Share(NamedTuple):
    """One request's part in a pass."""

    request: Request
    length: int  # of its uncomputed tokens, those in this pass
    draft: Draft | None  # if those reach the end of its sequence
    prompt_rows: range  # those of the result that score its prompt

    @property
    def root_row(self) -> int:
        return self.prompt_rows.stop


class Engine:
    """Plain decoding is a round with an empty draft. One thread at a time may call `step`."""

    def __init__(
        self,
        target: Backend,
        speculator: Speculator,
        verifier: Verifier,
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
        self._verifier = verifier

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
        self._commit(_shares(plan, drafts, segments), result)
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

    def _commit(self, shares: Sequence[_Share], result: PassResult) -> None:
        root_rows = {share.draft: share.root_row for share in shares if share.draft}
        paths = true_paths(self._verifier, root_rows, result)
        logprobs = _ask_logprobs(shares, paths, result)
        prefilled = [share.request for share in shares if not share.request.decoding]
        outcomes = []
        for share in shares:
            request, draft = share.request, share.draft
            try:
                for row in share.prompt_rows:
                    request.score(logprobs(row))
                if draft:
                    outcomes.append(self._follow(share, draft, paths[draft], logprobs))
                else:
                    request.computed += share.length
            except GenerationError as error:
                request.fail(error)
        self.speculator.commit(outcomes, result)
        for request in prefilled:
            self.scheduler.publish(request)

    def _follow(
        self, share: _Share, draft: Draft, path: TruePath, logprobs: ByRow[Logprobs]
    ) -> Outcome:
        """Gives a request the tokens of its path, until the path or the request ends."""
        request, tokens = share.request, share.request.sequence.tokens
        known, accepted, chunks = len(tokens), [], []
        request.begin_round(draft)
        try:
            for node, token in path.successors.items():
                if request.ended:
                    break
                row = share.root_row + draft.rows[node]
                scored = None if request.alternatives is None else logprobs(row)
                chunks.append(request.commit(token, scored, draft, node))
                if (child := draft.kept_child(node, token)) is not None:
                    accepted.append(child)
        finally:
            for counts in (request.counts, self.counts):
                counts.add(draft, accepted)
            request.events.extend(chunks)  # last, since another thread may read them at once
        if path.error and not request.ended:
            raise path.error
        self.target.move(request.pages, [known - 1 + draft.rows[n] for n in accepted], known)
        request.computed = len(tokens) - 1
        return Outcome(draft, share.root_row, draft.follow(tokens[known:]))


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


def _shares(
    plan: Mapping[Request, int], drafts: Mapping[Request, Draft], segments: Sequence[Segment]
) -> list[_Share]:
    shares, end = [], 0
    for (request, count), segment in zip(plan.items(), segments, strict=True):
        draft, first, end = drafts.get(request), end, end + segment.outputs
        root = end - (len(draft.rows) if draft else 0)
        shares.append(_Share(request, count, draft, range(first, root)))
    return shares


def _ask_logprobs(
    shares: Sequence[_Share], paths: Mapping[Draft, TruePath], result: PassResult
) -> ByRow[Logprobs]:
    tokens: dict[int, int] = {}
    for share in shares:
        tokens |= share.request.unscored(share.prompt_rows)
        if share.draft and share.request.alternatives is not None:
            for node, token in paths[share.draft].successors.items():
                tokens[share.root_row + share.draft.rows[node]] = token
    return result.logprobs(tokens, max(share.request.alternatives or 0 for share in shares))
