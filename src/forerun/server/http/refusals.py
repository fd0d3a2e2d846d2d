"""Turns an error into a response in its route's format, and logs it."""

import logging
import time
from collections import deque

from starlette.responses import Response
from starlette.types import Send

from forerun.server.apis.api_errors import ApiError, json_response
from forerun.server.apis.endpoints import ENDPOINTS
from forerun.server.apis.ollama.ollama_writer import ollama_error

_MAX_LINES = 100  # logged in any one window
_WINDOW_SECONDS = 10
_MAX_PATH_CHARS = 200  # a longer path is cut in the log

_log = logging.getLogger("forerun")


class _RefusalLog:
    """Logs refused requests at a limited rate, so that a flood cannot fill the disk."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_MAX_LINES)
        self._suppressed = 0

    def record(self, path: str, error: ApiError) -> None:
        now = time.monotonic()
        if len(self._times) == _MAX_LINES and now - self._times[0] < _WINDOW_SECONDS:
            self._suppressed += 1
            return
        self._times.append(now)
        route = path if path in ENDPOINTS else ascii(path[:_MAX_PATH_CHARS])  # untrusted text
        others = f" ({self._suppressed} before it were not logged)" if self._suppressed else ""
        _log.warning(
            "refused a request to %s with %d: %s%s", route, error.status, error.logged, others
        )
        self._suppressed = 0


log_refusal = _RefusalLog().record


def refusal(path: str, error: ApiError) -> Response:
    if path != "/health":
        log_refusal(path, error)
    body = ENDPOINTS[path].error_body(error) if path in ENDPOINTS else error.body
    if path.startswith("/api/"):
        body = ollama_error(error)
    return json_response(body, error.status, error.headers)


async def send_refusal(path: str, error: ApiError, send: Send) -> None:
    response = refusal(path, error)
    await send(
        {"type": "http.response.start", "status": error.status, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body})
