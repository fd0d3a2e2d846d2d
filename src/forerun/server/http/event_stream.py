"""A streamed reply with keep-alives: server-sent events, or lines of JSON."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from starlette.types import Send

# The headers wait this long while a grammar compiles, so that a bad grammar gets an error status.
_HEADER_DELAY_SECONDS = 2
KEEP_ALIVE_SECONDS = 5
KEEP_ALIVE_COMMENT = b": waiting\n\n"
EVENTS = b"text/event-stream; charset=utf-8"
JSON_LINES = b"application/x-ndjson"
_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back
]


def named_event(content: Mapping[str, Any]) -> bytes:
    """Encodes a server-sent event whose name is the content's `type`."""
    return (
        f"event: {content['type']}\ndata: {json.dumps(content, separators=(',', ':'))}\n\n".encode()
    )


class EventStream:
    """Sends events, and its `keep_alive` whenever it has been silent for a while, until closed."""

    def __init__(self, send: Send, content_type: bytes) -> None:
        self.begun = False
        self.keep_alive: Callable[[], bytes] = lambda: KEEP_ALIVE_COMMENT * (content_type == EVENTS)
        self.headers: Sequence[tuple[bytes, bytes]] = []  # they may change until `begun`
        self._content_type, self._send = content_type, send
        self._loop, self._lock = asyncio.get_running_loop(), asyncio.Lock()
        self._due = self._loop.time() + _HEADER_DELAY_SECONDS
        self._keep_alive_task = asyncio.create_task(self._send_keep_alives())

    async def write(self, events: bytes, last: bool = False) -> None:
        """Sends encoded events. The first call also sends the headers."""
        async with self._lock:
            if not self.begun:
                self.begun = True
                start = {
                    "type": "http.response.start",
                    "status": 200,
                    "headers": [(b"content-type", self._content_type), *_HEADERS, *self.headers],
                }
                await self._send(start)
            if last:
                self.close()
            if events or last:
                body = {"type": "http.response.body", "body": events, "more_body": not last}
                await self._send(body)
            self._due = self._loop.time() + KEEP_ALIVE_SECONDS

    def close(self) -> None:
        self._keep_alive_task.cancel()

    async def _send_keep_alives(self) -> None:
        while True:
            await asyncio.sleep(self._due - self._loop.time())
            if self._loop.time() >= self._due:
                await self.write(self.keep_alive())
