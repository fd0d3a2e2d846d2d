"""The routes from which clients learn what is served: OpenAI's, Ollama's and llama.cpp's."""

import contextlib
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response

from forerun.server.apis.anthropic.message_writer import model_info
from forerun.server.apis.api_errors import ApiError, json_response
from forerun.server.apis.ollama import ollama_models
from forerun.server.apis.validation import JsonObject, read_json, validated
from forerun.server.apis.wire_format import Json
from forerun.server.routing import Router
from forerun.server.service import Service

# Ollama's routes that change its store, and what to run on the server in their place.
_COMMANDS = {
    "pull": "forerun pull MODEL",
    "delete": "forerun rm MODEL",
    "create": "forerun serve -m FILE",
    "copy": "forerun serve -m MODEL --served-model-name NAME",
    "push": "hf upload",
    "blobs/{digest}": "forerun serve -m FILE",
}


class ShowBody(JsonObject):
    model: str = ""
    name: str = ""  # its older name


class Discovery:
    def __init__(
        self,
        app: FastAPI,
        router: Callable[[], Router],
        small_body: Callable[[Request], contextlib.AbstractAsyncContextManager[bytes]],
        slots: int,
    ) -> None:
        self._router, self._small_body, self._slots = router, small_body, slots
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.get("/props")(self.props)
        app.api_route("/api/tags", methods=["GET", "HEAD"])(self.tags)
        app.api_route("/api/version", methods=["GET", "HEAD"])(self.version)
        app.get("/api/ps")(self.loaded)
        app.post("/api/show")(self.show)
        for path, command in _COMMANDS.items():
            app.api_route(f"/api/{path}", methods=["POST", "DELETE", "HEAD"])(_refusing(command))

    async def models(self, request: Request) -> Response:
        cards = [_card(service, request) for service in await self._router().offered()]
        paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards, **paging})

    async def model(self, name: str, request: Request) -> Response:
        await self._router().offered()
        if not (service := self._router().named(name)):
            raise ApiError(404, "no such model; /v1/models lists them", "model", "model_not_found")
        return json_response(_card(service, request))

    async def props(self, model: str = "") -> Response:
        service = await self._router().choose(model, "infill")
        name, context = service.card["id"], service.card["max_model_len"]
        return json_response(
            {
                "default_generation_settings": {"n_ctx": context, "params": {}},
                "total_slots": self._slots,
                "model_alias": name,
                "model_path": name,
                "chat_template": service.info.template,
                "modalities": {"vision": False, "audio": False},
                "is_sleeping": service.resident_bytes is None,
                "build_info": f"forerun {version('forerun')}",
            }
        )

    async def tags(self) -> Response:
        services = await self._router().offered()
        return json_response(
            {"models": [ollama_models.tag(s.card["id"], s.info) for s in services]}
        )

    async def version(self) -> Response:
        return json_response({"version": ollama_models.API_VERSION, "forerun": version("forerun")})

    async def loaded(self) -> Response:
        models = [
            ollama_models.running(
                s.card["id"], s.info, s.card["max_model_len"], size, s.seconds_left
            )
            for s in self._router().services
            if (size := s.resident_bytes) is not None
        ]
        return json_response({"models": models})

    async def show(self, request: Request) -> Response:
        async with self._small_body(request) as data:
            body = validated(ShowBody, read_json(data))
        service = await self._router().choose(body.model or body.name)
        card = service.card
        return json_response(ollama_models.shown(card["id"], service.info, card["max_model_len"]))


def _card(service: Service, request: Request) -> Json:
    card = service.card
    return card | model_info(card) if "anthropic-version" in request.headers else card


def _refusing(command: str) -> Callable[[], Any]:
    async def refuse() -> None:
        raise ApiError(403, f"a request may not change the models; on the server, run `{command}`")

    return refuse
