"""The interface between the routes and the engine, and its single-engine implementation."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from prometheus_client.core import Metric

from forerun.config import DrafterSpecs, EngineConfig
from forerun.engine.async_driver import AsyncDriver
from forerun.errors import ModelError
from forerun.learning.learning_loop import LearningLoop, student_of
from forerun.runtime.catalogue import ModelInfo, describe
from forerun.runtime.memory_plan import MakeRoom
from forerun.runtime.placement import place_target
from forerun.runtime.runtime import load_runtime
from forerun.sampling.params import with_defaults
from forerun.server.admin import Admin
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.response_store import Responses, ResponseStore
from forerun.server.apis.wire_format import ServedModel
from forerun.server.http.scopes import Caller
from forerun.server.metrics import Metrics, learning_metrics
from forerun.server.preparation import Preparation, new_workers
from forerun.server.reply import CancellableResponse, EngineParts, Reply
from forerun.server.server_config import ServerConfig
from forerun.system.workers.worker import Workers

_log = logging.getLogger("forerun")


class Service(Protocol):
    """What serves one model: an engine in this process, a child process, or a set of replicas."""

    info: ModelInfo
    card: dict[str, Any]  # the model's entry in /v1/models
    description: str

    @property
    def resident_bytes(self) -> int | None:
        """About how much memory the model takes. None if it is not loaded."""
        return self.info.size

    @property
    def seconds_left(self) -> float | None:
        """How long an idle model stays loaded. None if there is no limit."""
        return None

    def keep_for(self, seconds: float | None) -> None:
        """Sets `seconds_left`, if the model can be unloaded at all."""
        return

    async def load(self) -> None:
        return None

    async def release(self) -> None:
        """Unloads the model if it is idle, and can be unloaded at all."""
        return

    def check_room(self) -> None:
        """May raise `QueueFull`, to refuse a request before its body is read."""
        return

    def set_busy(self, busy: bool) -> None:
        """Hears, as each request comes and goes, whether the server has any, for any model."""
        return

    def reply(self, path: str, body: bytes, caller: Caller) -> CancellableResponse:
        """Returns the response to a request body. `path` is a key of `ENDPOINTS`."""

    async def stored(self, id: str, delete: bool) -> bytes | None:
        """Returns a stored Responses API reply, or None. With `delete`, also removes it."""

    async def metrics(self) -> list[Metric]: ...

    async def drafter(self) -> dict[str, Any]: ...

    async def swap(self, specs: DrafterSpecs) -> None: ...


def model_card(name: str, context: int, has_drafter: bool, embeds: bool) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "forerun",
        "max_model_len": context,
        "has_drafter": has_drafter,
        "embeds": embeds,
    }


class InChild(NamedTuple):
    """What a service takes from its process, if that is the child of a server of several models."""

    responses: Responses
    make_room: MakeRoom
    workers: Workers


class LocalService(Service):
    """The `Service` of one engine in this process.

    In a child, a request is waiting for it, so it starts without warming up for grammars.
    """

    def __init__(
        self,
        config: EngineConfig,
        options: ServerConfig,
        child: InChild | None = None,
    ) -> None:
        store, make_room, workers = child or (None, None, new_workers())
        target = place_target(config)
        if child:  # its workers have started, and parse the tokenizer while this process does
            workers.preload(target.model.unparsed_tokenizer)
        options.check_for(target.on_gpu)
        if options.chat_template is not None:
            target.model.use_template(options.chat_template)
        runtime = load_runtime(
            replace(config, max_running=options.max_running), target, make_room=make_room
        )
        options.check_for(runtime.loader.on_gpu)
        runtime.chat.defaults = with_defaults(options.defaults, runtime.chat.defaults)
        self._preparation = Preparation(runtime.chat, options.max_running, workers)
        runtime.warm_up()
        self._driver = AsyncDriver(runtime.engine(), options.max_waiting)
        self._runtime = runtime
        self._metrics = Metrics(self._driver.engine, runtime.pools)
        self._own_store = ResponseStore()
        self._store = store or self._own_store
        self._admin = Admin(runtime, self._driver, may_download=not child)
        self.description = runtime.target.description
        name = options.served_name or runtime.model.name
        context, has_drafter = runtime.target.context, bool(runtime.drafters.specs)
        self.card = model_card(name, context, has_drafter, bool(runtime.model.pooling))
        self._preparation.warm_up(self._served(), for_grammars=not child)
        self._learning: LearningLoop | None = None
        if config.learns and child and not student_of(runtime):  # the other models may have one
            _log.warning("%s has no draft model that --learn could train", name)
        elif config.learns:
            self._learning = LearningLoop(runtime, options.learning, self._swap_in_learnt)

    @cached_property
    def info(self) -> ModelInfo:  # type: ignore[override]
        return describe(self._runtime.model)

    async def warm_up_for_grammars(self) -> None:
        await asyncio.to_thread(self._preparation.warm_up, self._served(), for_grammars=True)

    def run(self) -> None:
        """Steps the engine until `stop` is called."""
        self._driver.run()

    def stop(self) -> None:
        self.stop_learning()
        self._driver.stop()

    def stop_learning(self) -> None:
        if self._learning:
            self._learning.stop()

    def set_busy(self, busy: bool) -> None:
        if self._learning:
            self._learning.set_busy(busy)

    def check_room(self) -> None:
        self._driver.check_room(1)

    def reply(self, path: str, body: bytes, caller: Caller) -> Reply:
        parts = EngineParts(
            self._preparation, self._driver, self._metrics, self._store, self._learning
        )
        uses_disk = caller.is_local or self._runtime.config.disk_cache != "auto"
        served = self._served()._replace(caller=caller.digest, uses_disk=uses_disk)
        return Reply(path, body, served, parts)

    async def stored(self, id: str, delete: bool) -> bytes | None:
        return self._own_store.response(id, delete)

    async def metrics(self) -> list[Metric]:
        learning = learning_metrics(self._learning.status()) if self._learning else []
        return [*self._metrics.registry.collect(), *learning]

    async def drafter(self) -> dict[str, Any]:
        return self._admin.status() | {"learning": self._learning and self._learning.status()}

    async def swap(self, specs: DrafterSpecs) -> None:
        await self._admin.replace(specs)
        self.card["has_drafter"] = bool(self._runtime.drafters.specs)

    def _swap_in_learnt(self, specs: DrafterSpecs) -> None:
        try:
            self._admin.start_replacing(specs).result()
        except ApiError as error:
            raise ModelError(str(error)) from None

    def _served(self) -> ServedModel:
        has_drafter = bool(self._runtime.drafters.specs)
        return ServedModel(self.card["id"], self._driver.capacity, has_drafter)
