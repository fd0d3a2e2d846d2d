"""Parses requests and compiles their grammars in worker processes, a few at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.chat.templates.template_sandbox import stop_worker
from forerun.server.apis.api_errors import blame_on
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.wire_format import Endpoint, Parsed, ParsedBody, ServedModel
from forerun.system.workers.worker import Imports, Worker, Workers

_Result = TypeVar("_Result")

# The CPU time limit for parsing a body, rendering its template and tokenizing it.
PARSE_SECONDS = 2
PARSE_SECONDS_PER_MB = 4  # added for each MB of the body
# Larger bodies and grammars wait in queues of their own, so that they cannot hold up small ones.
LARGE_BODY_BYTES = 256 << 10
_LARGE_GRAMMAR_CHARS = 32 << 10
_MAX_PARSING = (4, 2)  # bodies parsed at once: (small, large)
_MAX_COMPILING = (2, 1)  # grammars compiled at once: (small, large)
# Live grammars allowed beyond `max_running`. Each holds a process, idle while its request waits.
_SPARE_GRAMMARS = 8
_SAMPLE_BODY = b'{"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi"}'


def new_workers() -> Workers:
    """Starts the workers' first process, which needs no model yet to import the wire formats."""
    workers = Workers()
    workers.preload(Imports({endpoint.parse.__module__ for endpoint in ENDPOINTS.values()}))
    return workers


class Preparation:
    """Calls the chat layer in workers for the event loop. Cancelling a call ends its worker."""

    def __init__(self, chat: ChatProcessor, max_running: int, workers: Workers) -> None:
        self.chat = chat
        self._parse_slots = [asyncio.Semaphore(count) for count in _MAX_PARSING]
        self._compile_slots = [asyncio.Semaphore(count) for count in _MAX_COMPILING]
        self._live_grammars = asyncio.Semaphore(max_running + _SPARE_GRAMMARS)
        self._threads = ThreadPoolExecutor(sum(_MAX_PARSING + _MAX_COMPILING) + 2)
        self._idle_workers: list[Worker] = []
        self._workers = workers
        workers.preload(chat)

    def warm_up(self, served: ServedModel, for_grammars: bool) -> None:
        """Makes a worker and parses a sample body, so the first request does not pay for it."""
        _ = self.chat.tokenizer.control_spellings
        worker = self._workers.new("the body", for_grammars)
        for endpoint in ENDPOINTS.values():
            with contextlib.suppress(Exception):  # a real request will report the error
                worker.call(endpoint.parse, _SAMPLE_BODY, served, seconds=PARSE_SECONDS)
        self._idle_workers[:] = [worker]
        stop_worker()  # from now on, templates are rendered by the workers for bodies

    async def parse(self, endpoint: Endpoint, body: bytes, served: ServedModel) -> Parsed:
        size = len(body) + sum(stored.size for stored in (served.recalled or {}).values())
        large = size > LARGE_BODY_BYTES
        seconds = PARSE_SECONDS + PARSE_SECONDS_PER_MB * size / 2**20
        async with self._parse_slots[large]:
            worker = self._idle_workers.pop() if self._idle_workers and not large else None
            if not (worker and worker.usable):
                worker = await self._in_thread(self._workers.new, "the body")
            try:
                return await self._in_thread(
                    lambda: worker.call(endpoint.parse, body, served, seconds=seconds)
                )
            except asyncio.CancelledError:
                worker.close()
                raise
            finally:
                # A worker that has parsed a large body would keep much of that memory.
                if large or not worker.usable:
                    worker.close()
                else:
                    self._idle_workers.append(worker)

    @contextlib.asynccontextmanager
    async def choices(self, parsed: ParsedBody) -> AsyncIterator[list[Choice]]:
        """Yields the query's choices. Their grammar's worker lives until the context exits."""
        chat, query, grammar = self.chat, parsed.query, None
        async with contextlib.AsyncExitStack() as stack:
            if query.grammars:
                large = len(query.grammars[-1][1].text) > _LARGE_GRAMMAR_CHARS
                async with self._compile_slots[large]:
                    await stack.enter_async_context(self._live_grammars)
                    worker = await self._in_thread(
                        lambda: self._workers.new("the grammar", warm=True, lasting=True)
                    )
                    stack.callback(worker.close)
                    blame = blame_on(parsed.fields)
                    grammar = await self._in_thread(chat.compile, query, worker, blame)
            if len(query.prompts) * query.n == 1:  # quicker than waking a thread
                yield chat.choices(query, grammar)
            else:
                yield await self._in_thread(chat.choices, query, grammar)

    async def _in_thread(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))
