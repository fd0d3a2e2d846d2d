"""Errors in Anthropic's format."""

from forerun.server.apis.api_errors import ApiError
from forerun.server.apis.wire_format import Json
from forerun.server.http.event_stream import named_event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.overflow:  # agents match Anthropic's wording to know when to trim their history
        tokens, context = error.overflow
        message = f"prompt is too long: {tokens} tokens > {context} maximum ({message})"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def stream_error(error: ApiError) -> bytes:
    return named_event(error_body(error))
