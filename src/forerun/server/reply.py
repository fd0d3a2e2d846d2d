"""Takes one request from its body to its reply, whole or as a stream, while the client stays."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.engine.async_driver import AsyncDriver
from forerun.engine.request import Request
from forerun.server.apis.api_errors import api_error_for
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.exchange import Exchange, ParsedBody, Recall, ServedModel
from forerun.server.apis.response_store import ResponseStore
from forerun.server.http.event_stream import EventStream
from forerun.server.http.refusals import log_refusal, refusal
from forerun.server.metrics import Metrics
from forerun.server.preparation import Preparation

IGNORED_HEADER = "X-Forerun-Ignored"
# After so much, there is a pause, in which others have the event loop and the interpreter.
_PART_BYTES, _PAUSE_SECONDS = 256 << 10, 0.01
# The logprobs of a prompt take a while to write, so from so many on a thread does it.
_MANY_LOGPROBS = 256
_PROGRESS_SECONDS = 0.5

_log = logging.getLogger("forerun")
_Headers = Sequence[tuple[bytes, bytes]]


class CancellableResponse(Response):
    """A response that is given up as soon as its client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        # The server reports a disconnection also once the response is complete.
        generator = asyncio.create_task(self._answer(scope, receive, send))
        try:
            await client_leaves()
        finally:
            generator.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class EngineParts(NamedTuple):
    """What all the replies of one engine share."""

    preparation: Preparation
    driver: AsyncDriver
    metrics: Metrics
    store: ResponseStore


class Reply(CancellableResponse):
    """The response that this process's own engine gives to a body."""

    def __init__(self, path: str, body: bytes, served: ServedModel, parts: EngineParts) -> None:
        super().__init__()
        self._path, self._endpoint, self._body, self._served = path, ENDPOINTS[path], body, served
        self._preparation, self._driver, self._metrics, self._store = parts
        self._stream: EventStream | None = None
        self._stream_error = self._endpoint.stream_error
        self._ignored: list[str] = []
        self._notice: _Headers = []

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._driver.holding(1):
                parsed = await self._parse(self._served)
            if isinstance(parsed, bytes):
                await _send_whole(iter([parsed]), [], send)
                return
            if parsed.streams:
                self._stream = EventStream(send, [])
            self._ignore(parsed.ignored)
            for _, grammar in parsed.query.grammars[-1:]:
                self._ignore(grammar.relaxed)
            exchange = await self._run(parsed)
            if stored := exchange.to_store():
                self._store.add(stored)
            if self._stream:
                await self._stream.write(exchange.stream_end(), last=True)
            else:
                await _send_whole(exchange.whole(), self._notice, send)
        except Exception as error:
            failure = api_error_for(error)
            if self._stream and self._stream.begun:
                log_refusal(self._path, failure)
                await self._stream.write(self._stream_error(failure), last=True)
            else:
                await refusal(self._path, failure)(scope, receive, send)
        finally:
            if self._stream:
                self._stream.close()

    def _ignore(self, names: Sequence[str]) -> None:
        """Tells the log and the client of what the request has asked for in vain."""
        if new := [name for name in dict.fromkeys(names) if name not in self._ignored]:
            _log.warning(
                "a request asked for what Forerun lacks, which is ignored: %s", ", ".join(new)
            )
            self._ignored += new
            self._notice = [(IGNORED_HEADER.lower().encode(), ", ".join(self._ignored).encode())]
            if self._stream:
                self._stream.headers = self._notice

    async def _parse(self, served: ServedModel) -> ParsedBody | bytes:
        parsed = await self._preparation.parse(self._endpoint, self._body, served)
        if isinstance(parsed, Recall):
            recalled = {
                id: stored if id == parsed.with_history else stored._replace(history=b"")
                for id, stored in self._store.recall(parsed.ids).items()
            }
            return await self._parse(served._replace(recalled=recalled))
        return parsed

    async def _run(self, parsed: ParsedBody) -> Exchange:
        async with contextlib.AsyncExitStack() as stack:
            with self._driver.holding(len(parsed.query.prompts) * parsed.query.n):
                choices = await stack.enter_async_context(self._preparation.choices(parsed))
            if grammar := choices[0].request.grammar:
                self._ignore(grammar.relaxed)
            exchange = parsed.exchange(self._preparation.chat, choices)
            requests = [choice.request for choice in choices]
            for request in requests:
                request.sequence.uses_disk = self._served.uses_disk
            news = stack.enter_context(self._driver.running(requests))
            stack.enter_context(self._metrics.watching(requests))
            if self._stream:
                self._stream.filler, self._stream_error = exchange.keep_alive, exchange.stream_error
                await self._stream.write(exchange.stream_start())
                if parsed.shows_progress:
                    await _report_progress(self._stream, requests[0], exchange, news)
            # One write for a whole round, since each takes a core from the engine.
            async for events in self._rounds(requests, exchange, news):
                if self._stream:
                    await self._stream.write(events)
        return exchange

    async def _rounds(
        self, requests: Sequence[Request], exchange: Exchange, news: asyncio.Event
    ) -> AsyncIterator[bytes]:
        unfinished, begun = len(requests), set[int]()
        while unfinished:
            await news.wait()
            news.clear()
            events = bytearray()
            for index, request in enumerate(requests):
                while request.events:
                    chunk = request.events.popleft()
                    if isinstance(chunk, Exception):
                        raise chunk
                    self._metrics.note(request, chunk, first := index not in begun)
                    begun.add(index)
                    if first and len(request.prompt_logprobs) >= _MANY_LOGPROBS:
                        events += await asyncio.to_thread(exchange.push, index, chunk)
                    else:
                        events += exchange.push(index, chunk)
                    unfinished -= chunk.completion is not None
                    if len(events) > _PART_BYTES:
                        yield bytes(events)
                        events.clear()
                        await asyncio.sleep(_PAUSE_SECONDS)
            if events:
                yield bytes(events)


async def _report_progress(
    stream: EventStream, request: Request, exchange: Exchange, news: asyncio.Event
) -> None:
    """Of the first prompt, until there are tokens to send."""
    reported = None
    while True:
        is_last, progress = news.is_set(), request.progress
        if progress.processed != reported:
            reported = progress.processed
            await stream.write(exchange.progress(0, progress))
        if is_last:
            return
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(news.wait(), _PROGRESS_SECONDS)


async def _send_whole(parts: Iterator[bytes], headers: _Headers, send: Send) -> None:
    """A large one goes a part at a time, and is never in memory whole."""
    start = {"type": "http.response.start", "status": 200}
    headers, body, begun = [(b"content-type", b"application/json"), *headers], bytearray(), False
    for part in parts:
        body += part
        if len(body) > _PART_BYTES:
            if not begun:
                await send(start | {"headers": headers})
            await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
            body, begun = bytearray(), True
            await asyncio.sleep(_PAUSE_SECONDS)
    if not begun:
        await send(start | {"headers": [*headers, (b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": bytes(body)})
