"""The server's end of one child process."""

import asyncio
import itertools
import subprocess
from collections.abc import Awaitable, Callable
from typing import IO, Any, cast

from starlette.types import Message, Send

from forerun.errors import ResourceError
from forerun.runtime.memory_plan import Demand
from forerun.server.apis.response_store import ResponseStore, StoredResponse
from forerun.server.children.channel import Channel
from forerun.server.http.scopes import Caller
from forerun.system.processes import start_module

_STOP_SECONDS = 60  # for writing its prompts to the disk cache


class Child:
    """A child process. Its coroutine methods from `deliver` on are those that the child calls."""

    channel: Channel
    on_demand: Callable[[Demand, int, bool], Awaitable[tuple[bool, int | None]]]

    def __init__(self, responses: ResponseStore) -> None:
        self._responses = responses
        self._numbers = itertools.count()
        self._replies: dict[int, tuple[Send, asyncio.Lock]] = {}

    async def start(self) -> "Child":
        try:
            self._process, connection = start_module("forerun.server.children.model_process", {})
        except OSError as error:
            raise ResourceError(
                f"no process could be started ({error}); free some memory"
            ) from None
        cast(IO[bytes], self._process.stdin).close()
        self.channel = Channel(*await asyncio.open_connection(sock=connection), self)
        return self

    async def stop(self) -> int:
        """Waits until the process has ended and its memory is free. Returns its exit code."""
        self.channel.close()
        try:
            return await asyncio.to_thread(self._wait)
        finally:
            await self.channel.closed

    async def answer(self, path: str, body: bytes, caller: Caller, send: Send) -> None:
        self._replies[number := next(self._numbers)] = send, asyncio.Lock()
        try:
            await self.channel.call("answer", number, path, body, caller)
        finally:
            del self._replies[number]

    async def deliver(self, number: int, message: Message) -> None:
        if number in self._replies:
            send, in_order = self._replies[number]
            async with in_order:
                await send(message)

    async def make_room(self, *demand: Any) -> tuple[bool, int | None]:
        return await self.on_demand(*demand)

    async def store(self, stored: StoredResponse) -> None:
        self._responses.add(stored)

    async def fetch(self, ids: list[str]) -> dict[str, StoredResponse]:
        return self._responses.recall(ids)

    def _wait(self) -> int:
        try:
            return self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()
