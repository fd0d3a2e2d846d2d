"""The driver of the Python API and the command line."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.engine.results import Chunk, Completion
from forerun.errors import ForerunError, GenerationError

# While one long answer holds up the order, no more than so many are made beyond it.
_MOST_AHEAD = 512


class BlockingDriver:
    """Steps an engine on the threads that wait for its tokens, one of them at a time.

    A forked process may go on with it, if the engine `survives_fork` and was between two steps.
    """

    def __init__(self, engine: Engine, survives_fork: bool = True) -> None:
        self.engine, self._survives_fork = engine, survives_fork
        # Reentrant, since the garbage collector may close a stream at any moment.
        self._changed = threading.Condition(threading.RLock())
        self._busy = False
        self._refusal: str | None = None
        _drivers.add(self)

    def check_usable(self) -> None:
        if self._refusal:
            raise ForerunError(self._refusal)

    def after_fork(self) -> None:
        """In the child, which has none of the other threads."""
        self._changed = threading.Condition(threading.RLock())
        if not self._survives_fork:
            self._refusal = (
                "this process was forked, and a model on a GPU does not survive that; start "
                "processes with multiprocessing's spawn method, and make an LLM in each"
            )
        elif self._busy:
            self._refusal = (
                "this process was forked while its LLM was generating; make a new LLM in it, "
                "or fork while the LLM is idle"
            )

    def run(self, requests: list[Request]) -> Generator[Chunk, None, None]:
        """Runs the requests together, and yields the chunks of one after another.

        Leaving early, by an exception or by closing the generator, cancels what is left.
        """
        try:
            self.engine.add_request(*requests)
            for request in requests:
                yield from self._chunks(request)
        finally:
            self._cancel(requests)

    def outcomes(self, requests: Iterable[Request]) -> Iterator[Completion | GenerationError]:
        """In order, for any number of requests, since it takes only a few batches ahead."""
        supply, engine = iter(requests), self.engine
        taken: deque[Request] = deque()

        def top_up() -> None:
            while engine.state().waiting < engine.max_running and len(taken) < _MOST_AHEAD:
                if (request := next(supply, None)) is None:
                    return
                taken.append(request)
                engine.add_request(request)

        try:
            top_up()
            while taken:
                try:
                    for chunk in self._chunks(taken[0]):
                        top_up()
                        if chunk.completion:
                            yield chunk.completion
                except GenerationError as error:
                    yield error
                taken.popleft()
                top_up()
        finally:
            self._cancel(taken)

    def _cancel(self, requests: Iterable[Request]) -> None:
        if self._refusal:
            return
        self.engine.abort(*requests)
        # If another thread has the engine, its step retires them.
        self._if_free(self.engine.sweep)

    def _chunks(self, request: Request) -> Iterable[Chunk]:
        while True:
            while not request.events:
                self.check_usable()
                if not self._if_free(self.engine.step):
                    with self._changed:
                        self._changed.wait_for(lambda: request.events or not self._busy)
            event = request.events.popleft()
            if isinstance(event, Exception):
                raise event
            yield event
            if event.completion:
                return

    def _if_free(self, work: Callable[[], None]) -> bool:
        mine = False
        try:
            with self._changed:
                if not self._busy:
                    mine = self._busy = True
            if mine:
                work()
            return mine
        finally:
            if mine:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()


_drivers: weakref.WeakSet[BlockingDriver] = weakref.WeakSet()


def _after_fork() -> None:
    for driver in _drivers:
        driver.after_fork()


os.register_at_fork(after_in_child=_after_fork)
