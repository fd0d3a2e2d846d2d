"""Decides which requests' tokens go into the next pass, and gives them KV pages."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

from forerun.engine.admission import Admission, preemption_victim, running_by_client
from forerun.engine.request import Client, Request
from forerun.kv.manager import KvManager
from forerun.speculation.draft import PrivateScope, TokenSequence

# The default limits on the requests in a batch.
MAX_RUNNING = 32
MAX_RUNNING_ON_GPU = 128
# The oldest prompt gets at least this share of the prefill, so short ones cannot starve it.
_MIN_OLDEST_SHARE = 1 / 4
# With several clients, the engine may spend this share of its time waiting for grammar masks.
_MAX_MASK_WAIT_SHARE = 1 / 2


class Scheduler:
    """Manages the engine's batch. The client with the least left to prefill is prefilled first.

    When KV pages or room in the batch run out, a request is preempted: it frees its pages and is
    queued again.
    """

    def __init__(
        self,
        kv: KvManager,
        chunk_tokens: int,
        max_running: int,
        prefix_scope: Hashable,
        on_release: Callable[[TokenSequence], None],
    ) -> None:
        self.queue = Admission(kv, max_running)
        self.running: list[Request] = []
        self.preemptions = 0
        self._kv, self._scope = kv, prefix_scope
        self._chunk_tokens = chunk_tokens
        self._loading: dict[Request, Iterator[bool]] = {}  # prefixes being loaded from the disk
        self.on_release = on_release

    def schedule(self) -> dict[Request, int]:
        """Plans the next pass: how many of its uncomputed tokens each request computes."""
        self.retire()
        for request in self.running:  # an interrupt may have cut the last round short
            request.computed = self._kv.length(request.sequence.id)
        self._reserve_pages()
        self._admit()
        self._load()
        self._allow_waiting_for_masks()
        ready = (request for request in self.running if request not in self._loading)
        decoding = (request for request in ready if request.decoding and request.has_mask)
        return dict.fromkeys(decoding, 1) | self._plan_prefill()

    def reserve_draft_slots(self, request: Request, slots: int) -> int:
        """Reserves up to `slots` in all from spare pages, and returns how many draft tokens fit."""
        return self._kv.reserve(request.sequence.id, slots) - len(request.sequence.tokens)

    def commit(self, request: Request, kept: Sequence[int]) -> None:
        """Keeps a path through the request's tree of the last pass."""
        self._kv.commit(request.sequence.id, kept)
        request.computed = self._kv.length(request.sequence.id)

    def publish(self, request: Request) -> None:
        """Saves a request's computed tokens in the prefix cache, for others of its scope."""
        self._kv.save_prefix(request.sequence.id, request.sequence.tokens, self._scope_of(request))

    def store(self, request: Request) -> None:
        """Has a request's published prefix written to the disk cache."""
        sequence = request.sequence
        self._kv.store_prefix(sequence.id, sequence.tokens, sequence.storing_scope)

    def retire(self) -> None:
        """Releases the running requests that have ended."""
        for request in [request for request in self.running if request.ended]:
            self._release(request)

    def _reserve_pages(self) -> None:
        """Reserves pages for all running requests, by trimming spare ones and then preempting."""
        while not all(self._reserve(request) for request in self.running):
            for request in self.running:
                self._kv.trim(request.sequence.id, len(request.sequence.tokens))
            if not self._kv.pool.free:
                self.preemptions += 1
                self._preempt(preemption_victim(self.running))

    def _admit(self) -> None:
        while admitted := self.queue.next(self.running):
            request, victims = admitted
            for victim in victims:
                self._preempt(victim)
            self.running.append(request)
            self._reuse_prefix(request)  # first, or reserving could evict its pages
            self._reserve(request)
            sequence = request.sequence
            if self._kv.can_load(sequence.id, _reusable(request), sequence.disk_scope):
                self._loading[request] = self._load_parts(request)

    def _load(self) -> None:
        """Loads one part of one prefix from the disk, so that running answers go on meanwhile."""
        for request, parts in list(self._loading.items()):
            has_more = next(parts, False)
            request.skip_to(self._kv.length(request.sequence.id))
            if has_more:
                return
            del self._loading[request]
            self.publish(request)

    def _load_parts(self, request: Request) -> Iterator[bool]:
        self._reuse_prefix(request)  # another request may have loaded the same prefix by now
        sequence = request.sequence
        yield from self._kv.load_prefix(sequence.id, _reusable(request), sequence.disk_scope)

    def _preempt(self, request: Request) -> None:
        request.preempt()
        self.queue.put_back(request)
        self._release(request)

    def _allow_waiting_for_masks(self) -> None:
        if grammars := {request.grammar for request in self.running if request.grammar}:
            clients = len(running_by_client(self.running))
            for grammar in grammars:
                grammar.allow(_MAX_MASK_WAIT_SHARE / clients if clients > 1 else 1)

    def _plan_prefill(self) -> dict[Request, int]:
        prefilling = [
            request
            for request in self.running
            if not (request.decoding or request in self._loading)
        ]
        if not prefilling:
            return {}
        left = Counter[Client]()
        for request in prefilling:
            left[request.client] += request.uncomputed
        budget, plan = self._chunk_tokens, Counter[Request]()
        turns = [(prefilling[0], max(int(budget * _MIN_OLDEST_SHARE), 1))]
        turns += [
            (request, budget)
            for request in sorted(prefilling, key=lambda request: left[request.client])
        ]
        for request, limit in turns:
            if not budget:
                break
            if request not in plan:
                self._reuse_prefix(request)  # another request may have prefilled it by now
            count = min(request.uncomputed - plan[request], limit, budget)
            plan[request] += count
            budget -= count
        return dict(plan)

    def _reuse_prefix(self, request: Request) -> None:
        self._kv.reuse_prefix(request.sequence.id, _reusable(request), self._scope_of(request))
        request.skip_to(self._kv.length(request.sequence.id))

    def _scope_of(self, request: Request) -> Hashable:
        return self._scope, request.scope

    def _reserve(self, request: Request) -> bool:
        length = len(request.sequence.tokens)
        return self._kv.reserve(request.sequence.id, length) >= length

    def _release(self, request: Request) -> None:
        self._loading.pop(request, None)
        self.publish(request)
        self.store(request)
        request.computed = 0
        self._kv.release(request.sequence.id)
        if isinstance(request.scope, PrivateScope):
            self._kv.forget_scope(self._scope_of(request))
        self.on_release(request.sequence)
        self.running.remove(request)


def _reusable(request: Request) -> Sequence[int]:
    return request.sequence.tokens[: request.first_output]
