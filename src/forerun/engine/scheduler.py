"""Decides which requests' tokens go into the next pass, and gives them KV pages."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence

from forerun.engine.request import Request
from forerun.kv.manager import KvManager

# The requests in a batch, unless an engine is told otherwise.
MAX_RUNNING, MAX_RUNNING_ON_GPU = 32, 128


class Scheduler:
    """The engine's queue and batch, served oldest first.

    When pages run out, the youngest request is preempted: it gives up its own, and waits again.
    """

    def __init__(
        self,
        kv: KvManager,
        chunk_tokens: int,
        max_running: int,
        prefix_scope: Hashable,
        on_release: Callable[[Request], None],
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._kv, self._scope = kv, prefix_scope
        self._chunk_tokens, self._max_running = chunk_tokens, max_running
        self._on_release = on_release

    def schedule(self) -> dict[Request, int]:
        """How many of its uncomputed tokens each request computes now."""
        self.retire()
        for request in self.running:  # an interrupt may have cut the last round short
            request.computed = self._kv.length(request.sequence.id)
        self._give_pages()
        self._admit()
        budget, plan = self._chunk_tokens, {}
        for request in self.running:
            if request.decoding:
                plan[request] = 1
            elif budget:
                self._reuse(request)  # a neighbour may have prefilled the same opening by now
                plan[request] = min(request.uncomputed, budget)
                budget -= plan[request]
        return plan

    def room_for_guesses(self, request: Request, slots: int) -> int:
        """Guesses get only pages that are spare. Returns how many fit in a total of `slots`."""
        return self._kv.reserve(request.sequence.id, slots) - len(request.sequence.tokens)

    def commit(self, request: Request, kept: Sequence[int]) -> None:
        """Keeps a path through the request's tree of the last pass."""
        self._kv.commit(request.sequence.id, kept)
        request.computed = self._kv.length(request.sequence.id)

    def publish(self, request: Request) -> None:
        """Offers what a request has computed to others."""
        self._kv.save_prefix(request.sequence.id, request.sequence.tokens, self._scope)

    def retire(self) -> None:
        for request in [request for request in self.running if request.ended]:
            self._release(request)

    def withdraw(self) -> None:
        """Drops cancelled requests from the queue now, rather than when their turn comes."""
        for request in [request for request in list(self.waiting) if request.ended]:
            self.waiting.remove(request)

    def _give_pages(self) -> None:
        while not all(self._reserve(request) for request in self.running):
            for request in self.running:
                self._kv.trim(request.sequence.id, len(request.sequence.tokens))
            if not self._kv.pool.free:
                youngest = self.running[-1]
                youngest.preempt()
                self.preemptions += 1
                self.waiting.appendleft(youngest)
                self._release(youngest)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_running:
            request = self.waiting[0]
            if not request.ended:
                # A page for each running request, or the newcomer would soon be pushed out again.
                needed = self._kv.pool.pages_for(len(request.sequence.tokens)) + len(self.running)
                if needed > self._kv.pool.free:
                    return
                self.running.append(request)
                self._reuse(request)  # first, or growing could push out the pages that it wants
                self._reserve(request)
            self.waiting.popleft()

    def _reuse(self, request: Request) -> None:
        tokens = request.sequence.tokens[: request.first_output]
        self._kv.reuse_prefix(request.sequence.id, tokens, self._scope)
        request.skip_to(self._kv.length(request.sequence.id))

    def _reserve(self, request: Request) -> bool:
        length = len(request.sequence.tokens)
        return self._kv.reserve(request.sequence.id, length) >= length

    def _release(self, request: Request) -> None:
        self.publish(request)
        request.computed = 0
        self._kv.release(request.sequence.id)
        self._on_release(request)
        self.running.remove(request)
