"""Reads the bodies of requests, within limits on each one and on all together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from forerun.server.apis.api_errors import ApiError
from forerun.utils.sizes import format_size

_SMALL_BODY = 64 << 10  # one of these is always taken
_LARGEST_BODIES = 16  # as many bytes as these are held at once


class BodyReader:
    """Counts the bytes of all the bodies that are arriving or waiting to be answered."""

    def __init__(self, max_body: int, stall_seconds: float) -> None:
        self._max_body, self._stall_seconds = max_body, stall_seconds
        self._most_held, self._held = _LARGEST_BODIES * max(max_body, 16 << 20), 0

    @contextlib.asynccontextmanager
    async def reading(self, request: Request, limit: int | None = None) -> AsyncIterator[bytes]:
        """The body counts until the block ends."""
        parts: list[bytes] = []
        size, most = 0, min(limit or self._max_body, self._max_body)
        try:
            self._check(int(request.headers.get("content-length", 0)), most, held=0)
            stream = request.stream()
            while part := await self._next(stream):
                parts.append(part)
                size += len(part)
                self._held += len(part)
                self._check(size, most, self._held)
            parts[:] = [b"".join(parts)]
            yield parts[0]
        finally:
            self._held -= size

    async def _next(self, stream: AsyncIterator[bytes]) -> bytes:
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await anext(stream, b"")
        except (TimeoutError, ClientDisconnect):
            raise ApiError(
                408, "the body stopped arriving", headers={"Connection": "close"}
            ) from None

    def _check(self, size: int, most: int, held: int) -> None:
        if size > most:
            fix = "send less" + ", or raise --max-body" * (most == self._max_body)
            raise ApiError(413, f"the body is larger than the limit of {format_size(most)}; {fix}")
        if held > self._most_held and size > _SMALL_BODY:
            raise ApiError(
                429,
                f"large bodies have reached their limit of {format_size(self._most_held)} "
                "together; try again shortly",
                code="queue_full",
                headers={"Retry-After": "2"},
            )
