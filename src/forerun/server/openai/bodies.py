"""What a request's JSON may hold. Unknown fields are ignored, and null is the same as absent."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from forerun.config import MAX_DRAFT_TOKENS
from forerun.sampling.params import MAX_LOGPROBS
from forerun.server.api_errors import invalid
from forerun.server.validation import JsonObject, read_json, validated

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


class CalledFunction(JsonObject):
    name: str
    arguments: str = "{}"


class PastCall(JsonObject):
    id: str = ""
    function: CalledFunction


class Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)


class Function(JsonObject):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(JsonObject):
    type: Literal["function"]
    function: Function


class NamedSchema(JsonObject):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Prediction(JsonObject):
    type: Literal["content"] = "content"
    content: _Content


class StreamOptions(JsonObject):
    include_usage: bool = False


class Speculation(JsonObject):
    model_config = pydantic.ConfigDict(extra="forbid")

    draft_tokens: Annotated[
        Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None,
        BeforeValidator(lambda value: None if value == "auto" else value),
    ] = None
    origins: bool = False


class Body(JsonObject):
    """The fields of both routes. `SamplingParams` checks those of type Any, and other ranges."""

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
    logit_bias: dict[str, Any] = Field({})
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


_Kind = TypeVar("_Kind", bound=Body)


def parse(kind: type[_Kind], data: bytes) -> _Kind:
    given = read_json(data)
    body = validated(kind, given)
    for name, reason in _UNSUPPORTED.items():
        if given.get(name):
            raise invalid(name, reason)
    if body.best_of not in (None, 1, body.n):
        raise invalid("best_of", "choosing among answers is not supported; use n")
    return body
