"""Hands a request to the replica that holds its prefix, and the reply to the client."""

import hashlib
import json
from typing import Any

from pydantic_core import from_json
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from starlette.types import Receive, Scope, Send

from forerun.server.api_errors import ApiError, queue_full
from forerun.server.endpoints import ENDPOINTS
from forerun.server.reply import CancellableResponse

# Of a completion's prompt, so many characters or tokens say which text it goes on with.
_OPENING = 256
# No more of a body is parsed here, where it would hold up every client.
_PARSED_BYTES = 128 << 10


def conversation_key(body: bytes) -> str:
    """The same for every turn of a conversation: its messages, up to the first of the user's."""
    body = body[:_PARSED_BYTES]
    try:
        given = from_json(body, allow_partial="trailing-strings")
        if "messages" in given:
            roles = [message.get("role") for message in given["messages"]]
            opening = given["messages"][: roles.index("user") + 1]
        else:
            opening = given["prompt"][:_OPENING]
        body = json.dumps(opening, sort_keys=True).encode()
    except (ValueError, LookupError, TypeError, AttributeError):
        pass  # any replica can say what is wrong with it
    return hashlib.sha256(body).hexdigest()


class Relay(CancellableResponse):
    """The response that passes on a replica's messages."""

    def __init__(self, handle: Any, key: str, path: str, body: bytes) -> None:
        super().__init__()
        self._method = handle.options(method_name="answer", stream=True, session_id=key)
        self._arguments, self._endpoint = (path, body), ENDPOINTS[path]

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        messages = self._method.remote(*self._arguments)
        begun = ended = False
        try:
            async for message in messages:
                begun, ended = True, "status" not in message and not message.get("more_body")
                await send(message)
        except (RayError, RayServeException) as error:
            failure = queue_full() if isinstance(error, BackPressureError) else _lost()
            if not begun:
                await failure.response()(scope, receive, send)
            elif not ended:
                await send(
                    {"type": "http.response.body", "body": self._endpoint.stream_error(failure)}
                )
        finally:
            if not ended:
                messages.cancel()


def _lost() -> ApiError:
    return ApiError(
        503,
        "the replica that was answering has stopped; send the request again",
        code="replica_lost",
        headers={"Retry-After": "1"},
    )
