"""Errors with an HTTP status."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.responses import Response

from forerun.chat.query import Blame
from forerun.errors import (
    DeadEnd,
    ForerunError,
    InputError,
    PromptTooLong,
    QueueFull,
    ResourceError,
)
from forerun.utils.bugs import report_bug

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Where a message may begin to quote the request.
_QUOTATION = re.compile(r", not |: | \(")


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


class ApiError(ForerunError):
    """An error with an HTTP status. `param` names the request field that caused it.

    `logged` replaces the message in the log, for a message that may quote the request.
    """

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        logged: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers
        self.logged = logged or message
        self.overflow: tuple[int, int] | None = None  # (prompt tokens, context length)

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes the error picklable, so that a replica or a worker can send it."""
        return ApiError, (self.status, str(self)), self.__dict__

    @property
    def body(self) -> dict[str, Any]:
        """The error as JSON in OpenAI's format."""
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, default_type)
        message = str(self)
        if self.overflow:  # clients match OpenAI's wording to know when to trim their history
            tokens, context = self.overflow
            message += (
                f". This model's maximum context length is {context} tokens. However, your "
                f"messages resulted in {tokens} tokens. Your input exceeds the context window of "
                "this model."
            )
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def invalid(
    param: str | None, reason: str, code: str | None = None, quotes: bool = False
) -> ApiError:
    """Returns a 400 error. With `quotes`, the log cuts the reason where a quotation could begin."""
    prefix = "" if not param or reason.startswith(param) else f"{param}: "
    logged = _QUOTATION.split(reason, maxsplit=1)[0] if quotes else reason
    return ApiError(400, prefix + reason, param, code, logged=prefix + logged)


def queue_full() -> ApiError:
    reason = "the queue is full; try again shortly, or raise --max-waiting"
    return ApiError(429, reason, code="queue_full", headers={"Retry-After": "2"})


def still_loading() -> ApiError:
    return ApiError(409, "another drafter is being loaded; try again then", code="loading")


@contextlib.contextmanager
def blaming(param: str | None) -> Iterator[None]:
    """Turns the library's errors into API errors that name a field of the request."""
    try:
        yield
    except (ApiError, ResourceError):
        raise
    except ForerunError as error:
        failure = invalid(param, str(error), quotes=True)
        if isinstance(error, PromptTooLong):
            failure.code, failure.overflow = (
                "context_length_exceeded",
                (error.tokens, error.context),
            )
        raise failure from None


def blame_on(fields: Mapping[str, str]) -> Blame:
    """Returns a `Blame` that maps query parts to request fields. Unlisted parts keep their name."""
    return lambda part: blaming(fields.get(part, part))


def api_error_for(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, QueueFull):
        return queue_full()
    if isinstance(error, DeadEnd | InputError):
        return invalid(None, str(error), quotes=True)
    if isinstance(error, ResourceError):
        return ApiError(503, str(error), headers={"Retry-After": "2"})
    reason = str(error) if isinstance(error, ForerunError) else report_bug(error)
    return ApiError(500, reason, headers={"x-should-retry": "false"})
