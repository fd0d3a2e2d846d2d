"""The interface between the routes and the engine, and its single-engine implementation."""

import time
from dataclasses import replace
from typing import Any, Protocol

from prometheus_client.core import Metric
from starlette.responses import Response

from forerun.config import DrafterSpecs, EngineConfig
from forerun.engine.async_driver import AsyncDriver
from forerun.runtime.placement import place_target
from forerun.runtime.runtime import load_runtime
from forerun.sampling.params import with_defaults
from forerun.server.admin import Admin
from forerun.server.apis.response_store import ResponseStore
from forerun.server.apis.wire_format import ServedModel
from forerun.server.http.scopes import Caller
from forerun.server.metrics import Metrics
from forerun.server.preparation import Preparation
from forerun.server.reply import EngineParts, Reply
from forerun.server.server_config import ServerConfig


class Service(Protocol):
    """What serves the routes: an engine in this process, or a set of replicas."""

    card: dict[str, Any]  # the model's entry in /v1/models
    description: str

    def run(self) -> None:
        """Blocks until `stop` is called. A local service steps its engine meanwhile."""

    def stop(self) -> None: ...

    def check_room(self) -> None:
        """May raise `QueueFull`, to refuse a request before its body is read."""

    async def answer(self, path: str, body: bytes, caller: Caller) -> Response:
        """Returns the response to a request body. `path` is a key of `ENDPOINTS`."""

    async def stored(self, id: str, delete: bool) -> bytes | None:
        """Returns a stored Responses API reply, or None. With `delete`, also removes it."""

    async def metrics(self) -> list[Metric]: ...

    async def drafter(self) -> dict[str, Any]: ...

    async def swap(self, specs: DrafterSpecs) -> None: ...


class LocalService:
    """The `Service` of one engine in this process."""

    def __init__(self, config: EngineConfig, options: ServerConfig) -> None:
        target = place_target(config)
        options.check_for(target.on_gpu)
        if options.chat_template is not None:
            target.model.use_template(options.chat_template)
        runtime = load_runtime(replace(config, max_running=options.max_running), target)
        options.check_for(runtime.loader.on_gpu)
        runtime.chat.defaults = with_defaults(options.defaults, runtime.chat.defaults)
        self._preparation = Preparation(runtime.chat, options.max_running)
        runtime.warm_up()
        self._driver = AsyncDriver(runtime.engine(), options.max_waiting)
        self._runtime = runtime
        self._metrics = Metrics(self._driver.engine, runtime.pools)
        self._store = ResponseStore()
        self._admin = Admin(runtime, self._driver)
        self.description = runtime.target.description
        self.card: dict[str, Any] = {
            "id": options.served_name or runtime.model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "forerun",
            "max_model_len": runtime.target.context,
            "has_drafter": bool(runtime.drafters.specs),
        }
        self._preparation.warm_up(self._served())

    def run(self) -> None:
        self._driver.run()

    def stop(self) -> None:
        self._driver.stop()

    def check_room(self) -> None:
        self._driver.check_room(1)

    async def answer(self, path: str, body: bytes, caller: Caller) -> Response:
        parts = EngineParts(self._preparation, self._driver, self._metrics, self._store)
        uses_disk = caller.is_local or self._runtime.config.disk_cache != "auto"
        served = self._served()._replace(caller=caller.digest, uses_disk=uses_disk)
        return Reply(path, body, served, parts)

    async def stored(self, id: str, delete: bool) -> bytes | None:
        found = self._store.recall([id]).get(id)
        if delete:
            self._store.remove(id)
        return found.response if found else None

    async def metrics(self) -> list[Metric]:
        return list(self._metrics.registry.collect())

    async def drafter(self) -> dict[str, Any]:
        return self._admin.status()

    async def swap(self, specs: DrafterSpecs) -> None:
        await self._admin.replace(specs)
        self.card["has_drafter"] = bool(specs)

    def _served(self) -> ServedModel:
        has_drafter = bool(self._runtime.drafters.specs)
        return ServedModel(self.card["id"], self._driver.capacity, has_drafter)
