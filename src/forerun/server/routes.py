"""The HTTP routes."""

from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from forerun.config import parse_drafters
from forerun.errors import QueueFull
from forerun.server.admin import DrafterBody
from forerun.server.apis.anthropic.message_writer import model_info
from forerun.server.apis.api_errors import ApiError, api_error_for, blaming, json_response
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.response_store import NOT_STORED
from forerun.server.apis.validation import read_json, validated
from forerun.server.apis.wire_format import Json
from forerun.server.http.access import AccessMiddleware
from forerun.server.http.body_reader import BodyReader
from forerun.server.http.refusals import refusal
from forerun.server.http.scopes import caller_of
from forerun.server.page.chat_page import chat_page
from forerun.server.reply import IGNORED_HEADER
from forerun.server.server_config import ServerConfig
from forerun.server.service import Service
from forerun.utils import progress

_MAX_ADMIN_BODY_BYTES = 256 << 10  # small, since it is parsed on the event loop


class _CollectedMetrics(NamedTuple):
    """Wraps metrics that are already collected, for `generate_latest`."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Routes:
    """The FastAPI app and its handlers, which answer 503 until `service` is set."""

    def __init__(self, options: ServerConfig, is_local: bool) -> None:
        self.service: Service | None = None
        self._bodies = BodyReader(options.max_body, options.stall_seconds)

        app = self.app = FastAPI(openapi_url=None)
        app.get("/")(chat_page)
        app.api_route("/health", methods=["GET", "HEAD"])(self.health)
        app.get("/metrics")(self.metrics)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.api_route("/v1/responses/{id}", methods=["GET", "DELETE"])(self.stored)
        for path in ENDPOINTS:
            app.routes.append(Route(path, _EndpointApp(self, path), methods=["POST"]))
        if options.admin_key:
            app.get("/admin/drafter")(self.drafter)
            app.put("/admin/drafter")(self.swap)
        for kind in (ApiError, QueueFull, HTTPException):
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
        self._loaded_service()
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        text = generate_latest(_CollectedMetrics(await self._loaded_service().metrics()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        card = self._card(request)
        paging = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
        return json_response({"object": "list", "data": [card], **paging})

    async def model(self, name: str, request: Request) -> Response:
        if name != self._loaded_service().card["id"]:
            raise ApiError(404, "no such model; /v1/models lists them", "model", "model_not_found")
        return json_response(self._card(request))

    async def stored(self, id: str, request: Request) -> Response:
        delete = request.method == "DELETE"
        if not (found := await self._loaded_service().stored(id, delete)):
            raise ApiError(404, NOT_STORED, code="response_not_found")
        if delete:
            return json_response({"id": id, "object": "response", "deleted": True})
        return Response(found, media_type="application/json")

    async def drafter(self) -> Response:
        return json_response(await self._loaded_service().drafter())

    async def swap(self, request: Request) -> Response:
        service = self._loaded_service()
        async with self._bodies.reading(request, _MAX_ADMIN_BODY_BYTES) as data:
            body = validated(DrafterBody, read_json(data))
        with blaming("draft"):
            specs = parse_drafters(body.draft)
        await service.swap(specs)
        return json_response(await service.drafter())

    async def generate(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._loaded_service()
        service.check_room()
        async with self._bodies.reading(Request(scope, receive)) as body:
            response = await service.answer(path, body, caller_of(scope))
            await response(scope, receive, send)

    def _card(self, request: Request) -> Json:
        card = self._loaded_service().card
        return card | model_info(card) if "anthropic-version" in request.headers else card

    def _loaded_service(self) -> Service:
        if self.service is None:
            headers = {"Retry-After": "2", "X-Forerun-Progress": f"{progress.latest_fraction:.3f}"}
            raise ApiError(503, "the model is still loading", code="loading", headers=headers)
        return self.service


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
