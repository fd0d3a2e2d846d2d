"""A Ray replica: one engine, whose replies go back as ASGI messages."""

import asyncio
import dataclasses
import ipaddress
import logging
import os
import threading
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import ray
from prometheus_client.core import Metric
from ray import serve
from starlette.types import Message

from forerun.config import DrafterSpecs, EngineConfig
from forerun.errors import ForerunError
from forerun.kv.disk.write_behind import finish_writing
from forerun.runtime.catalogue import ModelInfo
from forerun.server.apis.api_errors import ApiError
from forerun.server.http.scopes import Caller
from forerun.server.replicas.cluster import keep_replica_to_loopback
from forerun.server.server_config import ServerConfig
from forerun.server.service import LocalService
from forerun.utils.progress import NoticeHandler

# Wraps an error message, so that it can be extracted from Ray's traceback.
ERROR_MARKER = "<forerun>{}</forerun>"

_MAX_QUEUED_MESSAGES = 16  # so that a large reply is not built all at once

_log = logging.getLogger("forerun")


class DrafterVersion(NamedTuple):
    """The drafters that every replica should have. A higher number is newer."""

    number: int
    specs: DrafterSpecs


class DrafterRegistry:
    """A Ray actor with the current drafters, for replicas that start after a swap."""

    def __init__(self, wanted: DrafterVersion) -> None:
        self._wanted = wanted

    def post(self, wanted: DrafterVersion) -> None:
        self._wanted = wanted

    def read(self) -> DrafterVersion:
        return self._wanted


class Replica:
    def __init__(self, config: EngineConfig, options: ServerConfig, registry: Any) -> None:
        _log.handlers, _log.propagate = [NoticeHandler()], False
        _log.setLevel(options.log_level)
        if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
            keep_replica_to_loopback()
        self._registry, self._name = registry, serve.get_replica_context().replica_id.unique_id
        self._wanted: DrafterVersion = ray.get(registry.read.remote())
        config = dataclasses.replace(config, drafters=self._wanted.specs)
        try:
            self._service = LocalService(config, options)
        except ForerunError as error:
            raise RuntimeError(ERROR_MARKER.format(error)) from None
        self._engine = threading.Thread(target=self._service.run, daemon=True)
        self._engine.start()
        self._catching_up: asyncio.Task[ApiError | None] | None = None

    def __del__(self) -> None:
        """Finishes the disk cache's writes. Ray calls this on stopping, but no exit handlers."""
        finish_writing()

    async def check_health(self) -> None:
        """Ray's health check, every few seconds. Ray replaces the replica if this raises."""
        if not self._engine.is_alive():
            raise RuntimeError("the engine has stopped")
        wanted = await self._registry.read.remote()
        if wanted.number > self._wanted.number:  # this replica was starting during a swap
            self._catching_up = asyncio.create_task(self.swap(wanted))

    async def about(self) -> tuple[ModelInfo, dict[str, Any], str]:
        return self._service.info, self._service.card, self._service.description

    async def answer(self, path: str, body: bytes, caller: Caller) -> AsyncIterator[Message]:
        messages: asyncio.Queue[Message] = asyncio.Queue(_MAX_QUEUED_MESSAGES)

        sending = asyncio.create_task(self._service.reply(path, body, caller).send_to(messages.put))
        try:
            while (message := await messages.get()).get("more_body") or "status" in message:
                yield message
            yield message
        finally:
            sending.cancel()

    async def stored(self, id: str, delete: bool) -> bytes | None:
        return await self._service.stored(id, delete)

    async def metrics(self) -> tuple[str, list[Metric]]:
        return self._name, await self._service.metrics()

    async def drafter(self) -> dict[str, Any]:
        return {"replica": self._name, "pid": os.getpid(), **await self._service.drafter()}

    async def swap(self, wanted: DrafterVersion, skip_if_same: bool = False) -> ApiError | None:
        """Swaps the drafters, and returns the error if that fails."""
        earlier = self._wanted
        self._wanted = wanted
        try:
            if not (skip_if_same and earlier.specs == wanted.specs):
                await self._service.swap(wanted.specs)
        except ApiError as failure:
            self._wanted = DrafterVersion(wanted.number, earlier.specs)
            return failure
        return None
