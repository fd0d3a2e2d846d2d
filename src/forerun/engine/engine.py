"""The one loop: schedule, draft, one target pass, verify, commit."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from forerun.backends.base import Backend
from forerun.backends.pass_result import ByRow, Logprobs, PassResult
from forerun.backends.segments import Segment, TokenTree, pass_size
from forerun.engine.acceptance_counts import AcceptanceCounts
from forerun.engine.request import Request
from forerun.engine.scheduler import MAX_RUNNING, Scheduler
from forerun.errors import GenerationError, MaskNotReady
from forerun.speculation.draft import Draft, Outcome
from forerun.speculation.speculator import BatchLoad, Speculator
from forerun.speculation.verifiers import TruePath, Verifier, true_paths

# For all of one client's answers that fix their own draft length, or a pass could take seconds.
_MOST_FIXED_GUESSES = 128
_MASK_NAP_SECONDS = 0.001


class _Share(NamedTuple):
    """One request's part in a pass."""

    request: Request
    length: int  # of its uncomputed tokens, those in this pass
    draft: Draft | None  # if those reach the end of its sequence
    prompt_rows: range  # those of the result that score its prompt

    @property
    def root_row(self) -> int:
        return self.prompt_rows.stop


class EngineState(NamedTuple):
    """A snapshot of an engine's load."""

    running: int  # requests in the batch
    waiting: int
    preemptions: int  # so far
    draft_length: float  # guesses for each request in the last pass


Observer: TypeAlias = Callable[[Sequence[Outcome], PassResult], None]


