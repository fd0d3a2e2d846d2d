"""The driver that steps an engine for the server."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.errors import GenerationError, LimitExceeded, QueueFull
from forerun.system.signals import wait_interruptibly
from forerun.utils.bugs import report_bug
from forerun.utils.deferred import DeferredCall

# Per client. Otherwise one that reads just fast enough to stay connected could fill the memory.
_MAX_UNREAD_TOKENS = 100_000


class AsyncDriver:
    """Steps an engine on one thread, for requests that come and go on an event loop."""

    def __init__(self, engine: Engine, max_waiting: int) -> None:
        self.engine = engine
        self.capacity = engine.max_running + max_waiting
        self._listeners: dict[asyncio.Event, list[Request]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._work = threading.Event()
        self._stopping = False
        self._held = 0
        self._deferred: deque[DeferredCall] = deque()

    def run(self) -> None:
        """Steps the engine on the calling thread, until `stop` is called."""
        while not self._stopping:
            if self._work.is_set():
                self._work.clear()
                self.engine.sweep()
                while self._deferred:
                    self._deferred.popleft().do()
            if self.engine.has_work:
                self._step()
            elif not self._stopping:
                wait_interruptibly(self._work.wait)

    def stop(self) -> None:
        self._stopping = True
        self._work.set()

    def between_rounds(self, work: Callable[[Engine], None]) -> None:
        """Runs `work` on the engine's thread between two rounds, and waits for it."""
        self._deferred.append(call := DeferredCall(lambda: work(self.engine)))
        self._work.set()
        call.done.result()

    def check_room(self, count: int) -> None:
        unfinished = sum(not r.ended for requests in self._listeners.values() for r in requests)
        if unfinished + self._held + count > self.capacity:
            raise QueueFull

    @contextlib.contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Reserves room in the queue for `count` requests that are still being prepared."""
        self.check_room(count)
        self._held += count
        try:
            yield
        finally:
            self._held -= count

    @contextlib.contextmanager
    def running(self, requests: list[Request]) -> Iterator[asyncio.Event]:
        """Queues the requests, and yields an event that signals output. Leaving cancels them."""
        self.check_room(len(requests))
        self._loop, has_output = asyncio.get_running_loop(), asyncio.Event()
        self._listeners[has_output] = requests
        self.engine.add_request(*requests)
        self._work.set()
        try:
            yield has_output
        finally:
            del self._listeners[has_output]
            self.engine.abort(*requests)
            self._work.set()

    def _step(self) -> None:
        try:
            self.engine.step()
        except Exception as error:  # a failed step must not stop the server
            reason = "out of memory" if isinstance(error, MemoryError) else report_bug(error)
            self.engine.fail_running(GenerationError(reason))
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._notify)

    def _notify(self) -> None:
        for has_output, requests in self._listeners.items():
            if unread := sum(len(request.events) for request in requests):
                has_output.set()
            if unread > _MAX_UNREAD_TOKENS:
                self._drop(requests)

    def _drop(self, requests: list[Request]) -> None:
        reason = f"the client fell behind by the limit of {_MAX_UNREAD_TOKENS} tokens; read faster"
        for request in requests:
            if not request.ended:
                request.fail(LimitExceeded(reason))
