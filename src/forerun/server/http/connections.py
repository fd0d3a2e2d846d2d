"""HTTP connections, and the limits that keep idle or slow ones from shutting others out."""

import asyncio
import logging
import socket
import time
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from forerun.system.file_access import open_file_count, raise_file_limit

MOST_CONNECTIONS = 8192
_BACKLOG = 2048
_PLAIN_READ, _SMALL_READ = 256 << 10, 4 << 10
_SPARE_FILES = 64  # for workers and swaps
_KEEP_ALIVE_SECONDS = 75
_COMPLAINT_SECONDS = 60

_log = logging.getLogger("forerun")


class HttpServer(uvicorn.Server):
    """uvicorn, with those limits."""

    def __init__(self, app: Any, stall_seconds: float, workers: int) -> None:
        self._complained = -float("inf")
        files = _files_for_connections(workers)
        # asyncio accepts so many in a turn of its loop, and four turns pass before any is dropped.
        at_once = min(max(files // 16, 1), 128)
        protocol = _impatient_protocol(stall_seconds, min(files - 4 * at_once, MOST_CONNECTIONS))
        super().__init__(
            uvicorn.Config(
                app,
                http=protocol,
                ws="none",
                loop="asyncio",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,
                server_header=False,
                proxy_headers=False,  # a scope needs the real address too
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                backlog=at_once,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._complain)
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(_BACKLOG)

    def _complain(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(error := context.get("exception"), OSError):
            loop.default_exception_handler(context)
        elif time.monotonic() > self._complained + _COMPLAINT_SECONDS:
            self._complained = time.monotonic()
            _log.warning("a connection failed (%s); check ulimit -n", error.strerror)


def _files_for_connections(workers: int) -> int:
    limit = raise_file_limit(2 * MOST_CONNECTIONS)
    return max(limit - open_file_count() - workers - _SPARE_FILES, limit // 4)


def _impatient_protocol(seconds: float, most: int) -> type[asyncio.Protocol]:
    class Impatient(H11Protocol):
        """Cuts off a client that dawdles over its headers, or has stopped reading.

        With too many connections, it drops the one that has gone longest without a whole request.
        """

        _reading: asyncio.TimerHandle | None = None
        _writing: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            transport.set_write_buffer_limits(0)  # any byte that has to wait starts the clock
            super().connection_made(transport)
            everyone.add(self)
            self._note_progress()
            if len(everyone) > most:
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
            self._watch(self.transport.get_write_buffer_size())

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._writing:
                self._writing.cancel()

        def _note_progress(self, idle: bool = False) -> None:
            if self not in everyone:
                return
            state = self.conn.their_state
            # A body in chunks of one byte takes a second for each read of asyncio's usual size.
            is_plain = state is h11.SEND_BODY and b"transfer-encoding" not in dict(self.headers)
            self.transport.max_size = _PLAIN_READ if is_plain else _SMALL_READ  # type: ignore[attr-defined]
            # A body that a route reads has that route's limit, and uvicorn ends an idle connection.
            unread = state is h11.SEND_BODY and self.conn.our_state is h11.DONE
            if (state is h11.IDLE or unread) and not idle:
                self._reading = self._reading or self.loop.call_later(seconds, self._drop)
            elif self._reading:
                self._reading.cancel()
                self._reading = None
            if state is not h11.IDLE:  # a body that still arrives goes to the back
                incomplete.pop(self, None)
            if state in (h11.IDLE, h11.SEND_BODY):
                incomplete[self] = None

        def _drop(self) -> None:
            self._forget()
            self.transport.abort()

        def _forget(self) -> None:
            everyone.discard(self)
            incomplete.pop(self, None)
            for timer in filter(None, (self._reading, self._writing)):
                timer.cancel()

        def _watch(self, unsent: int) -> None:
            self._writing = self.loop.call_later(seconds, self._check, unsent)

        def _check(self, unsent_before: int) -> None:
            unsent = self.transport.get_write_buffer_size()
            if 0 < unsent < unsent_before:
                self._watch(unsent)
            elif unsent:
                self._drop()

    everyone: set[Impatient] = set()
    incomplete: dict[Impatient, None] = {}  # those without a whole request, longest first
    return Impatient