class Engine:
    """Runs requests in batches, a round with each `step`. Plain decoding just has no guesses.

    Any thread may call `add_request`, `abort` and `state`; the rest is for one thread at a time.
    Only engines with the same `prefix_scope` reuse each other's prefixes. An `observer` hears of
    each round while its requests still hold their KV.
    """

    def __init__(
        self,
        target: Backend,
        speculator: Speculator,
        verifier: Verifier,
        *,
        max_running: int = MAX_RUNNING,
        prefix_scope: Hashable = None,
        observer: Observer | None = None,
    ) -> None:
        self.target, self.speculator, self.max_running = target, speculator, max_running
        self.counts = AcceptanceCounts()
        self._verifier, self._observer = verifier, observer
        self._draft_length = 0.0
        self._scheduler = Scheduler(
            target.kv,
            target.chunk_tokens,
            max_running,
            object() if prefix_scope is None else prefix_scope,
            speculator.release,
        )

    @property
    def has_work(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.queue.waiting)

    def state(self) -> EngineState:
        scheduler = self._scheduler
        running, waiting = len(scheduler.running), len(scheduler.queue.waiting)
        return EngineState(
            running, waiting, scheduler.preemptions, self._draft_length * bool(running)
        )

    def add_request(self, *requests: Request) -> None:
        """Those that are added in one call arrive together, and count as one client."""
        self._scheduler.queue.add(requests)

    def abort(self, *requests: Request) -> None:
        """They get no further token. The next `step` or `sweep` frees their KV."""
        for request in requests:
            request.ended = True

    def sweep(self) -> None:
        """Lets go of the requests that have ended, without running a pass."""
        self._scheduler.queue.withdraw()
        self._scheduler.retire()

    def fail_running(self, error: GenerationError) -> None:
        """After a `step` that raised, so that the waiting requests can go on."""
        for request in self._scheduler.running:
            request.fail(error)
        self._scheduler.retire()

    def replace_speculator(self, speculator: Speculator) -> None:
        self.speculator.close()
        self.speculator, self._scheduler.on_release = speculator, speculator.release

    def step(self) -> None:
        plan = self._scheduler.schedule()
        if not plan:
            if self._scheduler.running:  # all of them wait for masks or the disk
                time.sleep(_MASK_NAP_SECONDS)
            return
        # A request gets a draft, and a token, if this pass reaches the end of its sequence.
        drafts = {
            request: self._empty_draft(request)
            for request, count in plan.items()
            if count == request.uncomputed
        }
        kv_tokens = sum(request.computed for request in plan)
        load = BatchLoad(len(self._scheduler.running), sum(plan.values()), kv_tokens)
        self.speculator.fill(list(drafts.values()), load)
        self._draft_length = sum(len(d.rows) - 1 for d in drafts.values()) / max(len(drafts), 1)
        segments = [
            _segment(request, count, drafts.get(request)) for request, count in plan.items()
        ]
        self._run(segments, _shares(plan, drafts, segments))
        self._scheduler.retire()

    def _empty_draft(self, request: Request) -> Draft:
        if not request.decoding:
            return Draft(request.sequence, 0, 0)
        length = len(request.sequence.tokens)
        guesses = self.speculator.most_guesses(request.sequence)
        if request.sequence.draft_tokens:
            siblings = sum(one.client is request.client for one in self._scheduler.running)
            guesses = min(guesses, max(_MOST_FIXED_GUESSES // siblings, 1))
        slots = min(length + guesses, self.target.context)
        # The pass adds one token of its own after the deepest guess.
        depth = request.max_length - length - 1
        return Draft(request.sequence, depth, self._scheduler.room_for_guesses(request, slots))

    def _run(self, segments: Sequence[Segment], shares: Sequence[_Share]) -> None:
        clock, costs = self.speculator.clock, self.speculator.controller.costs
        started = clock()
        result = self.target.forward(segments)
        # Asked before any answer is read, so that a GPU is waited for only once.
        of_prompts = _prompt_logprobs(shares, result)
        root_rows = {share.draft: share.root_row for share in shares if share.draft}
        paths = true_paths(self._verifier, root_rows, result)
        result.wait()
        costs.observe(*pass_size(self.target.kv, segments), clock() - started)
        logprobs = _answer_logprobs(shares, paths, result)
        prefilled = {share.request for share in shares if not share.request.decoding}
        outcomes = []
        for share in shares:
            request, draft = share.request, share.draft
            try:
                for row in share.prompt_rows:
                    request.score(of_prompts(row))
                if draft:
                    request.stats.shared_passes += len(shares) > 1
                    outcomes.append(self._follow(share, draft, paths[draft], logprobs))
                else:
                    self._scheduler.commit(request, range(share.length))
            except GenerationError as error:
                request.fail(error)
        self.speculator.commit(outcomes, result)
        if self._observer:
            self._observer(outcomes, result)
        for request, *_ in shares:
            if request in prefilled or self.target.kv.is_due(request.sequence.id):
                self._scheduler.publish(request)
            if request in prefilled and request.decoding and not request.ended:
                self._scheduler.store(request)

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
        if path.error and not request.ended and not isinstance(path.error, MaskNotReady):
            raise path.error
        nodes = [*range(share.length), *(share.length - 1 + draft.rows[n] for n in accepted)]
        # The last token is left for the next pass, even if it was guessed.
        self._scheduler.commit(request, nodes[: request.uncomputed - 1])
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
    return Segment(request.sequence.id, TokenTree(tokens, parents), outputs)


def _shares(
    plan: Mapping[Request, int], drafts: Mapping[Request, Draft], segments: Sequence[Segment]
) -> list[_Share]:
    shares, end = [], 0
    for (request, count), segment in zip(plan.items(), segments, strict=True):
        draft, first, end = drafts.get(request), end, end + segment.outputs
        root = end - (len(draft.rows) if draft else 0)
        shares.append(_Share(request, count, draft, range(first, root)))
    return shares


def _prompt_logprobs(shares: Sequence[_Share], result: PassResult) -> ByRow[Logprobs]:
    tokens: dict[int, int] = {}
    count = 0
    for request, _, _, rows in shares:
        if rows:
            tokens |= request.unscored(rows)
            count = max(count, request.alternatives or 0)
    return result.logprobs(tokens, count)


def _answer_logprobs(
    shares: Sequence[_Share], paths: Mapping[Draft, TruePath], result: PassResult
) -> ByRow[Logprobs]:
    tokens: dict[int, int] = {}
    count = 0
    for share in shares:
        if share.draft and share.request.alternatives is not None:
            count = max(count, share.request.alternatives)
            for node, token in paths[share.draft].successors.items():
                tokens[share.root_row + share.draft.rows[node]] = token
    return result.logprobs(tokens, count)
