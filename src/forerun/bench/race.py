"""Times engines against each other a step at a time, so that a machine's drift hits all alike."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from forerun.engine.engine import Engine
from forerun.engine.request import Request


class TimedEngine:
    """An engine, and clients that each send their next request as soon as they have an answer.

    The clock runs only while this engine steps, and sets the requests' statistics. Unless
    `remembers` is set, the drafters treat each request as if they had seen no other.
    """

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        clients: int = 1,
        remembers: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        for request in () if remembers else requests:
            request.sequence.isolate()
        self.engine, self.requests = engine, requests
        self.seconds = 0.0
        self._clients, self._clock = clients, clock
        self._unsent = deque(requests)
        self._times: dict[Request, list[float]] = {}  # of sending, and of the first token

    @property
    def finished(self) -> bool:
        return not self._unsent and not self._times

    @property
    def progress(self) -> int:
        return sum(len(r.sequence.tokens) if r.ended else r.computed for r in self.requests)

    @property
    def max_pages(self) -> int:
        """The most KV pages that the running requests can need at once."""
        pages, guesses = self.engine.target.kv, self.engine.speculator.max_draft_tokens
        needs = sorted(pages.pages_for(r.max_length + guesses(r.sequence)) for r in self.requests)
        return sum(needs[-min(self._clients, self.engine.max_running) :])

    def step(self) -> None:
        while self._unsent and len(self._times) < self._clients:
            self._times[self._unsent[0]] = [self.seconds]
            self.engine.add_request(self._unsent.popleft())
        started = self._clock()
        self.engine.step()
        self.seconds += self._clock() - started
        for request, times in list(self._times.items()):
            if len(times) == 1 and request.events:
                times.append(self.seconds)
            if request.ended:
                if isinstance(error := request.events[-1], Exception):
                    raise error
                sent, first = self._times.pop(request)
                request.stats.prefill_seconds = first - sent
                request.stats.decode_seconds = self.seconds - first


def interleave(sides: Sequence[TimedEngine]) -> None:
    """Always steps the side that is behind. Sides whose KV does not fit together run in turn."""
    fit = sum(side.max_pages for side in sides) <= sides[0].engine.target.kv.pool.free
    for group in [sides] if fit else [[side] for side in sides]:
        while running := [side for side in group if not side.finished]:
            min(running, key=lambda side: side.progress).step()


def race(
    runners: Sequence[tuple[Engine, Request]],
    remembers: bool = False,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """Runs each request on its own engine, interleaved."""
    interleave([TimedEngine(engine, [request], 1, remembers, clock) for engine, request in runners])
