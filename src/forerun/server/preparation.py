"""Prepares requests in worker processes, a few at a time, and for as long as their clients stay."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from forerun.chat.processor import ChatProcessor
from forerun.chat.query import Choice
from forerun.server.apis.api_errors import blame_on
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.exchange import Endpoint, Parsed, ParsedBody, ServedModel
from forerun.system.workers import Worker

_Result = TypeVar("_Result")

# The processor time for a body: to parse it, render its template and tokenize it.
PARSE_SECONDS, PARSE_SECONDS_A_MB = 2, 4
# Larger ones wait in queues of their own, so that they cannot hold up the usual kind.
LARGE_BODY, _LARGE_GRAMMAR = 256 << 10, 32 << 10
# How many are worked on at once: of the usual kind, and large ones.
_BODIES, _GRAMMARS = (4, 2), (2, 1)
# Beyond one for each place in the batch. Each takes a process, which is idle while it waits.
_SPARE_GRAMMARS = 8
_SAMPLE = b'{"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi"}'


class Preparation:
    """The event loop's side of the chat layer. Cancelling a call ends its worker."""

    def __init__(self, chat: ChatProcessor, max_running: int) -> None:
        self.chat = chat
        self._bodies = [asyncio.Semaphore(count) for count in _BODIES]
        self._grammars = [asyncio.Semaphore(count) for count in _GRAMMARS]
        self._live_grammars = asyncio.Semaphore(max_running + _SPARE_GRAMMARS)
        self._threads = ThreadPoolExecutor(sum(_BODIES + _GRAMMARS) + 2)
        self._idle: list[Worker] = []
        chat.workers.modules += {endpoint.parse.__module__ for endpoint in ENDPOINTS.values()}
        chat.workers.start()

    def warm_up(self, served: ServedModel) -> None:
        """Waits for the first worker, and pays for its first use."""
        _ = self.chat.structure.compiler, self.chat.tokenizer.control_spellings
        worker = self.chat.workers.fork("the body")
        for endpoint in ENDPOINTS.values():
            with contextlib.suppress(Exception):  # a real request will be told
                worker.call(endpoint.parse, _SAMPLE, served, seconds=PARSE_SECONDS)
        self._idle.append(worker)

    async def parse(self, endpoint: Endpoint, body: bytes, served: ServedModel) -> Parsed:
        size = len(body) + sum(stored.size for stored in (served.recalled or {}).values())
        large = size > LARGE_BODY
        seconds = PARSE_SECONDS + PARSE_SECONDS_A_MB * size / 2**20
        async with self._bodies[large]:
            worker = self._idle.pop() if self._idle and not large else None
            if not (worker and worker.usable):
                worker = await self._in_thread(self.chat.workers.fork, "the body")
            try:
                return await self._in_thread(
                    lambda: worker.call(endpoint.parse, body, served, seconds=seconds)
                )
            except asyncio.CancelledError:
                worker.close()
                raise
            finally:
                # One that has parsed a large body keeps much of the memory for it.
                if large or not worker.usable:
                    worker.close()
                else:
                    self._idle.append(worker)

    @contextlib.asynccontextmanager
    async def choices(self, parsed: ParsedBody) -> AsyncIterator[list[Choice]]:
        """Their grammar, if they have one, lasts as long as the block."""
        chat, query, grammar = self.chat, parsed.query, None
        async with contextlib.AsyncExitStack() as stack:
            if query.grammars:
                large = len(query.grammars[-1][1].text) > _LARGE_GRAMMAR
                async with self._grammars[large]:
                    await stack.enter_async_context(self._live_grammars)
                    worker = await self._in_thread(chat.workers.fork, "the grammar")
                    stack.callback(worker.close)
                    blame = blame_on(parsed.fields)
                    grammar = await self._in_thread(chat.compile, query, worker, blame)
            if len(query.prompts) * query.n == 1:  # quicker than waking a thread
                yield chat.choices(query, grammar)
            else:
                yield await self._in_thread(chat.choices, query, grammar)

    async def _in_thread(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))
