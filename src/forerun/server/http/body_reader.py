"""Reads request bodies, within limits on each body's size and on their total."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect, Request

from forerun.server.apis.api_errors import ApiError
from forerun.utils.sizes import format_size

_SMALL_BODY_BYTES = 64 << 10  # bodies up to this size are exempt from the total limit
_MAX_HELD_BODIES = 16  # the total limit, in bodies of the maximum size


class BodyReader:
    """Counts the bytes of all the bodies that are arriving or waiting to be answered."""

    def __init__(self, max_body: int, stall_seconds: float) -> None:
        self._max_body, self._stall_seconds = max_body, stall_seconds
        self._max_held, self._held = _MAX_HELD_BODIES * max(max_body, 16 << 20), 0

    @contextlib.asynccontextmanager
    async def reading(self, request: Request, limit: int | None = None) -> AsyncIterator[bytes]:
        """Yields the body, which counts towards the total limit until the context exits."""
        parts: list[bytes] = []
        size, max_size = 0, min(limit or self._max_body, self._max_body)
        try:
            self._check(int(request.headers.get("content-length", 0)), max_size, held=0)
            stream = request.stream()
            while part := await self._next_part(stream):
                parts.append(part)
                size += len(part)
                self._held += len(part)
                self._check(size, max_size, self._held)
            parts[:] = [b"".join(parts)]
            yield parts[0]
        finally:
            self._held -= size

    async def _next_part(self, stream: AsyncIterator[bytes]) -> bytes:
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await anext(stream, b"")
        except (TimeoutError, ClientDisconnect):
            raise ApiError(
                408, "the body stopped arriving", headers={"Connection": "close"}
            ) from None

    def _check(self, size: int, max_size: int, held: int) -> None:
        if size > max_size:
            fix = "send less" + ", or raise --max-body" * (max_size == self._max_body)
            raise ApiError(
                413, f"the body is larger than the limit of {format_size(max_size)}; {fix}"
            )
        if held > self._max_held and size > _SMALL_BODY_BYTES:
            raise ApiError(
                429,
                f"large bodies have reached their limit of {format_size(self._max_held)} "
                "together; try again shortly",
                code="queue_full",
                headers={"Retry-After": "2"},
            )
