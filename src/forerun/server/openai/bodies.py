"""What a request's JSON may hold. Unknown fields are ignored, and null is the same as absent."""

import io
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from forerun.config import MAX_DRAFT_TOKENS
from forerun.sampling.params import MAX_LOGPROBS
from forerun.server.api_errors import blaming, invalid
from forerun.utils.files import read_stream

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 128

# Ignoring these would give an answer to another question than the one that was asked.
_UNSUPPORTED = {
    "suffix": "filling in a middle is not supported",
    "functions": "this older form is not supported; use tools",
    "function_call": "this older form is not supported; use tool_choice",
    "audio": "only text is supported",
}


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [
        part.get("text", part.get("refusal")) if isinstance(part, dict) else None
        for part in content
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts such as {"type": "text", "text": "..."} are supported')
    return "".join(map(str, texts))


_Content = Annotated[str, BeforeValidator(_joined)]
_Logprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class CalledFunction(_Object):
    name: str
    arguments: str = "{}"


class PastCall(_Object):
    id: str = ""
    function: CalledFunction


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)


class Function(_Object):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class NamedSchema(_Object):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Prediction(_Object):
    type: Literal["content"] = "content"
    content: _Content


class StreamOptions(_Object):
    include_usage: bool = False


class Speculation(_Object):
    model_config = pydantic.ConfigDict(extra="forbid")

    draft_tokens: Annotated[
        Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None,
        BeforeValidator(lambda value: None if value == "auto" else value),
    ] = None
    origins: bool = False


class Body(_Object):
    """`SamplingParams` checks the fields that are Any, and the ranges that are not given here."""

    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Any = None
    top_k: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    seed: Any = None
    stop: Any = None
    ignore_eos: bool = False
    logit_bias: dict[str, Any] = {}
    prediction: Prediction | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    speculation: Speculation = Speculation()


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Logprobs | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Any = None


class CompletionBody(Body):
    prompt: Any
    max_tokens: int | None = 16
    logprobs: _Logprobs | None = None
    echo: bool = False


class DrafterBody(_Object):
    draft: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=4096)]],
        Field(min_length=1, max_length=8),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ]


_Kind = TypeVar("_Kind", bound=_Object)


def parse(kind: type[_Kind], data: bytes) -> _Kind:
    with blaming(None):
        text = read_stream(io.BytesIO(data), "the body", len(data))
    try:
        given = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise invalid(None, f"the body is not valid JSON: {error}") from None
    try:
        body = kind.model_validate(given)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        param = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in fault["loc"])[1:]
        reason = fault["msg"].removeprefix("Value error, ")
        reason = reason[0].lower() + reason[1:]
        raise invalid(param or None, reason if param else f"the body {reason}") from None
    for name, reason in _UNSUPPORTED.items():
        if given.get(name):
            raise invalid(name, reason)
    if isinstance(body, Body) and body.best_of not in (None, 1, body.n):
        raise invalid("best_of", "choosing among answers is not supported; use n")
    return body
