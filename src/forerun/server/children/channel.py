"""Calls in both directions between the server and one of its children."""

import asyncio
import contextlib
import itertools
import pickle
import struct
from typing import Any

from forerun.errors import ForerunError
from forerun.server.apis.api_errors import ApiError, api_error_for

_LENGTH = struct.Struct("Q")


class Channel:
    """One end of a connection. The other end calls the coroutine methods of `handler`.

    Calls start in the order in which they were made, and cancelling one cancels it at the other
    end. Only objects of our own making are pickled.
    """

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handler: object
    ) -> None:
        self._reader, self._writer, self._handler = reader, writer, handler
        self._numbers = itertools.count()
        self._outgoing: dict[int, asyncio.Future[Any]] = {}
        self._incoming: dict[int, asyncio.Task[None]] = {}
        self.closed = asyncio.create_task(self._receive())

    async def call(self, method: str, *arguments: object) -> Any:
        if self.closed.done():
            raise _lost()
        number = next(self._numbers)
        self._outgoing[number] = result = asyncio.get_running_loop().create_future()
        self._send("call", number, (method, arguments, True))
        try:
            return await result
        finally:
            if self._outgoing.pop(number, None):
                self._send("cancel", number, None)

    def notify(self, method: str, *arguments: object) -> None:
        """Starts a call that gets no reply."""
        self._send("call", next(self._numbers), (method, arguments, False))

    def close(self) -> None:
        self._writer.close()

    def _send(self, *frame: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(frame)
            self._writer.write(_LENGTH.pack(len(data)) + data)

    async def _receive(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                [size] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
                self._dispatch(*pickle.loads(await self._reader.readexactly(size)))
        self.close()
        for task in self._incoming.values():
            task.cancel()
        for number in list(self._outgoing):
            self._dispatch("error", number, _lost())

    def _dispatch(self, kind: str, number: int, content: Any) -> None:
        if kind == "call":
            task = self._incoming[number] = asyncio.create_task(self._answer(number, *content))
            task.add_done_callback(lambda _: self._incoming.pop(number))
        elif kind == "cancel":
            if number in self._incoming:
                self._incoming[number].cancel()
        elif (result := self._outgoing.pop(number, None)) and not result.done():
            result.set_exception(content) if kind == "error" else result.set_result(content)

    async def _answer(self, number: int, method: str, arguments: Any, replies: bool) -> None:
        try:
            kind, content = "result", await getattr(self._handler, method)(*arguments)
        except Exception as error:
            kind, content = (
                "error",
                error if isinstance(error, ForerunError) else api_error_for(error),
            )
        if replies:
            self._send(kind, number, content)


def _lost() -> ApiError:
    return ApiError(
        503,
        "the model's process has stopped; send the request again, which starts a new one",
        code="model_lost",
        headers={"Retry-After": "1"},
    )
