"""Turns an error into a reply in its route's shape, and into a line of the log."""

import logging
import time
from collections import deque

from starlette.responses import Response

from forerun.server.apis.api_errors import ApiError, json_response
from forerun.server.apis.endpoints import ENDPOINTS

_MOST_LINES, _SECONDS = 100, 10
_LONGEST_PATH = 200

_log = logging.getLogger("forerun")


class _RefusalLog:
    """A flood of bad requests must not fill the disk."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_MOST_LINES)
        self._left_out = 0

    def note(self, path: str, error: ApiError) -> None:
        now = time.monotonic()
        if len(self._times) == _MOST_LINES and now - self._times[0] < _SECONDS:
            self._left_out += 1
            return
        self._times.append(now)
        place = path if path in ENDPOINTS else ascii(path[:_LONGEST_PATH])  # the client's text
        others = f" ({self._left_out} before it were not logged)" if self._left_out else ""
        _log.warning(
            "refused a request to %s with %d: %s%s", place, error.status, error.logged, others
        )
        self._left_out = 0


log_refusal = _RefusalLog().note


def refusal(path: str, error: ApiError) -> Response:
    if path != "/health":
        log_refusal(path, error)
    body = ENDPOINTS[path].error_body(error) if path in ENDPOINTS else error.body
    return json_response(body, error.status, error.headers)
