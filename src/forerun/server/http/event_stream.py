"""A response of server-sent events that is never silent for long."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.types import Send

# While a grammar compiles, the headers wait so long, since its refusal deserves a status.
_HEADERS_SECONDS = 2
KEEP_ALIVE_SECONDS = 5
COMMENT = b": waiting\n\n"
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]


def named_event(content: Mapping[str, Any]) -> bytes:
    """An event that is named for its content's type."""
    return (
        f"event: {content['type']}\ndata: {json.dumps(content, separators=(',', ':'))}\n\n".encode()
    )


class EventStream:
    """Until it is closed, it sends its `filler` whenever it has had nothing to say for a while."""

    def __init__(self, send: Send, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self.begun = False
        self.filler: Callable[[], bytes] = lambda: COMMENT
        self.headers, self._send = headers, send  # they may change until it has begun
        self._loop, self._turn = asyncio.get_running_loop(), asyncio.Lock()
        self._due = self._loop.time() + _HEADERS_SECONDS
        self._keeper = asyncio.create_task(self._keep_alive())

    async def write(self, events: bytes, last: bool = False) -> None:
        """The first call sends the headers."""
        async with self._turn:
            if not self.begun:
                self.begun = True
                start = {
                    "type": "http.response.start",
                    "status": 200,
                    "headers": [*_HEADERS, *self.headers],
                }
                await self._send(start)
            if last:
                self.close()
            if events or last:
                body = {"type": "http.response.body", "body": events, "more_body": not last}
                await self._send(body)
            self._due = self._loop.time() + KEEP_ALIVE_SECONDS

    def close(self) -> None:
        self._keeper.cancel()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self._due - self._loop.time())
            if self._loop.time() >= self._due:
                await self.write(self.filler())
