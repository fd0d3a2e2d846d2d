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

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_QUOTATION = re.compile(r", not |: | \(")


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


class ApiError(ForerunError):
    """`param` names the field of the request that caused it.

    `logged` stands for the message in the log, if that may quote the request.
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
        self.overflow: tuple[int, int] | None = None  # a prompt's tokens, and the context's

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels from a replica or a worker."""
        return ApiError, (self.status, str(self)), self.__dict__

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _KINDS.get(self.status, usual)
        message = str(self)
        if self.overflow:  # clients shorten their history when they read OpenAI's own words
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
    """A reason that `quotes` the request is logged only up to where a quotation could begin."""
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
    """A part of a query that is not listed has its field's name."""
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
