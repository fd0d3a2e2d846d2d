"""The driver that steps an engine for the Python API and the command line."""

import threading
import weakref
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sized
from typing import TYPE_CHECKING

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.engine.results import Chunk, Completion
from forerun.errors import ForerunError, GenerationError, WorkerLost
from forerun.system.signals import after_fork
from forerun.utils.progress import delayed_progress_bar

if TYPE_CHECKING:
    import asyncio

# Results come in order, so this limits the requests that pile up behind one long answer.
_MAX_REQUESTS_AHEAD = 512
_MAX_RETRIES = 4  # of a request whose grammar's worker was lost
_CLOSED = "this LLM has been closed; make a new one"


class BlockingDriver:
    """Steps an engine on the threads that wait for its tokens, one thread at a time.

    A forked process may go on using the driver, if the engine `survives_fork` and was between two
    steps.
    """

    def __init__(self, engine: Engine, survives_fork: bool = True) -> None:
        self._engine: Engine | None = engine
        self._survives_fork = survives_fork
        # Reentrant, since the garbage collector may close a stream at any moment.
        self._changed = threading.Condition(threading.RLock())
        self._busy = False
        self._unusable_reason: str | None = None
        self._steps = weakref.WeakValueDictionary[object, "asyncio.Future[None]"]()  # by event loop
        _drivers.add(self)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ForerunError(_CLOSED)
        return self._engine

    def close(self) -> None:
        """Waits for the step under way, and releases the engine. Unfinished requests fail."""
        with self._changed:
            was_usable, self._unusable_reason = not self._unusable_reason, _CLOSED
            if was_usable:
                self._changed.wait_for(lambda: not self._busy)
                self.engine.fail_running(GenerationError(_CLOSED))
            self._engine = None

    def check_usable(self) -> None:
        if self._unusable_reason:
            raise ForerunError(self._unusable_reason)

    def after_fork(self) -> None:
        """Resets the lock in a forked child, and marks the driver unusable if need be."""
        self._changed = threading.Condition(threading.RLock())
        if not self._survives_fork:
            self._unusable_reason = (
                "this process was forked, and a model on a GPU does not survive that; start "
                "processes with multiprocessing's spawn method, and make an LLM in each"
            )
        elif self._busy:
            self._unusable_reason = (
                "this process was forked while its LLM was generating; make a new LLM in it, "
                "or fork while the LLM is idle"
            )

    def run(self, requests: list[Request], progress: bool = False) -> Generator[Chunk, None, None]:
        """Runs the requests together, and yields their chunks, one request after another.

        With `progress`, a terminal shows the prefill of a long first prompt. Leaving early, by an
        exception or by closing the generator, cancels what is left.
        """
        try:
            self.engine.add_request(*requests)
            for first in requests[:progress]:
                total = first.stats.prompt_tokens
                with delayed_progress_bar(f"reading {total:,} tokens", total) as show:
                    while not first.events:
                        self._advance(unless=first.events)
                        show(first.computed)
            for request in requests:
                yield from self._chunks(request)
        finally:
            self._cancel(requests)

    async def arun(self, requests: list[Request]) -> AsyncGenerator[Chunk, None]:
        """The async form of `run`. One other thread steps for all the event loop's tasks."""
        import asyncio  # slow to import

        loop = asyncio.get_running_loop()
        try:
            self.engine.add_request(*requests)
            for request in requests:
                chunk = None
                while not (chunk and chunk.completion):
                    while not request.events:
                        if (step := self._steps.get(loop)) is None or step.done():
                            step = self._steps[loop] = loop.run_in_executor(None, self._advance)
                        await asyncio.shield(step)
                    yield (chunk := _next_chunk(request))
        finally:
            self._cancel(requests)

    def outcomes(
        self, requests: Iterable[Request], rebuild: Callable[[int], Request] | None = None
    ) -> Iterator[Completion | GenerationError]:
        """Yields each request's completion or error, in order.

        `requests` may be of any length, since only a few batches are taken ahead. `rebuild` makes
        the request with a given index again, after its grammar's worker has been lost.
        """
        supply, engine = enumerate(requests), self.engine
        taken: dict[int, Request] = {}
        retries = Counter[int]()

        def top_up() -> None:
            while engine.state().waiting < engine.max_running and len(taken) < _MAX_REQUESTS_AHEAD:
                if (numbered := next(supply, None)) is None:
                    return
                taken[numbered[0]] = numbered[1]
                engine.add_request(numbered[1])

        def retry(make: Callable[[int], Request], first: int) -> None:
            for number, request in taken.items():
                if number == first or any(
                    isinstance(event, WorkerLost) for event in request.events
                ):
                    retries[number] += 1
                    taken[number] = make(number)
                    engine.add_request(taken[number])

        try:
            top_up()
            while taken:
                number = next(iter(taken))
                try:
                    for chunk in self._chunks(taken[number]):
                        top_up()
                        if chunk.completion:
                            yield chunk.completion
                except GenerationError as error:
                    if rebuild and isinstance(error, WorkerLost) and retries[number] < _MAX_RETRIES:
                        retry(rebuild, number)
                        continue
                    yield error
                del taken[number]
                top_up()
        finally:
            self._cancel(taken.values())

    def _cancel(self, requests: Iterable[Request]) -> None:
        if (engine := self._engine) and not self._unusable_reason:
            engine.abort(*requests)
            # If another thread has the engine, its step retires them.
            self._run_if_free(engine.sweep)

    def _chunks(self, request: Request) -> Iterable[Chunk]:
        while True:
            while not request.events:
                self._advance(unless=request.events)
            yield (chunk := _next_chunk(request))
            if chunk.completion:
                return

    def _advance(self, unless: Sized = ()) -> None:
        """Runs a step, or waits for another thread's step if `unless` is still empty."""
        self.check_usable()
        if not self._run_if_free(lambda: self.engine.step()):
            with self._changed:
                if self._busy and not unless:
                    self._changed.wait()

    def _run_if_free(self, work: Callable[[], None]) -> bool:
        """Runs `work` unless another thread has the engine, and returns whether it ran."""
        acquired = False
        try:
            with self._changed:
                if not self._busy:
                    acquired = self._busy = True
            if acquired:
                work()
            return acquired
        finally:
            if acquired:
                with self._changed:
                    self._busy = False
                    self._changed.notify_all()


def _next_chunk(request: Request) -> Chunk:
    if isinstance(event := request.events.popleft(), Exception):
        raise event
    return event


_drivers: weakref.WeakSet[BlockingDriver] = weakref.WeakSet()


def _after_fork() -> None:
    for driver in _drivers:
        driver.after_fork()


after_fork(_after_fork)
