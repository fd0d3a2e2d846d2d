"""The decoding loop: schedule, draft, one target pass, verify, commit."""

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
from forerun.kv.hidden_states import Span
from forerun.speculation.draft import Draft, Outcome
from forerun.speculation.speculator import BatchLoad, Speculator
from forerun.speculation.verifiers import TruePath, Verifier, true_paths

# Shared by a client's requests that set their own draft length, or a pass could take seconds.
_MAX_FIXED_DRAFT_TOKENS = 128
_POLL_SECONDS = 0.001


class _PassEntry(NamedTuple):
    """One request's part in a pass."""

    request: Request
    length: int  # how many of its uncomputed tokens are in this pass
    draft: Draft | None  # if the pass reaches the end of its sequence
    prompt_rows: range  # the result's rows that give its prompt's logprobs

    @property
    def root_row(self) -> int:
        return self.prompt_rows.stop


class EngineState(NamedTuple):
    """An engine's load at one moment."""

    running: int  # requests in the batch
    waiting: int
    preemptions: int  # so far
    draft_length: float  # mean draft tokens per request in the last pass


Observer: TypeAlias = Callable[[Sequence[Outcome], PassResult], None]


class Engine:
    """Runs requests in batches, one round per `step`. Plain decoding is a round with no guesses.

    Any thread may call `add_request`, `abort` and `state`; the rest is for one thread at a time.
    Only engines with the same `prefix_scope` reuse each other's prefixes. An `observer` is called
    after each round, while the round's requests still hold their KV.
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
        self.after_step: Callable[[Engine], None] = lambda _: None  # it may replace the speculator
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
        """Queues requests. Those added in one call arrive together, and count as one client."""
        self._scheduler.queue.add(requests)

    def abort(self, *requests: Request) -> None:
        """Ends requests before their next token. The next `step` or `sweep` frees their KV."""
        for request in requests:
            request.ended = True

    def sweep(self) -> None:
        """Releases the requests that have ended, without running a pass."""
        self._scheduler.queue.withdraw()
        self._scheduler.retire()

    def fail_running(self, error: GenerationError) -> None:
        """Fails the running requests, as after a `step` that raised, so waiting ones can go on."""
        for request in self._scheduler.running:
            request.fail(error)
        self._scheduler.retire()

    def replace_speculator(self, speculator: Speculator) -> None:
        self.speculator.close()
        self.speculator, self._scheduler.on_release = speculator, speculator.release

    def step(self) -> None:
        plan = self._scheduler.schedule()
        if not plan:
            if self._scheduler.running:  # all are waiting for grammar masks or the disk
                time.sleep(_POLL_SECONDS)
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
        self._run(segments, _pass_entries(plan, drafts, segments))
        self._scheduler.retire()
        self.after_step(self)

    def _empty_draft(self, request: Request) -> Draft:
        if not request.decoding:
            return Draft(request.sequence, 0, 0)
        length = len(request.sequence.tokens)
        guesses = self.speculator.max_draft_tokens(request.sequence)
        if request.sequence.draft_tokens:
            siblings = sum(other.client is request.client for other in self._scheduler.running)
            guesses = min(guesses, max(_MAX_FIXED_DRAFT_TOKENS // siblings, 1))
        slots = min(length + guesses, self.target.context)
        # The pass adds one token of its own after the deepest guess.
        depth = request.max_length - length - 1
        return Draft(request.sequence, depth, self._scheduler.reserve_draft_slots(request, slots))

    def _run(self, segments: Sequence[Segment], entries: Sequence[_PassEntry]) -> None:
        clock, costs = self.speculator.clock, self.speculator.controller.costs
        started = clock()
        result = self.target.forward(segments)
        # All queries come before any result is read, so that a GPU is waited for only once.
        prompt_logprobs = _prompt_logprobs(entries, result)
        root_rows = {entry.draft: entry.root_row for entry in entries if entry.draft}
        paths = true_paths(self._verifier, root_rows, result)
        result.wait()
        costs.observe(*pass_size(self.target.kv, segments), clock() - started)
        logprobs = _answer_logprobs(entries, paths, result)
        prefilled = {entry.request for entry in entries if not entry.request.decoding}
        outcomes = []
        for entry in entries:
            request, draft = entry.request, entry.draft
            try:
                for row in entry.prompt_rows:
                    request.score(prompt_logprobs(row))
                if draft and request.pooling:
                    hidden, sequence = self.target.kv.hidden, request.sequence
                    prompt = Span(sequence.id, range(sequence.prompt_length))
                    request.embedding = request.pooling.pool(hidden.read([prompt], hidden.taps))
                if draft:
                    request.stats.shared_passes += len(entries) > 1
                    outcomes.append(self._commit_path(entry, draft, paths[draft], logprobs))
                else:
                    self._scheduler.commit(request, range(entry.length))
            except GenerationError as error:
                request.fail(error)
        self.speculator.commit(outcomes, result)
        if self._observer:
            self._observer(outcomes, result)
        for request, *_ in entries:
            if request in prefilled or self.target.kv.must_save_prefix(request.sequence.id):
                self._scheduler.publish(request)
            if request in prefilled and request.decoding and not request.ended:
                self._scheduler.store(request)

    def _commit_path(
        self, entry: _PassEntry, draft: Draft, path: TruePath, logprobs: ByRow[Logprobs]
    ) -> Outcome:
        """Commits the tokens of a request's true path, until the path or the request ends."""
        request, tokens = entry.request, entry.request.sequence.tokens
        known, accepted, chunks = len(tokens), [], []
        request.begin_round(draft)
        try:
            for node, token in path.successors.items():
                if request.ended:
                    break
                row = entry.root_row + draft.rows[node]
                scored = None if request.alternatives is None else logprobs(row)
                chunks.append(request.commit(token, scored, draft, node))
                if (child := draft.selected_child(node, token)) is not None:
                    accepted.append(child)
        finally:
            for counts in (request.counts, self.counts):
                counts.add(draft, accepted)
            request.events.extend(chunks)  # last, since another thread may read them at once
        if path.error and not request.ended and not isinstance(path.error, MaskNotReady):
            raise path.error
        nodes = [*range(entry.length), *(entry.length - 1 + draft.rows[n] for n in accepted)]
        # The last token is left for the next pass, even if it was guessed.
        self._scheduler.commit(request, nodes[: request.uncomputed - 1])
        return Outcome(draft, entry.root_row, draft.follow(tokens[known:]))


