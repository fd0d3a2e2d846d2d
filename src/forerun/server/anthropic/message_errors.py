"""Errors in Anthropic's shape."""

from forerun.server.api_errors import ApiError
from forerun.server.event_stream import named_event
from forerun.server.exchange import Json

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    # Agents shorten their history when they read these words.
    opening = "prompt is too long; " if error.code == "context_length_exceeded" else ""
    kind = _KINDS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


def stream_error(error: ApiError) -> bytes:
    return named_event(error_body(error))
