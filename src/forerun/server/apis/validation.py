"""Parses and validates a request's JSON, with errors that name the field."""

import io
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import pydantic
from pydantic_core import from_json

from forerun.server.apis.api_errors import blaming, invalid
from forerun.utils.files import read_stream

_ESCAPES = re.compile(
    r"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<half>u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_FIELD_NAMES: set[str] = set()  # any other key in an error's path is user text, and is not logged


class JsonObject(pydantic.BaseModel):
    """The base class of a body's objects. No type is coerced, and null is the same as absent."""

    model_config = pydantic.ConfigDict(strict=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        _FIELD_NAMES.update(field.alias or name for name, field in cls.model_fields.items())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


_Kind = TypeVar("_Kind", bound=JsonObject)


def one_of(*types: str) -> pydantic.AfterValidator:
    """Validates a `type` field that has too many allowed values to list in an error."""

    def check(type: str) -> str:
        if type not in types:
            raise ValueError("this type is not known; send its content as text")
        return type

    return pydantic.AfterValidator(check)


def parse_json(text: str) -> Any:
    """Parses JSON. A lone surrogate, left by a client that cuts UTF-16, becomes U+FFFD."""
    if "\\ud" in text or "\\uD" in text:
        text = _ESCAPES.sub(lambda found: "\ufffd" if found["half"] else found[0], text)
    return from_json(text, allow_inf_nan=False)


def read_json(data: bytes) -> Any:
    with blaming(None):
        text = read_stream(io.BytesIO(data), "the body", len(data))
    try:
        return parse_json(text)
    except ValueError as error:
        raise invalid(None, f"the body is not valid JSON: {error}") from None


def validated(kind: type[_Kind], given: Any) -> _Kind:
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        reason = "the body " * (not fault["loc"]) + reason[0].lower() + reason[1:]
        quotes = fault["type"] == "value_error"
        masked = [s if isinstance(s, int) or s in _FIELD_NAMES else "*" for s in fault["loc"]]
        failure = invalid(_param(fault["loc"]), reason)
        failure.logged = invalid(_param(masked), reason, quotes=quotes).logged
        raise failure from None


def _param(location: Sequence[int | str]) -> str | None:
    """Formats pydantic's error location as a field path, such as `messages[0].role`."""
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in location)[1:] or None
