"""Chooses the model for a request. A request's `model` is only ever compared with known names."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import PurePosixPath

from forerun.errors import ForerunError
from forerun.runtime.catalogue import ModelInfo, aliases, describe_download, plain_name
from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.wire_format import Task
from forerun.server.service import Service
from forerun.weights.hub.hub_cache import cached_repos, downloads
from forerun.weights.packed.packed_models import packed_models


class PulledModels:
    """The models in the hub's cache that can be served. Each is opened only once."""

    def __init__(self) -> None:
        self._known: dict[object, ModelInfo | None] = {}

    def scan(self) -> list[ModelInfo]:
        found: dict[object, ModelInfo | None] = {}
        for download in downloads():
            key = download.name, download.snapshot, len(download.files)
            found[key] = self._known.get(key)
            if key not in self._known:
                with contextlib.suppress(ForerunError, OSError):
                    found[key] = describe_download(download)
        self._known = found
        return list(filter(None, found.values()))


class Router:
    """The served models, the default first. With `adopt`, each pulled model is served too."""

    def __init__(
        self,
        services: Sequence[Service],
        pulled: PulledModels | None = None,
        adopt: Callable[[ModelInfo], Service] | None = None,
    ) -> None:
        self.services = list(services)
        self._adopted = {service.info.identity: service for service in services}
        self._pulled, self._adopt = pulled, adopt
        self._scanning = asyncio.Lock()
        self._requests = 0

    @property
    def is_single(self) -> bool:
        return len(self.services) == 1 and not self._pulled

    @contextlib.asynccontextmanager
    async def busy(self) -> AsyncIterator[None]:
        """Keeps every model from training while a request lasts, whichever model it is for."""
        self._set_requests(self._requests + 1)
        try:
            yield
        finally:
            self._set_requests(self._requests - 1)

    def _set_requests(self, count: int) -> None:
        self._requests = count
        for service in self.services:
            service.set_busy(bool(count))

    async def offered(self) -> list[Service]:
        """Looks at the disk again, so that a model can be pulled while the server runs."""
        if self._pulled and self._adopt:
            async with self._scanning:
                infos = await asyncio.to_thread(self._pulled.scan)
                for info in infos:
                    if info.identity not in self._adopted:
                        self._adopted[info.identity] = self._adopt(info)
                present = (self._adopted[info.identity] for info in infos)
                loaded = (one for one in self.services if one.resident_bytes is not None)
                self.services = list(dict.fromkeys([self.services[0], *present, *loaded]))
        return self.services

    async def choose(self, given: object, task: Task = "text") -> Service:
        """An unknown name gets the first model for the task, unless it names one on disk."""
        name = given if isinstance(given, str) else ""
        if service := self.named(name):
            return service
        if (is_on_disk := _is_on_disk(name)) or not self._first_for(task):
            await self.offered()
        if service := self.named(name):
            return service
        if is_on_disk:
            advice = (
                "Forerun cannot run it, or its download is incomplete; `forerun pull` with its "
                "name says which, and /v1/models lists the others"
                if self._pulled
                else "/v1/models lists those that are, and `forerun serve -m` names more"
            )
            reason = f"that model is on this machine, but is not served: {advice}"
            raise ApiError(404, reason, "model", "model_not_found")
        if task == "embedding" and not self._first_for(task):
            raise ApiError(
                400,
                "no embedding model is served, and a chat model's vectors would be of no use; pull "
                "one such as Qwen/Qwen3-Embedding-0.6B, and if you give -m, name it with another",
                "model",
            )
        return self._first_for(task) or self.services[0]

    def named(self, name: str) -> Service | None:
        exact = (service for service in self.services if service.card["id"] == name)
        plain = plain_name(name)
        alike = (
            service
            for service in self.services
            if plain in aliases(service.card["id"]) | aliases(service.info.name)
        )
        return next(exact, None) or next(alike, None)

    def _first_for(self, task: Task) -> Service | None:
        return next(
            (
                service
                for service in self.services
                if service.info.embeds == (task == "embedding")
                and (service.info.infills or task != "infill")
            ),
            None,
        )


def _is_on_disk(name: str) -> bool:
    repo = plain_name(name).partition(":")[0].partition("@")[0]
    known = [*cached_repos(), *(model.name for model in packed_models())]
    return any(repo in (one, PurePosixPath(one).name) for one in map(str.lower, known))
