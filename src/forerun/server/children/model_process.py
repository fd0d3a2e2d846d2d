"""The program of a child: it waits to be given a model, and then serves that one."""

import asyncio
import gc
import importlib
import logging
import os
import queue
import socket
import threading
import warnings
from collections.abc import Iterable
from typing import Any

from starlette.types import Message

from forerun.chat.templates.template_sandbox import start_worker
from forerun.config import EngineConfig
from forerun.kv.disk.write_behind import finish_writing
from forerun.runtime.loaders.base import TargetLoader
from forerun.runtime.memory_plan import Demand
from forerun.server.apis.response_store import StoredResponse
from forerun.server.children.channel import Channel
from forerun.server.http.scopes import Caller
from forerun.server.preparation import new_workers
from forerun.server.server_config import ServerConfig
from forerun.server.service import InChild, LocalService
from forerun.system.processes import parent_socket
from forerun.system.standard_streams import set_up_output
from forerun.utils import progress
from forerun.utils.deferred import DeferredCall
from forerun.weights.hub import hub_client

# After sending this much of a reply, wait until the client has taken it.
_WINDOW_BYTES = 64 << 10


class ModelProcess:
    """What the server may call in a child. The main thread loads the model and steps its engine."""

    def __init__(self) -> None:
        self.main_thread: queue.SimpleQueue[DeferredCall] = queue.SimpleQueue()
        self._service: LocalService
        self._workers = new_workers()
        start_worker()

    async def serve(self, connection: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = Channel(*await asyncio.open_connection(sock=connection), self)
        await self._channel.closed
        if hasattr(self, "_service"):
            self._service.stop_learning()
        finish_writing()
        os._exit(0)

    async def load(self, config: EngineConfig, options: ServerConfig) -> tuple[dict[str, Any], str]:
        def load() -> None:
            with hub_client.offline():  # a request must never cause a download
                child = InChild(_ServersStore(self._channel), self._make_room, self._workers)
                self._service = LocalService(config, options, child)
            gc.freeze()

        logging.getLogger("forerun").setLevel(options.log_level)
        self.main_thread.put(loading := DeferredCall(load))
        await asyncio.wrap_future(loading.done)
        self.main_thread.put(DeferredCall(self._run))
        return self._service.card, self._service.description

    async def loaded_share(self) -> float:
        return progress.latest_fraction

    async def answer(self, number: int, path: str, body: bytes, caller: Caller) -> None:
        unconfirmed = 0

        async def send(message: Message) -> None:
            nonlocal unconfirmed
            unconfirmed += len(message.get("body", b""))
            if unconfirmed < _WINDOW_BYTES and ("status" in message or message.get("more_body")):
                self._channel.notify("deliver", number, message)
            else:
                unconfirmed = 0
                await self._channel.call("deliver", number, message)

        await self._service.reply(path, body, caller).send_to(send)

    async def set_busy(self, busy: bool) -> None:
        self._service.set_busy(busy)

    async def service(self, method: str, *arguments: object) -> Any:
        return await getattr(self._service, method)(*arguments)

    def _run(self) -> None:
        try:
            self._service.run()
        finally:
            os._exit(1)  # so that the server starts another, and no request waits for ever

    def _make_room(self, target: TargetLoader, demand: Demand) -> int | None:
        while True:
            asked = self._channel.call("make_room", demand, target.free_memory(), target.on_gpu)
            has_freed, limit = asyncio.run_coroutine_threadsafe(asked, self._loop).result()
            if not has_freed:
                return int(limit) if limit else None


class _ServersStore:
    """The server's stored responses, which outlive this process and are shared among models."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def add(self, stored: StoredResponse) -> None:
        self._channel.notify("store", stored)

    async def fetch(self, ids: Iterable[str]) -> dict[str, StoredResponse]:
        return dict(await self._channel.call("fetch", list(ids)))


def main() -> None:
    set_up_output()
    logging.getLogger("forerun").handlers = [progress.NoticeHandler()]
    warnings.showwarning = lambda message, *_, **__: progress.say(str(message))
    process = ModelProcess()
    threading.Thread(target=asyncio.run, args=[process.serve(parent_socket())], daemon=True).start()
    importlib.import_module("huggingface_hub.file_download")  # slow, and every load needs it
    while True:
        process.main_thread.get().do()


if __name__ == "__main__":
    main()
