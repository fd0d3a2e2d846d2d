"""Decides which requests' tokens go into the next pass, and gives them KV pages."""

from collections import deque
from collections.abc import Callable

from forerun.engine.request import Request
from forerun.kv.pages import PagePool
from forerun.kv.prefix_cache import PrefixCache

MAX_RUNNING = 32


class Scheduler:
    """Oldest first. When pages run out the youngest request gives up its own, and waits again."""

    def __init__(
        self,
        pages: PagePool,
        prefixes: PrefixCache,
        chunk_tokens: int,
        on_release: Callable[[Request], None],
    ) -> None:
        self.chunk_tokens = chunk_tokens
        self.max_running = MAX_RUNNING
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._pages = pages
        self._prefixes = prefixes
        self._on_release = on_release

    def schedule(self) -> dict[Request, int]:
        """How many of its uncomputed tokens each request computes now."""
        self.retire()
        self._give_pages()
        self._admit()
        budget, plan = self.chunk_tokens, {}
        for request in self.running:
            if request.decoding:
                plan[request] = 1
            elif budget:
                self._reuse(request)  # a neighbour may have read the same opening by now
                plan[request] = min(request.uncomputed, budget)
                budget -= plan[request]
        return plan

    def room_for_guesses(self, request: Request, slots: int) -> int:
        """Guesses get only pages that are spare. Returns how many fit in a total of `slots`."""
        return min(self._pages.grow(request.pages, slots), slots) - len(request.sequence.tokens)

    def publish(self, request: Request) -> None:
        """Offers what a request has computed to others."""
        self._prefixes.keep(request.sequence.tokens[: request.computed], request.pages)

    def retire(self) -> None:
        for request in [request for request in self.running if request.ended]:
            self._release(request)

    def withdraw(self) -> None:
        """Drops cancelled requests from the queue now, rather than when their turn comes."""
        for request in [request for request in list(self.waiting) if request.ended]:
            self.waiting.remove(request)

    def _give_pages(self) -> None:
        while not all(self._holds_its_text(request) for request in self.running):
            for request in self.running:
                self._pages.shrink(request.pages, len(request.sequence.tokens))
            if not self._pages.free:
                youngest = self.running[-1]
                youngest.preempted = True
                self.preemptions += 1
                self.waiting.appendleft(youngest)
                self._release(youngest)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_running:
            request = self.waiting[0]
            if not request.ended:
                # A page for each running request, or the newcomer would soon be pushed out again.
                needed = self._pages.pages_for(len(request.sequence.tokens)) + len(self.running)
                if needed > self._pages.free:
                    return
                self.running.append(request)
                self._reuse(request)  # first, or growing could push out the pages that it wants
                self._holds_its_text(request)
            self.waiting.popleft()

    def _reuse(self, request: Request) -> None:
        tokens = request.sequence.tokens[: request.first_output]
        request.skip_to(self._prefixes.reuse(tokens, request.pages, request.computed))

    def _holds_its_text(self, request: Request) -> bool:
        length = len(request.sequence.tokens)
        return self._pages.grow(request.pages, length) >= length

    def _release(self, request: Request) -> None:
        self.publish(request)
        request.computed = 0
        self._pages.shrink(request.pages)
        self._on_release(request)
        self.running.remove(request)
