"""Models that are loaded when a request needs them, and unloaded when memory is short."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from prometheus_client.core import Metric
from starlette.types import Send

from forerun.config import DrafterSpecs, EngineConfig, drafter_names
from forerun.errors import ForerunError, QueueFull
from forerun.runtime.catalogue import ModelInfo
from forerun.runtime.memory_plan import Demand
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.response_store import ResponseStore
from forerun.server.children.child import Child
from forerun.server.http.scopes import Caller
from forerun.server.relay import Relay
from forerun.server.server_config import ServerConfig
from forerun.server.service import Service, model_card
from forerun.system.memory import available_memory
from forerun.utils import progress

_PROCESS_BYTES = 512 << 20  # a model's interpreter, tokenizer and workers
_MIN_FREE_BYTES = 512 << 20  # below this, an idle model is unloaded although none is waiting
_TICK_SECONDS = 0.5

_log = logging.getLogger("forerun")


class ChildPool:
    """Shares the memory, up to `limit` if there is one, among the models' processes."""

    def __init__(self, limit: int | None) -> None:
        self.models: list[OnDemandService] = []
        self.responses = ResponseStore()
        self.changing = asyncio.Lock()  # one model at a time is loaded or unloaded
        self.request_ended = asyncio.Event()
        self._limit = limit
        self._housekeeping: asyncio.Task[None] | None = None
        self._spare: Child | None = None  # it has done its imports, which take a second

    async def new_child(self) -> Child:
        spare, self._spare = self._spare, None
        if spare and not spare.channel.closed.done():
            return spare
        return await Child(self.responses).start()

    async def make_room(
        self, model: "OnDemandService", demand: Demand, free: int, on_gpu: bool
    ) -> tuple[bool, int | None]:
        """Unloads one other model and returns True, or else returns the limit for this one.

        Idle models make way for a useful context. One that is answering makes way once it has
        finished, and only if this model cannot run at all otherwise.
        """
        others = sorted(self._loaded(), key=lambda other: other.last_used)
        held = sum(other.share for other in others)
        # The largest weights are mapped files, which the system counts as free.
        mapped = 0 if on_gpu else sum(other.mapped for other in others)
        room = free - mapped - _PROCESS_BYTES * (not on_gpu)
        most = room + held + mapped + _PROCESS_BYTES * len(others)
        if self._limit:
            room, most = min(room, self._limit - held), min(most, self._limit)
        wanted = demand.whole if self._limit else demand.usual
        victims = [other for other in others if not other.active]
        if not victims and others and room < demand.least <= most:
            _log.info("%s waits for another model to finish its requests", model.card["id"])
            victims = [await self._first_to_finish(others)]
        if room < wanted and victims and demand.least <= most:
            await victims[0].unload(f"to make room for {model.card['id']}")
            return True, None
        model.share, model.mapped = min(wanted, room), 0 if on_gpu else demand.mapped
        if demand.least > most or not (others or self._limit):
            return False, self._limit
        return False, max(model.share if self._limit else room, 1)

    async def start(self) -> None:
        self._housekeeping = asyncio.create_task(self._keep_house())

    async def _keep_house(self) -> None:
        """Unloads models whose time is up or whose memory is needed, and prepares while idle."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            async with self.changing:
                loaded = self._loaded()
                idle = sorted((m for m in loaded if not m.active), key=lambda m: m.last_used)
                if expired := [model for model in idle if model.has_expired]:
                    await expired[0].unload("as its keep_alive has passed")
                elif idle and len(loaded) > 1 and self._is_short():
                    await idle[0].unload("since memory is short")
                elif len(idle) == len(loaded) and (cold := [m for m in idle if not m.is_warm]):
                    cold[0].warm_up_for_grammars()
                elif not self._spare and len(idle) == len(loaded) < len(self.models):
                    with contextlib.suppress(ForerunError):  # a request would be told
                        self._spare = await self.new_child()

    async def stop(self) -> None:
        if self._housekeeping:
            self._housekeeping.cancel()
        children = [self._spare, *(model.child for model in self.models)]
        for model in self.models:
            model.child = None
        await asyncio.gather(*(child.stop() for child in children if child))

    async def _first_to_finish(self, models: list["OnDemandService"]) -> "OnDemandService":
        """The least recently used takes no new requests meanwhile, so the wait has an end."""
        models[0].is_leaving = True
        try:
            while not (idle := [model for model in models if not model.active]):
                self.request_ended.clear()
                await self.request_ended.wait()
            return idle[0]
        finally:
            models[0].is_leaving = False

    def _loaded(self) -> list["OnDemandService"]:
        return [model for model in self.models if model.child]

    def _is_short(self) -> bool:
        return available_memory() - sum(m.mapped for m in self._loaded()) < _MIN_FREE_BYTES


class OnDemandService(Service):
    """The `Service` of a model in a child process."""

    def __init__(
        self, pool: ChildPool, info: ModelInfo, config: EngineConfig, options: ServerConfig
    ) -> None:
        self._pool, self._config, self._options = pool, config, options
        self.info, self.description = info, "not loaded"
        has_drafter = bool(config.drafters) and config.draft_tokens != 0 and not info.embeds
        name, context = options.served_name or info.name, config.context or info.context
        self.card = model_card(name, context, has_drafter, info.embeds)
        self.child: Child | None = None
        self.share = self.mapped = 0  # bytes: all that it was planned to take, and its mapped files
        self.active = self._waiting = 0  # requests
        self.last_used = 0.0
        self.is_warm = self._server_is_busy = False
        self._keep_seconds: float | None = None
        self.is_leaving = False  # new requests wait, so that it becomes idle
        self._loading: asyncio.Task[None] | None = None
        pool.models.append(self)

    @property
    def resident_bytes(self) -> int | None:
        return self.share if self.child else None

    @property
    def seconds_left(self) -> float | None:
        if self._keep_seconds is None:
            return None
        return self._keep_seconds - (0 if self.active else time.monotonic() - self.last_used)

    @property
    def has_expired(self) -> bool:
        return self.seconds_left is not None and self.seconds_left <= 0

    def keep_for(self, seconds: float | None) -> None:
        self._keep_seconds, self.last_used = seconds, time.monotonic()

    def warm_up_for_grammars(self) -> None:
        if self.child:
            self.is_warm = True
            self.child.channel.notify("service", "warm_up_for_grammars")

    async def load(self) -> None:
        async with self._using():
            pass

    async def release(self) -> None:
        async with self._pool.changing:
            if self.child and not self.active:
                await self.unload("on request")

    async def unload(self, why: str) -> None:
        """Stops an idle model's process. The caller holds the pool's `changing`."""
        child, self.child = self.child, None
        if child:
            await child.stop()
            _log.info("unloaded %s, %s", self.card["id"], why)

    def check_room(self) -> None:
        if self._waiting >= self._options.max_running + self._options.max_waiting:
            raise QueueFull

    def set_busy(self, busy: bool) -> None:
        self._server_is_busy = busy
        if self.child and self._config.learns:
            self.child.channel.notify("set_busy", busy)

    def reply(self, path: str, body: bytes, caller: Caller) -> Relay:
        async def forward(send: Send) -> None:
            async with self._using() as child:
                await child.answer(path, body, caller, send)

        return Relay(path, forward)

    async def stored(self, id: str, delete: bool) -> bytes | None:
        return self._pool.responses.response(id, delete)

    async def metrics(self) -> list[Metric]:
        with contextlib.suppress(ApiError):
            return list(await self.child.channel.call("service", "metrics")) if self.child else []
        return []

    async def drafter(self) -> dict[str, Any]:
        if self.child:
            return dict(await self.child.channel.call("service", "drafter"))
        draft = drafter_names(self._config.drafters)
        return {"draft": draft, "drafters": [], "loading": None, "swaps": 0, "learning": None}

    async def swap(self, specs: DrafterSpecs) -> None:
        async with self._using() as child:
            await child.channel.call("service", "swap", specs)
        self._config = replace(self._config, drafters=specs)  # for its next start
        self.card["has_drafter"] = bool(specs)

    @contextlib.asynccontextmanager
    async def _using(self) -> AsyncIterator[Child]:
        self.check_room()
        self._waiting += 1
        try:
            while not self.child or self.is_leaving:
                if not self._loading or self._loading.done():
                    self._loading = asyncio.create_task(self._load())
                    self._loading.add_done_callback(
                        lambda task: task.cancelled() or task.exception()
                    )
                await asyncio.shield(self._loading)  # others may wait for it too
        finally:
            self._waiting -= 1
        self.active += 1
        try:
            yield self.child
        finally:
            self.active -= 1
            self.last_used = time.monotonic()
            self._pool.request_ended.set()

    async def _load(self) -> None:
        async with self._pool.changing:
            if self.child:  # another model has made way in its place
                return
            started, child = time.monotonic(), await self._pool.new_child()
            child.on_demand = partial(self._pool.make_room, self)
            loading = asyncio.create_task(child.channel.call("load", self._config, self._options))
            try:
                while not (await asyncio.wait([loading], timeout=_TICK_SECONDS))[0]:
                    with contextlib.suppress(ApiError):
                        progress.latest_fraction = await child.channel.call("loaded_share")
                self.card, self.description = loading.result()
            except BaseException:
                await child.stop()
                raise
            self.child, self.last_used, self.is_warm = child, time.monotonic(), False
            self.set_busy(self._server_is_busy)
            self._watching = asyncio.create_task(self._watch(child))
            seconds = self.last_used - started
            _log.info("loaded %s, %s, in %.1f s", self.card["id"], self.description, seconds)

    async def _watch(self, child: Child) -> None:
        await asyncio.wait([child.channel.closed])
        if self.child is child:
            self.child = None
            code = await child.stop()
            _log.error(
                "the process of %s has ended with %d; its next request starts another",
                *(self.card["id"], code),
            )
