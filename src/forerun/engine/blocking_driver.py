"""The driver of the Python API and the command line."""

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
from forerun.utils.progress import late_progress_bar

if TYPE_CHECKING:
    import asyncio

# While one long answer holds up the order, no more than so many are made beyond it.
_MOST_AHEAD = 512
_MOST_RETRIES = 4
_CLOSED = "this LLM has been closed; make a new one"


class BlockingDriver:
    """Steps an engine on the threads that wait for its tokens, one of them at a time.

    A forked process may go on with it, if the engine `survives_fork` and was between two steps.
    """

    def __init__(self, engine: Engine, survives_fork: bool = True) -> None:
        self._engine: Engine | None = engine
        self._survives_fork = survives_fork
        # Reentrant, since the garbage collector may close a stream at any moment.
        self._changed = threading.Condition(threading.RLock())
        self._busy = False
        self._refusal: str | None = None
        self._steps = weakref.WeakValueDictionary[object, "asyncio.Future[None]"]()  # by event loop
        _drivers.add(self)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ForerunError(_CLOSED)
        return self._engine

    def close(self) -> None:
        """Waits for the step under way, and lets go of the engine. Unfinished requests fail."""
        with self._changed:
            was_usable, self._refusal = not self._refusal, _CLOSED
            if was_usable:
                self._changed.wait_for(lambda: not self._busy)
                self.engine.fail_running(GenerationError(_CLOSED))
            self._engine = None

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

    def run(self, requests: list[Request], progress: bool = False) -> Generator[Chunk, None, None]:
        """Runs the requests together, and yields the chunks of one after another.

        With `progress`, a terminal shows how far a long first prompt has been read. Leaving early,
        by an exception or by closing the generator, cancels what is left.
        """
        try:
            self.engine.add_request(*requests)
            for first in requests[:progress]:
                total = first.stats.prompt_tokens
                with late_progress_bar(f"reading {total:,} tokens", total) as show:
                    while not first.events:
                        self._advance(unless=first.events)
                        show(first.computed)
            for request in requests:
                yield from self._chunks(request)
        finally:
            self._cancel(requests)

    async def arun(self, requests: list[Request]) -> AsyncGenerator[Chunk, None]:
        """As `run`. Another thread takes the steps, each for all the tasks of the event loop."""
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
        self, requests: Iterable[Request], again: Callable[[int], Request] | None = None
    ) -> Iterator[Completion | GenerationError]:
        """In order, for any number of requests, since it takes only a few batches ahead.

        `again` makes the request of that number anew, after its grammar's worker has been lost.
        """
        supply, engine = enumerate(requests), self.engine
        taken: dict[int, Request] = {}
        retries = Counter[int]()

        def top_up() -> None:
            while engine.state().waiting < engine.max_running and len(taken) < _MOST_AHEAD:
                if (numbered := next(supply, None)) is None:
                    return
                taken[numbered[0]] = numbered[1]
                engine.add_request(numbered[1])

        def retry(make: Callable[[int], Request], first: int) -> None:
            for number, request in taken.items():
                if number == first or any(isinstance(one, WorkerLost) for one in request.events):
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
                    if again and isinstance(error, WorkerLost) and retries[number] < _MOST_RETRIES:
                        retry(again, number)
                        continue
                    yield error
                del taken[number]
                top_up()
        finally:
            self._cancel(taken.values())

    def _cancel(self, requests: Iterable[Request]) -> None:
        if (engine := self._engine) and not self._refusal:
            engine.abort(*requests)
            # If another thread has the engine, its step retires them.
            self._if_free(engine.sweep)

    def _chunks(self, request: Request) -> Iterable[Chunk]:
        while True:
            while not request.events:
                self._advance(unless=request.events)
            yield (chunk := _next_chunk(request))
            if chunk.completion:
                return

    def _advance(self, unless: Sized = ()) -> None:
        """Takes a step, or waits for the one that another thread is taking."""
        self.check_usable()
        if not self._if_free(lambda: self.engine.step()):
            with self._changed:
                if self._busy and not unless:
                    self._changed.wait()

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


def _next_chunk(request: Request) -> Chunk:
    if isinstance(event := request.events.popleft(), Exception):
        raise event
    return event


_drivers: weakref.WeakSet[BlockingDriver] = weakref.WeakSet()


def _after_fork() -> None:
    for driver in _drivers:
        driver.after_fork()


after_fork(_after_fork)
