"""Runs an exchange and sends its answer, whole or as a stream, while the client stays."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.engine.async_driver import AsyncDriver
from forerun.server.api_errors import api_error_for, json_response
from forerun.server.exchange import Endpoint, Exchange
from forerun.server.metrics import Metrics

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]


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


class Reply(CancellableResponse):
    """The response that this process's own engine gives to an exchange."""

    def __init__(
        self, exchange: Exchange, endpoint: Endpoint, driver: AsyncDriver, metrics: Metrics
    ) -> None:
        super().__init__()
        self._exchange, self._endpoint = exchange, endpoint
        self._driver, self._metrics = driver, metrics

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        requests = self._exchange.requests
        try:
            with self._driver.running(requests) as news, self._metrics.watching(requests):
                if self._exchange.streams:
                    await self._stream(news, send)
                    return
                async for _ in self._rounds(news):
                    pass
            response = json_response(self._exchange.whole())
        except Exception as error:
            response = api_error_for(error).response()
        await response(scope, receive, send)

    async def _stream(self, news: asyncio.Event, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            # One write for a whole round, since each takes a core from the engine.
            async for events in self._rounds(news):
                await send({"type": "http.response.body", "body": events, "more_body": True})
            last = self._exchange.stream_end()
        except Exception as error:
            last = self._endpoint.stream_error(api_error_for(error))
        await send({"type": "http.response.body", "body": last})

    async def _rounds(self, news: asyncio.Event) -> AsyncIterator[bytes]:
        requests = self._exchange.requests
        unfinished, begun = len(requests), set[int]()
        while unfinished:
            await news.wait()
            news.clear()
            events = []
            for index, request in enumerate(requests):
                while request.events:
                    chunk = request.events.popleft()
                    if isinstance(chunk, Exception):
                        raise chunk
                    self._metrics.note(request, chunk, first=index not in begun)
                    begun.add(index)
                    events.append(self._exchange.push(index, chunk))
                    unfinished -= chunk.completion is not None
            if any(events):
                yield b"".join(events)
