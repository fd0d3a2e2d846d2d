"""Runs one order and sends its answer, whole or as a stream, for as long as the client stays."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.engine.async_driver import AsyncDriver
from forerun.server.api_errors import api_error_for, json_response
from forerun.server.metrics import Metrics
from forerun.server.openai.bodies import ChatBody
from forerun.server.openai.choices import Json
from forerun.server.openai.completions import Order

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]


def _event(content: Json) -> bytes:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n".encode()


def last_event(content: Json | None) -> bytes:
    return (_event(content) if content else b"") + b"data: [DONE]\n\n"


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
    def __init__(self, order: Order, model: str, driver: AsyncDriver, metrics: Metrics) -> None:
        super().__init__()
        self._order, self._driver, self._metrics = order, driver, metrics
        chat = isinstance(order.body, ChatBody)
        kind = "chat.completion.chunk" if order.body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        requests = self._order.requests
        try:
            with self._driver.running(requests) as news, self._metrics.watching(requests):
                if self._order.body.stream:
                    await self._stream(news, send)
                    return
                async for _ in self._rounds(news):
                    pass
            choices = [{"index": i, **c.whole()} for i, c in enumerate(self._order.choices)]
            response = json_response(self._head | {"choices": choices, "usage": self._usage()})
        except Exception as error:
            response = api_error_for(error).response()
        await response(scope, receive, send)

    async def _stream(self, news: asyncio.Event, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        with_usage = self._order.body.stream_options.include_usage
        head = self._head | ({"usage": None} if with_usage else {})
        try:
            async for pieces in self._rounds(news):
                # One write for a whole round, since each takes a core from the engine.
                events = b"".join(_event(head | {"choices": [piece]}) for piece in pieces)
                await send({"type": "http.response.body", "body": events, "more_body": True})
            last = head | {"choices": [], "usage": self._usage()} if with_usage else None
        except Exception as error:
            last = api_error_for(error).body
        await send({"type": "http.response.body", "body": last_event(last)})

    async def _rounds(self, news: asyncio.Event) -> AsyncIterator[list[Json]]:
        unfinished = len(self._order.choices)
        while unfinished:
            await news.wait()
            news.clear()
            pieces: list[Json] = []
            for index, choice in enumerate(self._order.choices):
                while choice.request.events:
                    chunk = choice.request.events.popleft()
                    if isinstance(chunk, Exception):
                        raise chunk
                    self._metrics.note(choice.request, chunk, first=not choice.completion_tokens)
                    origin = (
                        {"origin": chunk.origin} if self._order.body.speculation.origins else {}
                    )
                    pieces += [{"index": index, **one, **origin} for one in choice.pieces(chunk)]
                    unfinished -= chunk.completion is not None
            if pieces:
                yield pieces

    def _usage(self) -> Json:
        requests = self._order.requests
        prompts = [request.stats for request in requests[:: self._order.body.n]]
        read = sum(stats.prompt_tokens for stats in prompts)
        written = sum(choice.completion_tokens for choice in self._order.choices)
        accepted = sum(request.counts.predicted_well for request in requests)
        rejected = sum(request.counts.predicted for request in requests) - accepted
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }
