"""Forwards a request to the replica that caches its prefix, and the reply to the client."""

from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.types import Receive, Scope, Send

from forerun.server.apis.api_errors import ApiError, queue_full
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.http.refusals import refusal
from forerun.server.http.scopes import Caller
from forerun.server.reply import CancellableResponse


class Relay(CancellableResponse):
    """A response that forwards a replica's ASGI messages."""

    def __init__(self, handle: Any, key: str, path: str, body: bytes, caller: Caller) -> None:
        super().__init__()
        self._method = handle.options(method_name="answer", stream=True, session_id=key)
        self._arguments, self._endpoint = (path, body, caller), ENDPOINTS[path]

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        messages = self._method.remote(*self._arguments)
        begun = ended = False
        try:
            async for message in messages:
                begun, ended = True, "status" not in message and not message.get("more_body")
                await send(message)
        except (RayError, RayServeException) as error:
            failure = queue_full() if isinstance(error, BackPressureError) else _replica_lost()
            if not begun:
                await refusal(self._arguments[0], failure)(scope, receive, send)
            elif not ended:
                await send(
                    {"type": "http.response.body", "body": self._endpoint.stream_error(failure)}
                )
        finally:
            if not ended:
                messages.cancel()


def _replica_lost() -> ApiError:
    return ApiError(
        503,
        "the replica that was answering has stopped; send the request again",
        code="replica_lost",
        headers={"Retry-After": "1"},
    )
