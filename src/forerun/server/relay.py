"""Passes on a reply that another process makes: a replica, or a model's child process."""

from collections.abc import Awaitable, Callable

from starlette.types import Message, Send

from forerun.server.apis.api_errors import api_error_for
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.http.refusals import send_refusal
from forerun.server.reply import CancellableResponse


class Relay(CancellableResponse):
    """A response whose ASGI messages come from `forward`, which may fail at any point."""

    def __init__(self, path: str, forward: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._path, self._forward = path, forward

    async def send_to(self, send: Send) -> None:
        begun = ended = False

        async def passed_on(message: Message) -> None:
            nonlocal begun, ended
            begun, ended = True, "status" not in message and not message.get("more_body")
            await send(message)

        try:
            await self._forward(passed_on)
        except Exception as error:
            if not begun:
                await send_refusal(self._path, api_error_for(error), send)
            elif not ended:
                last = ENDPOINTS[self._path].stream_error(api_error_for(error))
                await send({"type": "http.response.body", "body": last})
