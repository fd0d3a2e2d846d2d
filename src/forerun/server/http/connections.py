"""HTTP connections, and the limits that keep idle or slow ones from shutting others out."""

import asyncio
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from forerun.system.file_access import open_file_count, raise_file_limit

MAX_CONNECTIONS = 8192
_BACKLOG = 2048
_BODY_READ_BYTES = 256 << 10  # the size of a socket read within a body that is not chunked
_SMALL_READ_BYTES = 4 << 10  # the size of any other read
_SPARE_FILES = 64  # file descriptors reserved for workers and drafter swaps
_KEEP_ALIVE_SECONDS = 75
_WARNING_SECONDS = 60  # between warnings of failed connections

_log = logging.getLogger("forerun")


class HttpServer(uvicorn.Server):
    """A uvicorn server with a connection limit and timeouts for stalled clients."""

    def __init__(self, app: Any, stall_seconds: float, workers: int) -> None:
        self._warned_at = -float("inf")
        self.loop: Future[asyncio.AbstractEventLoop] = Future()  # for other threads
        self.after_requests: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)
        files = _files_for_connections(workers)
        # asyncio accepts this many connections per loop iteration, and dropping one takes four.
        accept_batch = min(max(files // 16, 1), 128)
        protocol = _limited_protocol(stall_seconds, min(files - 4 * accept_batch, MAX_CONNECTIONS))
        super().__init__(
            uvicorn.Config(
                app,
                http=protocol,
                ws="none",
                # Windows' default loop stops listening for good if a client resets too early.
                loop="asyncio:SelectorEventLoop",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,
                server_header=False,
                proxy_headers=False,  # a caller's cache scope needs the real address too
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                backlog=accept_batch,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.loop.set_result(asyncio.get_running_loop())
        asyncio.get_running_loop().set_exception_handler(self._handle_loop_error)
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self.after_requests()

    def _handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(error := context.get("exception"), OSError):
            loop.default_exception_handler(context)
        elif time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            _log.warning("a connection failed (%s); check ulimit -n", error.strerror)


def _files_for_connections(workers: int) -> int:
    limit = raise_file_limit(2 * MAX_CONNECTIONS)
    return max(limit - open_file_count() - workers - _SPARE_FILES, limit // 4)


def _limited_protocol(seconds: float, max_connections: int) -> type[asyncio.Protocol]:
    class LimitedProtocol(H11Protocol):
        """Drops a client that is slow to send its headers, or has stopped reading.

        Over the connection limit, drops the connection that has waited longest for a whole request.
        """

        _read_timer: asyncio.TimerHandle | None = None
        _write_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            transport.set_write_buffer_limits(0)  # any unsent byte starts the write timer
            super().connection_made(transport)
            connections.add(self)
            self._note_progress()
            if len(connections) > max_connections:
                next(iter(incomplete))._drop()

        def connection_lost(self, exc: Exception | None) -> None:
            self._forget()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._note_progress()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._note_progress(idle=not self.conn.trailing_data[0])

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch_writes(self.transport.get_write_buffer_size())

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._write_timer:
                self._write_timer.cancel()

        def _note_progress(self, idle: bool = False) -> None:
            if self not in connections:
                return
            state = self.conn.their_state
            # With one-byte HTTP chunks, parsing a read of asyncio's default size takes a second.
            in_plain_body = state is h11.SEND_BODY and b"transfer-encoding" not in dict(
                self.headers
            )
            self.transport.max_size = _BODY_READ_BYTES if in_plain_body else _SMALL_READ_BYTES  # type: ignore[attr-defined]
            # A route times out the body that it reads, and uvicorn closes idle connections.
            unread = state is h11.SEND_BODY and self.conn.our_state is h11.DONE
            if (state is h11.IDLE or unread) and not idle:
                self._read_timer = self._read_timer or self.loop.call_later(seconds, self._drop)
            elif self._read_timer:
                self._read_timer.cancel()
                self._read_timer = None
            if state is not h11.IDLE:  # a body that is still arriving moves to the back
                incomplete.pop(self, None)
            if state in (h11.IDLE, h11.SEND_BODY):
                incomplete[self] = None

        def _drop(self) -> None:
            self._forget()
            self.transport.abort()

        def _forget(self) -> None:
            connections.discard(self)
            incomplete.pop(self, None)
            for timer in filter(None, (self._read_timer, self._write_timer)):
                timer.cancel()

        def _watch_writes(self, unsent: int) -> None:
            self._write_timer = self.loop.call_later(seconds, self._check_writes, unsent)

        def _check_writes(self, unsent_before: int) -> None:
            unsent = self.transport.get_write_buffer_size()
            if 0 < unsent < unsent_before:
                self._watch_writes(unsent)
            elif unsent:
                self._drop()

    connections: set[LimitedProtocol] = set()
    incomplete: dict[LimitedProtocol, None] = {}  # awaiting a whole request, oldest first
    return LimitedProtocol