def _segment(request: Request, count: int, draft: Draft | None) -> Segment:
    """A request's input to the pass: `count` uncomputed tokens, then its selected draft nodes."""
    end = request.computed + count
    tokens = request.sequence.tokens[request.computed : end]
    parents = list(range(-1, count - 1))
    outputs = max(end - request.first_output, 0)
    if draft:
        guesses = draft.selected_tree()
        tokens += guesses.tokens[1:]
        parents += [count - 1 + parent for parent in guesses.parents[1:]]
        outputs += len(draft.rows) - 1
    return Segment(request.sequence.id, TokenTree(tokens, parents), outputs)


def _pass_entries(
    plan: Mapping[Request, int], drafts: Mapping[Request, Draft], segments: Sequence[Segment]
) -> list[_PassEntry]:
    entries, end = [], 0
    for (request, count), segment in zip(plan.items(), segments, strict=True):
        draft, first, end = drafts.get(request), end, end + segment.outputs
        root = end - (len(draft.rows) if draft else 0)
        entries.append(_PassEntry(request, count, draft, range(first, root)))
    return entries


def _prompt_logprobs(entries: Sequence[_PassEntry], result: PassResult) -> ByRow[Logprobs]:
    tokens: dict[int, int] = {}
    count = 0
    for request, _, _, rows in entries:
        if rows:
            tokens |= request.unscored(rows)
            count = max(count, request.alternatives or 0)
    return result.logprobs(tokens, count)


def _answer_logprobs(
    entries: Sequence[_PassEntry], paths: Mapping[Draft, TruePath], result: PassResult
) -> ByRow[Logprobs]:
    tokens: dict[int, int] = {}
    count = 0
    for entry in entries:
        if entry.draft and entry.request.alternatives is not None:
            count = max(count, entry.request.alternatives)
            for node, token in paths[entry.draft].successors.items():
                tokens[entry.root_row + entry.draft.rows[node]] = token
    return result.logprobs(tokens, count)
