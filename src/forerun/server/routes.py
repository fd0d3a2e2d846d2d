"""The HTTP routes."""

from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from forerun.config import parse_drafters
from forerun.errors import ForerunError
from forerun.server.admin import DrafterBody
from forerun.server.apis.api_errors import ApiError, api_error_for, blaming, json_response
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.ollama.ollama_models import keep_alive_seconds
from forerun.server.apis.ollama.ollama_writer import empty_reply
from forerun.server.apis.response_store import NOT_STORED
from forerun.server.apis.validation import read_json, validated
from forerun.server.discovery import Discovery
from forerun.server.http.access import AccessMiddleware
from forerun.server.http.body_reader import BodyReader
from forerun.server.http.peeking import routing_fields
from forerun.server.http.refusals import refusal
from forerun.server.http.scopes import caller_of
from forerun.server.metrics import labelled
from forerun.server.page.chat_page import chat_page
from forerun.server.reply import IGNORED_HEADER
from forerun.server.routing import Router
from forerun.server.server_config import ServerConfig
from forerun.server.service import Service
from forerun.utils import progress

# These bodies are parsed on the event loop.
_MAX_SMALL_BODY_BYTES = 256 << 10
_MAX_EMPTY_BODY_BYTES = 4 << 10
_MODEL = "model_name"  # vLLM's label. In ours of KV, `model` tells a target from its drafters


class _CollectedMetrics(NamedTuple):
    """Wraps metrics that are already collected, for `generate_latest`."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Routes:
    """The FastAPI app and its handlers, which answer 503 until `router` is set."""

    def __init__(self, options: ServerConfig, is_local: bool) -> None:
        self.router: Router | None = None
        self._bodies = BodyReader(options.max_body, options.stall_seconds)

        app = self.app = FastAPI(openapi_url=None)
        app.api_route("/", methods=["GET", "HEAD"])(chat_page)
        app.api_route("/health", methods=["GET", "HEAD"])(self.health)
        app.get("/metrics")(self.metrics)
        Discovery(app, self._loaded_router, self._small_body, options.max_running)
        app.api_route("/v1/responses/{id}", methods=["GET", "DELETE"])(self.stored)
        for path in ENDPOINTS:
            app.routes.append(Route(path, _EndpointApp(self, path), methods=["POST"]))
        if options.admin_key:
            app.get("/admin/drafter")(self.drafter)
            app.put("/admin/drafter")(self.swap)
        for kind in (ForerunError, HTTPException):
            app.add_exception_handler(kind, _handle_error)
        app.add_middleware(AccessMiddleware, options=options, is_local=is_local)
        if options.origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=options.origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["Retry-After", IGNORED_HEADER],
            )

    async def health(self) -> Response:
        self._loaded_router()
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        router = self._loaded_router()
        sources = [(service.card["id"], await service.metrics()) for service in router.services]
        families = sources[0][1]
        if not router.is_single:
            loaded = GaugeMetricFamily(
                "forerun_model_loaded", "1 while it is in memory.", labels=[_MODEL]
            )
            for service in router.services:
                loaded.add_metric([service.card["id"]], service.resident_bytes is not None)
            families = [loaded, *labelled(_MODEL, sources)]
        text = generate_latest(_CollectedMetrics(families))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def stored(self, id: str, request: Request) -> Response:
        delete = request.method == "DELETE"
        for service in self._loaded_router().services:
            if found := await service.stored(id, delete):
                deleted = json_response({"id": id, "object": "response", "deleted": True})
                return deleted if delete else Response(found, media_type="application/json")
        raise ApiError(404, NOT_STORED, code="response_not_found")

    async def drafter(self, model: str = "") -> Response:
        return json_response(await self._administered(model).drafter())

    async def swap(self, request: Request, model: str = "") -> Response:
        async with self._small_body(request) as data:
            body = validated(DrafterBody, read_json(data))
        service = self._administered(body.model or model)
        with blaming("draft"):
            specs = parse_drafters(body.draft)
        await service.swap(specs)
        return json_response(await service.drafter())

    async def generate(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        router = self._loaded_router()
        if router.is_single:
            router.services[0].check_room()
        async with router.busy(), self._bodies.reading(Request(scope, receive)) as body:
            fields, is_ollama = await routing_fields(body), path.startswith("/api/")
            service = await router.choose(fields.get("model"), ENDPOINTS[path].task)
            seconds = keep_alive_seconds(fields.get("keep_alive")) if is_ollama else None
            service.keep_for(seconds)
            if is_ollama and _asks_for_nothing(body):
                response = await _load_or_unload(service, path, unloads=seconds == 0)
            else:
                response = service.reply(path, body, caller_of(scope))
            await response(scope, receive, send)

    def _administered(self, name: str) -> Service:
        """A mistyped name must not change another model's drafter."""
        router = self._loaded_router()
        if not (service := router.named(name) if name else router.services[0]):
            raise ApiError(404, "no such model; /v1/models lists them", "model", "model_not_found")
        return service

    def _small_body(self, request: Request) -> AbstractAsyncContextManager[bytes]:
        return self._bodies.reading(request, _MAX_SMALL_BODY_BYTES)

    def _loaded_router(self) -> Router:
        if self.router is None:
            headers = {"Retry-After": "2", "X-Forerun-Progress": f"{progress.latest_fraction:.3f}"}
            raise ApiError(503, "the model is still loading", code="loading", headers=headers)
        return self.router


def _asks_for_nothing(body: bytes) -> bool:
    """Whether an Ollama request is empty, which is how its clients load and unload a model."""
    given = read_json(body) if len(body) < _MAX_EMPTY_BODY_BYTES else None
    asked = ("prompt", "suffix", "messages", "input")
    return isinstance(given, dict) and not any(map(given.get, asked))


async def _load_or_unload(service: Service, path: str, unloads: bool) -> Response:
    await (service.release() if unloads else service.load())
    name = service.card["id"]
    if ENDPOINTS[path].task == "embedding":
        return json_response({"model": name, "embeddings": [], "embedding": []})
    done = {"done": True, "done_reason": "unload" if unloads else "load"}
    return json_response(empty_reply(name, path == "/api/chat") | done)


class _EndpointApp:
    """A POST route as a bare ASGI app, so that its body stays counted while the reply is sent."""

    def __init__(self, routes: Routes, path: str) -> None:
        self._routes, self._path = routes, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._routes.generate(self._path, scope, receive, send)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        hint = f"POST to {', '.join(ENDPOINTS)}, or GET /v1/models"
        error = ApiError(error.status_code, f"{error.detail}; {hint}", headers=error.headers)
    return refusal(request.scope["path"], api_error_for(error))
