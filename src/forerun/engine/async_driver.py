"""The driver of the server."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.errors import GenerationError, LimitExceeded, QueueFull
from forerun.utils.bugs import report_bug
from forerun.utils.deferred import DeferredCall

# A client that reads just fast enough not to be cut off would otherwise fill the memory.
_MOST_UNREAD = 100_000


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
        self.after_step: Callable[[], None] = lambda: None

    def run(self) -> None:
        """Returns after `stop`."""
        while not self._stopping:
            if self._work.is_set():
                self._work.clear()
                self.engine.sweep()
                while self._deferred:
                    self._deferred.popleft().do()
            if self.engine.has_work:
                self._step()
            elif not self._stopping:
                self._work.wait()

    def stop(self) -> None:
        self._stopping = True
        self._work.set()

    def between_rounds(self, work: Callable[[Engine], None]) -> None:
        """Has the engine's thread do it, and waits for that."""
        self._deferred.append(call := DeferredCall(lambda: work(self.engine)))
        self._work.set()
        call.done.result()

    def check_room(self, count: int) -> None:
        unfinished = sum(not r.ended for requests in self._listeners.values() for r in requests)
        if unfinished + self._held + count > self.capacity:
            raise QueueFull

    @contextlib.contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Keeps places in the queue for requests that are still being prepared."""
        self.check_room(count)
        self._held += count
        try:
            yield
        finally:
            self._held -= count

    @contextlib.contextmanager
    def running(self, requests: list[Request]) -> Iterator[asyncio.Event]:
        """Yields an event that is set when the requests have news. Leaving cancels what is left."""
        self.check_room(len(requests))
        self._loop, news = asyncio.get_running_loop(), asyncio.Event()
        self._listeners[news] = requests
        self.engine.add_request(*requests)
        self._work.set()
        try:
            yield news
        finally:
            del self._listeners[news]
            self.engine.abort(*requests)
            self._work.set()

    def _step(self) -> None:
        try:
            self.engine.step()
        except Exception as error:  # the server outlives it
            reason = "out of memory" if isinstance(error, MemoryError) else report_bug(error)
            self.engine.fail_running(GenerationError(reason))
        self.after_step()
        if self._loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._announce)

    def _announce(self) -> None:
        for news, requests in self._listeners.items():
            if unread := sum(len(request.events) for request in requests):
                news.set()
            if unread > _MOST_UNREAD:
                self._drop(requests)

    def _drop(self, requests: list[Request]) -> None:
        reason = f"the client fell behind by the limit of {_MOST_UNREAD} tokens; read faster"
        for request in requests:
            if not request.ended:
                request.fail(LimitExceeded(reason))
